import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, cast

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._nn.batch_norms import BatchNorms
from allstep._replica import fsdp, fsdp_checks, loops, sparse, stock_optimizers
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
    """Dynamic loss scaling for float16, which a `Replica` does in place of a GradScaler.

    An overflow halves the scale and skips the step. Gradients are already unscaled when the step
    ends.

    Args:
        initial: The scale of the first step.
        growth_interval: After how many steps without an overflow the scale doubles.
    """

    initial: float = 65536.0
    growth_interval: int = 2000


class Replica(_core.Replica):
    """Collective. Keeps a module equal on all ranks, and gives it the global batch's gradients.

    The module is not wrapped, so go on calling and saving it as always. Calls and attributes that
    the replica lacks go to it.

    Args:
        group: The ranks that train the module.
        module: The model, with all parameters that the loss trains. It is moved to the group's
            device, gets rank 0's state, and is kept as the attribute `module`. After FSDP2's
            `fully_shard()`, each rank keeps its own shards.
        bucket_mb: The size in MiB of the buckets in which gradients are sent during backward. By
            default it is chosen from the model's size.
        seed: The seed of the random numbers in training, such as dropout's. By default it is rank
            0's torch seed.
        non_finite: What a NaN or an infinity in the gradients does. With "stop" all ranks raise,
            with "skip" the optimizers leave the step out, and with "ignore" nothing is checked.
            "auto" skips with `loss_scaling`, and otherwise stops.
        loss_scaling: Scales the loss, for training in float16.
        sync_buffers: Whether all ranks get the same buffers after each step. Otherwise each rank
            keeps its own.
        verify_replicas: Whether the ranks compare their weights and buffers as they train, and
            raise if these differ.
        reseed: Whether to seed torch's default generators, so that the ranks draw different numbers
            in training and the same ones outside it.
        wire: The type in which wider gradients travel, for a slow network. By default they travel
            as they are.
        batch_norm: Whether BatchNorm layers see the global batch ("sync") or this rank's share
            ("local"). The default is "sync", or what a resumed job was saved with.
        check_weights: Whether a weight that you give with a loss is compared with the loss's graph
            in the first three steps.
        **others: Any other keyword, such as DDP's `find_unused_parameters`, raises an error.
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
        self.module = module
        # The garbage collector cannot follow references from C++, so the strong ones are here.
        self._sharded: fsdp.ShardedModel | None = None
        if fsdp.has_shards(module):
            fsdp_checks.check_job(group, wire)
            self._sharded = fsdp.ShardedModel(group, module)
            self._sharded.gradients.checks_finite = non_finite != "ignore"
        else:
            fsdp_checks.check_unknown_sharding(module, [], module.named_parameters())
            module.to(group.device)
        self._parameters = Parameters(module, self._sharded)
        self._buffers = Buffers(module)
        self._norms = BatchNorms(module)
        super().__init__(
            group,
            self._parameters.named,
            sparse.table_names(module),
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
            self._sharded and weakref.proxy(self._sharded),
        )
        if self._sharded:
            self._sharded.attach(self)
        self._buffers.broadcast_constants(group)
        stock_optimizers.watch(self)

    def forward_backward(
        self, compute_loss: Callable[[Any], loops.Loss | loops.Term], batch: Any
    ) -> Tensor:
        """Collective. Runs all of a step before the optimizer's update.

        Afterwards the parameters have the gradients that one process would get from the global
        batch. If `compute_loss` raises on one rank, all ranks raise.

        Args:
            compute_loss: A function that takes a batch on the device, and returns what `backward()`
                takes, or a pair of a loss and its weight. It is called for each of this rank's
                micro-batches, so not at all for an empty share. With a `micro_batch_size` it may be
                called twice for the same samples.
            batch: Whatever the loader gave. None is an empty share.

        Returns:
            The loss of the global batch, as a tensor on the device. It is the same on all ranks.
        """
        return loops.forward_backward(self, compute_loss, batch)

    def evaluate(
        self, measure: Callable[[Any], Mapping[str, loops.Figure]], loader: Iterable[Any]
    ) -> dict[str, float]:
        """Collective. Measures the model over one pass of a loader, counting each sample once.

        The model runs in evaluation mode and without gradients, and then gets its modes back.

        Args:
            measure: A function that takes a batch on the device, and returns a dict of figures. A
                figure is a tensor with a value for each sample or token, or a pair of a mean and
                what that is the mean over.
            loader: Gives this rank's shares, as `allstep.DataLoader` does.

        Returns:
            Each figure's mean over the whole data set. It is the same on all ranks.
        """
        return loops.evaluate(self, measure, loader)

    def begin_step(
        self,
        weights: Weights | None = None,
        micro_batches: int | None = None,
    ) -> None:
        """Collective. Begins a step that accumulates several micro-batches, as in `begin_step(4)`.

        Call `backward()` or `skip()` once for each of them, and do not divide the loss by their
        number. Only the last call sends gradients.

        Args:
            weights: This rank's total count for each mean in the loss, as one number, a list or a
                dict. It is needed only if the counts of the terms do not stay in proportion. A
                single argument is taken as `micro_batches`.
            micro_batches: How many micro-batches this rank has in the step. The ranks may differ in
                that.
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
        """Collective. Takes the place of `loss.backward()`, and gives the global batch's gradients.

        What each term of the loss is a mean or a sum over is read from its graph. If the loss would
        not give one process's gradient, all ranks raise.

        Args:
            loss: The loss of this rank's share. Several losses to be added up can also be given in
                a list, or in a dict, which is taken in the order of its sorted keys. Each of them
                may be a pair of a loss and its weight, or None if this rank lacks it.
            weight: What the loss is the mean over, such as its number of tokens. It is needed only
                where the graph does not show that, as in a compiled loss.
            retain_graph: Whether to keep the graph for another backward pass.
        """
        if type(loss) is Tensor and (weight is None or isinstance(weight, int | float)):
            self._backward_one(loss, weight, retain_graph)  # The usual form, in few calls.
            return
        terms, names = loops.terms_of(loss if weight is None else [(loss, weight)])
        _core.backward_several(self, terms, names, retain_graph)

    def clip_grad_norm(self, max_norm: SupportsFloat, *others: object) -> Tensor:
        """Collective. Clips the gradient of the global batch, between backward and the update.

        Args:
            max_norm: The limit for the 2-norm of all parameters' gradients together.
            *others: Any further argument, as torch's `clip_grad_norm_()` would take, raises an
                error.

        Returns:
            The norm before clipping.
        """
        if others or not hasattr(max_norm, "__float__"):
            raise TypeError("clip_grad_norm() takes only the limit, for all of the parameters")
        return self._clip_grad_norm(float(max_norm))

    def compile(self, **options: Any) -> nn.Module:
        """Returns the module compiled by `torch.compile`, to be called in the module's place.

        Its graphs are cut where buckets end, so that gradients are still sent during backward.

        Args:
            **options: The keywords of `torch.compile`, such as `mode`.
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
