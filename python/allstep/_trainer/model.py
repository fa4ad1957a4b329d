"""A user's nn.Module as the trainer's loop handles it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from allstep import _core
from allstep._checkpoint.module_state import ExtraState
from allstep._checkpoint.state_dicts import uncompiled_name
from allstep._dist.description import describe_code, describe_layers
from allstep._nn.batch_norms import BatchNorms, has_batch_norm, sees_global_batch
from allstep._nn.sync_batch_norm import SyncBatchNorm
from allstep._replica.buffers import Buffers
from allstep._replica.parameters import Parameters
from allstep._trainer import export
from allstep._trainer.task import InputError
from allstep._trainer.user_code import DescribedError, describe
from allstep._util.rng import seed_beside_torch

Named = list[tuple[str, Tensor]]


def _are_the_same(one: Named, other: Named) -> bool:
    return len(one) == len(other) and all(a[1] is b[1] for a, b in zip(one, other, strict=True))


@dataclass(frozen=True)
class Placement:
    """What the config says of any model."""

    group: _core.Group
    dtype_name: str
    seed: int

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.dtype_name)


def has_lazy_parts(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(module.parameters(), module.buffers())))


@contextmanager
def _statistics_kept_for_single_values(module: nn.Module) -> Iterator[None]:
    """BatchNorm would refuse one value per channel. It uses its running statistics instead."""
    with ExitStack() as undo:

        def look(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if layer.training and inputs and inputs[0].numel() == layer.num_features:
                layer.training = False
                undo.callback(setattr, layer, "training", True)

        for layer in module.modules() if module.training else ():
            if isinstance(layer, _BatchNorm) and not sees_global_batch(layer):
                undo.enter_context(layer.register_forward_pre_hook(look))
        yield


def convert(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Module.to(), but a running mean moves by too little for bfloat16."""
    norms = (layer for layer in module.modules() if isinstance(layer, _NormBase))
    wide = {id(it) for norm in norms for it in chain(norm.parameters(False), norm.buffers(False))}

    def converted(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device)
        stays_wide = dtype == torch.bfloat16 and id(tensor) in wide
        return tensor.to(device, torch.float32 if stays_wide else dtype)

    module._apply(converted)  # type: ignore[no-untyped-call]


def logits_in(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        found = output.get("logits")
    else:
        first = output[0] if isinstance(output, tuple | list) and output else None
        found = getattr(output, "logits", first)
    if isinstance(found, Tensor):
        return found
    fields = f" of {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise InputError(
        f"the model returns a {type(output).__name__}{fields}, but the trainer needs a tensor, "
        "a tuple that starts with one, or `logits`. Take a model with a head, or write a Task."
    )


class TrainedModel:
    def __init__(self, module: nn.Module, placement: Placement) -> None:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise InputError(f"the trainer takes the place of {type(module).__name__}: drop it")
        if has_lazy_parts(module):
            raise InputError("the model has lazy layers: run it on one batch in build_model()")
        describe_code(placement.group)
        describe_layers(placement.group, "model", module)
        layers = list(module.modules())
        convert(module, placement.group.device, placement.dtype)
        self.module = module
        self.collective = any(isinstance(layer, SyncBatchNorm) for layer in layers)
        self.has_batch_norm = has_batch_norm(module)
        self.can_export = export.can_export(module)
        self.sync_layers = BatchNorms(module)
        self.extra_state = self._find_extra_state()
        self._placement = placement
        self._buffers = Buffers(module)
        self._parameters = Parameters(module)
        self._first_parameters = self._parameters.named
        self._learning_norms = [
            layer
            for layer in layers
            if isinstance(layer, _BatchNorm) and layer.affine and layer.weight.requires_grad
        ]
        self._is_training = True

    def _find_extra_state(self) -> ExtraState | None:
        extra = ExtraState(self.module)
        if extra.is_empty() or not (state := extra.state_dict()):
            return None
        warnings.warn(
            f"checkpoints hold the model's {', '.join(state)}, but model.safetensors has only "
            "parameters and buffers",
            stacklevel=1,
        )
        return extra

    def tensors(self) -> tuple[Named, Named]:
        """The parameters and buffers of the state dict, as they are now."""
        self._listed_buffers = self._buffers()
        return (
            [(uncompiled_name(name), tensor) for name, tensor in self._first_parameters],
            [(uncompiled_name(name), tensor) for name, tensor in self._listed_buffers],
        )

    def export(self, folder: Path, target: Path) -> None:
        export.export(self.module, folder, target)

    def join_replica(self) -> None:
        self._buffers.broadcast_constants(self._placement.group)

    def set_training(self, on: bool) -> None:
        self._is_training = on
        self.module.train(on)
        for layer in self._learning_norms:
            if not layer.weight.requires_grad:
                layer.eval()  # What model.freeze names keeps its statistics too.
        if not on:
            seed_beside_torch(self._placement.seed + self._placement.group.rank)

    def run(self, function: Callable[[Any], Any], input: Any, stream: int) -> tuple[Any, bool]:
        """The function's result, and whether it has replaced any of the model's buffers."""
        if self._is_training:
            seed_beside_torch(stream)
        result = function(input)
        changed = self._parameters()
        if changed is not None and not _are_the_same(changed, self._first_parameters):
            raise InputError("the model has added or replaced a parameter after it was built")
        return result, not _are_the_same(self._buffers(), self._listed_buffers)

    def call(self, function: Callable[[Any], Any], batch: Any, samples: int) -> Any:
        """Runs the model on a share, which may be smaller than any batch of one process."""
        if samples > 1:
            return function(batch)
        if samples == 1:
            with _statistics_kept_for_single_values(self.module):
                return function(batch)
        try:
            return function(batch)
        except _core.Error:
            raise
        except Exception as error:
            raise DescribedError(
                f"{describe(error)}\nThis rank had no samples, and ran the model on a batch of "
                "zero rows for the sake of its collectives. Write flatten(1) in place of "
                "view(len(x), -1), or raise train.batch_size."
            ) from None

    def masked_logits(self, padded: tuple[Tensor, Tensor]) -> Tensor:
        tokens, mask = padded
        # transformers' classifiers on decoders find each row's end by their own padding token.
        padding = getattr(getattr(self.module, "config", None), "pad_token_id", None)
        if padding is not None:
            tokens = tokens.masked_fill(mask == 0, padding)
        return self.logits(tokens, attention_mask=mask)

    def logits(self, inputs: Tensor, **keywords: Tensor) -> Tensor:
        output = self.call(partial(self.module, **keywords), inputs, inputs.shape[0])
        return logits_in(output)
