"""Which parameters have sparse gradients, and which of torch's optimizers take those."""

from typing import Any

import torch
from torch import nn


def table_names(module: nn.Module) -> list[str]:
    """The weights of the embeddings with `sparse=True`. The first step finds any others."""
    return [
        f"{path}.weight" if path else "weight"
        for path, part in module.named_modules(remove_duplicate=False)
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse
    ]


def make_dense_for(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> None:
    """Makes those sparse gradients of the `groups` dense that torch's `optimizer` would refuse."""
    for group in groups:
        if not _needs_dense(optimizer, group):
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()


def _needs_dense(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    if isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad):
        return bool(group["weight_decay"] or group.get("fused"))
    # Any other library's may treat a dense gradient in another way, as SparseAdam would have to.
    return not isinstance(optimizer, torch.optim.SparseAdam) and any(
        kind is not torch.optim.Optimizer and kind.__module__.startswith("torch.optim.")
        for kind in type(optimizer).__mro__
    )
