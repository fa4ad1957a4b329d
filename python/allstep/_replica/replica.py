import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, cast

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._nn.batch_norms import BatchNorms
from allstep._replica import loops, stock_optimizers
from allstep._replica.buffers import Buffers
from allstep._replica.parameters import Parameters

Weights = SupportsFloat | Iterable[SupportsFloat] | Mapping[str, SupportsFloat]

_INSTEAD = {
    "no_sync": "call begin_step(), and only the step's last backward() sends gradients",
    "join": "a rank whose data has ended calls skip() until last_step.weights is empty",
    "clip_grad_norm_": "call clip_grad_norm(max_norm)",
    "step": "call backward(loss), and then the optimizer's step()",
}


@dataclass(frozen=True)
class LossScaling:
    """Dynamic loss scaling for float16. Gradients are already unscaled when the step ends."""

    initial: float = 65536.0
    growth_interval: int = 2000


class Replica(_core.Replica):
    """Keeps a module the same on all ranks, and gives it the gradients of the global batch.

    Collective. The module is moved to the group's device and gets rank 0's state. It is not
    wrapped: go on calling it as always. Calls and attributes that the replica lacks go to it.

    Its BatchNorm layers see the global batch. With `batch_norm="local"` they see this rank's share,
    as they do in a job that resumes from such a checkpoint, unless `batch_norm="sync"` is given.
    """

    def __init__(
        self,
        group: _core.Group,
        module: nn.Module | None = None,
        *,
        bucket_mb: float | None = None,
        seed: int | None = None,
        non_finite: Literal["auto", "stop", "skip", "ignore"] = "auto",
        loss_scaling: LossScaling | None = None,
        sync_buffers: bool = True,
        verify_replicas: bool = True,
        reseed: bool = True,
        wire: Literal["bfloat16", "float32"] | torch.dtype | None = None,
        batch_norm: Literal["sync", "local"] | None = None,
        check_weights: bool = True,
        **others: object,
    ) -> None:
        if not isinstance(group, _core.Group) or not isinstance(module, nn.Module):
            raise TypeError(
                "a Replica takes the group and then the model: "
                "Replica(allstep.Group.from_environment(), model)"
            )
        if others:
            raise TypeError(
                f"a Replica has no {', '.join(others)}. It takes its device from the group, and "
                "needs no flag for unused parameters or a changing graph"
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"a Replica takes the place of {type(module).__name__}: pass its .module"
            )
        self._group = group  # Keeps it known to torchmetrics.
        self.module = module.to(group.device)
        # The garbage collector cannot follow references from C++, so the strong ones are here.
        self._parameters = Parameters(module)
        self._buffers = Buffers(module)
        self._norms = BatchNorms(module)
        super().__init__(
            group,
            self._parameters.named,
            weakref.proxy(self._parameters),
            weakref.proxy(self._buffers),
            stock_optimizers.is_trained,
            bucket_mb or 0.0,
            seed,
            non_finite,
            (loss_scaling.initial, loss_scaling.growth_interval) if loss_scaling else None,
            sync_buffers,
            verify_replicas,
            reseed,
            None if wire is None else str(wire).removeprefix("torch."),
            batch_norm,
            weakref.proxy(self._norms),
            check_weights,
        )
        self._buffers.broadcast_constants(group)
        stock_optimizers.watch(self)

    def forward_backward(
        self, compute_loss: Callable[[Any], loops.Loss | loops.Term], batch: Any
    ) -> Tensor:
        """Collective. All of a step before the update, for whatever the loader gave.

        Calls `compute_loss` on each of this rank's micro-batches, moved to the device, and returns
        the loss of the global batch. `compute_loss` returns what `backward()` takes, or a pair of a
        loss and its weight. With a `micro_batch_size` it may be called twice for the same samples.
        If it raises on one rank, all ranks raise.
        """
        return loops.forward_backward(self, compute_loss, batch)

    def evaluate(
        self, measure: Callable[[Any], Mapping[str, loops.Figure]], loader: Iterable[Any]
    ) -> dict[str, float]:
        """Collective. Each figure's mean over one pass of the loader, the same on all ranks.

        Calls `measure` on each micro-batch, moved to the device, in evaluation mode and without
        gradients. It returns a dict of figures. A figure is a tensor with a value for each sample
        or token, or a pair of a mean and what that is the mean over.
        """
        return loops.evaluate(self._group, self.module, measure, loader)

    def begin_step(
        self,
        weights: Weights | None = None,
        micro_batches: int | None = None,
    ) -> None:
        """Collective. Begins a step of several micro-batches, as in `begin_step(4)`.

        If the counts of the loss's terms do not stay in proportion, give this rank's totals first:
        one number, or one for each mean, in a list or a dict.
        """
        if micro_batches is None:
            if not hasattr(weights, "__index__"):
                raise TypeError("begin_step() needs the number of this rank's micro-batches")
            weights, micro_batches = None, cast(int, weights)
        if isinstance(weights, Mapping):
            weights = [weights[name] for name in sorted(weights)]
        elif weights is not None and (
            not isinstance(weights, Iterable) or getattr(weights, "ndim", 1) == 0
        ):
            weights = [cast(SupportsFloat, weights)]
        totals = None if weights is None else [float(weight) for weight in weights]
        self._begin_step(totals, operator.index(micro_batches))

    def backward(
        self,
        loss: loops.Loss,
        weight: SupportsFloat | None = None,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Takes the place of `loss.backward()`. Each term's count is read from the loss's graph.

        For a sum of losses, give a list, or a dict, which is taken in the order of its sorted keys.
        Where the graph does not show what a loss is the mean over, give that as `weight`, or in a
        (loss, weight) pair.
        """
        if isinstance(loss, Tensor) and (weight is None or isinstance(weight, int | float)):
            self._backward_one(loss, weight, retain_graph)  # The usual form, in few calls.
            return
        terms, names = loops.terms_of(loss if weight is None else [(loss, weight)])
        _core.backward_several(self, terms, names, retain_graph)

    def clip_grad_norm(self, max_norm: SupportsFloat, *others: object) -> Tensor:
        """Collective. Clips the global gradient to a 2-norm, and returns the norm that it had."""
        if others or not hasattr(max_norm, "__float__"):
            raise TypeError("clip_grad_norm() takes only the limit, for all of the parameters")
        return self._clip_grad_norm(float(max_norm))

    def compile(self, **options: Any) -> nn.Module:
        """Returns `torch.compile(module, **options)`, to be called in the module's place.

        Its graphs are cut where buckets end, so that these still leave during backward.
        """
        from allstep._replica.compilation import compile_in_parts  # Importing Dynamo takes seconds.

        return compile_in_parts(self.module, weakref.ref(self), options)

    def __repr__(self) -> str:
        return f"Replica({self.group!r}, steps={self.steps}, module={self.module!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _INSTEAD:
            raise AttributeError(f"a Replica has no {name}: {_INSTEAD[name]}")
        if name.startswith("_") or name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)
