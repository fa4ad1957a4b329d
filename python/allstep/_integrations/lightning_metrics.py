"""Keeps a filler out of the torchmetrics metrics of a LightningModule and its callbacks."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree
from torchmetrics import Metric


def _metrics_of(owner: Any) -> Iterator[Metric]:
    """Those in its attributes, also within lists and dicts."""
    for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
        if isinstance(part, Metric):
            yield part
        for name, value in vars(part).items():
            leaves = pytree.tree_leaves(value) if name != "_modules" else []
            modules = (
                it for leaf in leaves if isinstance(leaf, nn.Module) for it in leaf.modules()
            )
            yield from (each for each in modules if isinstance(each, Metric))


class KeptMetrics:
    def __init__(self, owners: Iterable[Any]) -> None:
        metrics = {id(metric): metric for owner in owners for metric in _metrics_of(owner)}
        self._kept = [(it, it.update_count, it._copy_state_dict()) for it in metrics.values()]

    def undo_updates(self) -> None:
        """A metric that has been reset since stays so."""
        for metric, updates, state in self._kept:
            if metric.update_count > updates:
                vars(metric).update(copy.deepcopy(state), _computed=None)
