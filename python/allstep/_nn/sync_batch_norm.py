import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from allstep import _core
from allstep._util.arguments import require_group

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class _Name:
    """Tells a layer's collectives from those of another layer, and of its own copies."""

    text: str

    def __deepcopy__(self, memo: object) -> "_Name":
        return _Name(f"{self.text}, copied")


class SyncBatchNorm(_BatchNorm):
    """BatchNorm1d, 2d or 3d over the samples of all ranks, with the same arguments and state.

    In training mode forward is collective, and so is its backward: a rank without samples runs
    both on an empty batch, with a weight of 0, and does not skip.
    """

    def __init__(
        self, group: _core.Group, num_features: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        require_group(group, "SyncBatchNorm(group, num_features)")
        if num_features is None:
            raise TypeError("write SyncBatchNorm(group, num_features)")
        super().__init__(num_features, *args, **kwargs)
        self._join(group)

    def _join(self, group: _core.Group) -> None:
        self.group = group
        self._layer_name = _Name(_core.name_new_layer(group))

    def _join_replica(self, path: str) -> None:
        self._layer_name = _Name(_core.name_layer_of_replica(self.group, path))

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected [batch, channels, ...], not {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        running: tuple[Tensor | None, Tensor | None] = (None, None)
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            running = (self.running_mean, self.running_var)
        return self._normalise(input, *running, self.weight, self.bias, self.momentum, self.eps)

    def _normalise(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float | None,
        eps: float,
    ) -> Tensor:
        self._has_normalised = True
        tensors = weight, bias, running_mean, running_var, self.num_batches_tracked
        return _core.sync_batch_norm(
            self.group, self._layer_name.text, input, *tensors, momentum, eps
        )

    @classmethod
    def convert(cls, group: _core.Group, module: nn.Module | None = None) -> nn.Module:
        """Replaces the batch norms in `module`, keeping their tensors and hooks, and returns it.

        A subclass keeps its own forward, in which batch_norm() then sees all ranks' samples. A
        warning names the layers that are left as they are.
        """
        require_group(group, "SyncBatchNorm.convert(group, model)")
        if not isinstance(module, nn.Module):
            raise TypeError("write SyncBatchNorm.convert(group, model), with an nn.Module")
        done: dict[nn.Module, nn.Module] = {}
        left: list[str] = []

        def visit(path: str, layer: nn.Module) -> nn.Module:
            if layer in done:
                return done[layer]
            done[layer] = layer
            if reason := _reason_to_leave(layer):
                kind = getattr(layer, "original_name", type(layer).__name__)
                left.append(f"{path or 'the model'} ({kind}) {reason}")
            elif isinstance(layer, _BatchNorm) and not isinstance(layer, SyncBatchNorm):
                done[layer] = _synchronised(group, layer, cls)
            result = done[layer]
            for name, child in list(result._modules.items()):
                if child is not None:
                    converted = visit(f"{path}.{name}" if path else name, child)
                    if converted is not child:
                        result._modules[name] = converted
            return result

        module = visit("", module)
        if left:
            more = f"\n  and {len(left) - 10} more" if len(left) > 10 else ""
            warnings.warn(
                "SyncBatchNorm.convert() leaves these layers, so their statistics are of one "
                "rank's share:\n  " + "\n  ".join(left[:10]) + more,
                stacklevel=2,
            )
        return module


def _reason_to_leave(layer: nn.Module) -> str | None:
    if isinstance(layer, SyncBatchNorm):
        return None
    if isinstance(layer, torch.jit.ScriptModule):
        scripted = "BatchNorm" in getattr(layer, "original_name", "")
        return "is scripted: convert the model without torch.jit" if scripted else None
    if not isinstance(layer, _NormBase):
        has_statistics = "running_mean" in layer._buffers and "Frozen" not in type(layer).__name__
        return "is no subclass of torch's BatchNorm" if has_statistics else None
    if isinstance(layer, _BatchNorm) and isinstance(layer, LazyModuleMixin):
        return "is lazy: run it once before converting"
    return None


def _synchronised(group: _core.Group, layer: _BatchNorm, base: type[SyncBatchNorm]) -> nn.Module:
    original: Any = type(layer)
    kind = base if original in _STOCK else _synchronised_class(original)
    norm = object.__new__(kind)
    vars(norm).update(vars(layer))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(norm)[table] = copy.copy(vars(layer)[table])
    norm._join(group)
    return norm


@functools.cache
def _synchronised_class(subclass: type[_BatchNorm]) -> type[SyncBatchNorm]:
    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return subclass.forward(self, *args, **kwargs)
        self._has_normalised = False
        with _OverAllRanks(self):
            result = subclass.forward(self, *args, **kwargs)
        if not self._has_normalised:
            warnings.warn(
                f"{subclass.__name__}.forward() has not called batch_norm(), so any statistics "
                "that it computes are of one rank's share",
                stacklevel=1,
            )
        return result

    return type(f"Sync{subclass.__name__}", (subclass, SyncBatchNorm), {"forward": forward})


class _OverAllRanks(TorchFunctionMode):
    """Takes over a subclass's own calls of batch_norm(), as timm's layers make them."""

    def __init__(self, layer: SyncBatchNorm) -> None:
        self._layer = layer

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        ours: dict[object, Callable[..., Any]] = {
            nn.functional.batch_norm: self._functional,
            torch.batch_norm: self._builtin,
        }
        return ours.get(function, function)(*args, **(kwargs or {}))

    def _functional(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = input, running_mean, running_var, weight, bias
        if training:
            return self._layer._normalise(*tensors, momentum, eps)
        self._layer._has_normalised = True
        return nn.functional.batch_norm(*tensors, False, momentum, eps)

    def _builtin(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        return self._functional(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
