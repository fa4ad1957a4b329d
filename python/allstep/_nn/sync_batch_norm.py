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


@dataclass(eq=False)
class Link:
    """Ties a layer to its ranks."""

    group: _core.Group
    name: str  # Tells the layer's collectives from those of another, and of its own copies.
    # Whether the batch at hand only stands in for an empty share.
    is_on_filler: Callable[[], bool] = bool
    is_on: bool = True

    def __deepcopy__(self, memo: object) -> "Link":
        return Link(self.group, f"{self.name}, copied")

    def normalise(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Tensor | None, Tensor | None, Tensor | None],
        momentum: float | None,
        eps: float,
    ) -> Tensor:
        """Collective. `running` is the mean, the variance and the count of batches."""
        is_filler = self.is_on_filler()
        rows = input[:0] if is_filler else input
        output = _core.sync_batch_norm(
            self.group, self.name, rows, weight, bias, *running, momentum, eps
        )
        if not is_filler:
            return output
        # The rest of the model still gets rows. The sum of none keeps the collective in the graph.
        alone = torch.batch_norm(input, weight, bias, None, None, True, 0.0, eps, False)
        return alone + output.sum().to(alone.dtype)


def stock_forward_over_ranks(link: Link, layer: _BatchNorm, input: Tensor) -> Tensor:
    """What torch's layers do in training mode."""
    running: Any = (None, None, None)
    if layer.track_running_stats and layer.num_batches_tracked is not None:
        running = layer.running_mean, layer.running_var, layer.num_batches_tracked.add_(1)
    return link.normalise(input, layer.weight, layer.bias, running, layer.momentum, layer.eps)


def forward_over_ranks(
    link: Link, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a layer's own `forward`, in which batch_norm() sees all ranks' samples."""
    with _OverAllRanks(link) as mode:
        result = forward(*args, **kwargs)
    kind = type(layer).__name__
    if not mode.was_called and isinstance(layer, _BatchNorm) and "Frozen" not in kind:
        warnings.warn(
            f"{kind}.forward() has not called batch_norm(), so any statistics that it computes "
            "are of one rank's share",
            stacklevel=1,
        )
    return result


def is_scripted_batch_norm(layer: nn.Module) -> bool:
    name = getattr(layer, "original_name", "") if isinstance(layer, torch.jit.ScriptModule) else ""
    return "BatchNorm" in name and "Frozen" not in name


def has_own_statistics(layer: nn.Module) -> bool:
    return "running_mean" in layer._buffers and "Frozen" not in type(layer).__name__


class SyncBatchNorm(_BatchNorm):
    """BatchNorm1d, 2d or 3d over the samples of all ranks, with the same state.

    A `Replica` makes its model's stock layers see the global batch, so this class is only for a
    layer outside one, or on a sub-group.

    Args:
        group: The ranks whose samples the statistics cover.
        num_features: The number of channels.
        *args: The further arguments of torch's BatchNorm, from `eps` on.
        **kwargs: The keywords of torch's BatchNorm, such as `momentum` and `affine`.
    """

    _has_own_forward = False  # If so, it catches the stock forward's call of batch_norm().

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
        self._link = Link(group, _core.name_new_layer(group))

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected [batch, channels, ...], not {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        """Normalises this rank's share. In training mode it is collective, as is its backward.

        Args:
            input: A tensor of shape `[batch, channels, ...]`, which may have no rows.
        """
        if not self.training or self._has_own_forward:
            return super().forward(input)
        return stock_forward_over_ranks(self._link, self, input)

    @classmethod
    def convert(cls, group: _core.Group, module: nn.Module | None = None) -> nn.Module:
        """Replaces the BatchNorm layers of a module, keeping their tensors and hooks.

        A subclass keeps its own forward, in which `batch_norm()` then sees all ranks' samples. A
        warning names the layers that are left as they are.

        Args:
            group: The ranks whose samples the statistics cover.
            module: The model, which is changed in place, or a single layer.

        Returns:
            The model, or the layer's replacement.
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
        scripted = is_scripted_batch_norm(layer)
        return "is scripted: convert the model without torch.jit" if scripted else None
    if not isinstance(layer, _NormBase):
        return "is no subclass of torch's BatchNorm" if has_own_statistics(layer) else None
    if isinstance(layer, _BatchNorm) and isinstance(layer, LazyModuleMixin):
        return "is lazy: run it once before converting"
    return None


def _synchronised(group: _core.Group, layer: _BatchNorm, base: type[SyncBatchNorm]) -> nn.Module:
    original: Any = type(layer)
    kind = base if original in _STOCK else _synchronised_class(original)
    norm = object.__new__(kind)
    vars(norm).update(layer.__getstate__())  # type: ignore[no-untyped-call]
    for table in ("_parameters", "_buffers", "_modules"):
        vars(norm)[table] = copy.copy(vars(layer)[table])
    norm._join(group)
    return norm


@functools.cache
def _synchronised_class(subclass: type[_BatchNorm]) -> type[SyncBatchNorm]:
    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return subclass.forward(self, *args, **kwargs)
        return forward_over_ranks(self._link, self, subclass.forward, self, *args, **kwargs)

    members = {"forward": forward, "_has_own_forward": True}
    return type(f"Sync{subclass.__name__}", (subclass, SyncBatchNorm), members)


class _OverAllRanks(TorchFunctionMode):
    """Takes over a subclass's own calls of batch_norm(), as timm's layers make them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.was_called = False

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
        self.was_called = True
        running = running_mean, running_var
        if training:
            return self._link.normalise(input, weight, bias, (*running, None), momentum, eps)
        return nn.functional.batch_norm(input, *running, weight, bias, False, momentum, eps)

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
