import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, SupportsFloat

from torch import Tensor, nn

from allstep import _core
from allstep._buffers import Buffers

Term = tuple[Tensor | None, SupportsFloat]


@dataclass(frozen=True)
class LossScaling:
    """Dynamic loss scaling for float16. Gradients are already unscaled when the step ends."""

    initial: float = 65536.0
    growth_interval: int = 2000


class Replica(_core.Replica):
    """Keeps a module the same on all ranks, and gives it the gradients of the global batch.

    Collective. The module is moved to the group's device and gets rank 0's state. It is not
    wrapped: go on calling it as always.
    """

    def __init__(
        self,
        group: _core.Group,
        module: nn.Module,
        *,
        bucket_mb: float = 25.0,
        seed: int | None = None,
        non_finite: Literal["auto", "stop", "skip", "ignore"] = "auto",
        loss_scaling: LossScaling | None = None,
        sync_buffers: bool = True,
    ) -> None:
        self.module = module.to(group.device)
        # The garbage collector cannot follow references from C++, so the strong one is here.
        self._buffers = Buffers(module)
        super().__init__(
            group,
            list(module.named_parameters(remove_duplicate=False)),
            weakref.proxy(self._buffers),
            bucket_mb,
            seed,
            non_finite,
            (loss_scaling.initial, loss_scaling.growth_interval) if loss_scaling else None,
            sync_buffers,
        )
        self._buffers.broadcast_constants(group)

    def backward(
        self,
        loss: Tensor | Iterable[Term] | Mapping[str, Term],
        weight: SupportsFloat | None = None,
    ) -> None:
        """Takes the place of `loss.backward()`. `weight` is what the loss is the mean over.

        For a sum of terms, give (loss, weight) pairs: in a list, or in a dict, which is taken in
        the order of its sorted keys.
        """
        if isinstance(loss, Tensor) != (weight is not None):
            raise TypeError("backward() takes a loss and its weight, or (loss, weight) pairs alone")
        if weight is not None and isinstance(loss, Tensor):
            loss = [(loss, weight)]
        elif isinstance(loss, Mapping):
            loss = [loss[name] for name in sorted(loss)]
        self._backward([(mean, float(count)) for mean, count in loss])
