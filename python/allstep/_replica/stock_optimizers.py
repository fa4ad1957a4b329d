"""Watches torch.optim's optimizers step on the parameters of replicas."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as hooks

from allstep import _core
from allstep._replica import sparse
from allstep._util import slabs

if TYPE_CHECKING:
    from allstep._replica.replica import Replica

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# torch's hooks are global, and so is what they look at.
_replicas: "list[weakref.ref[Replica]]" = []
_stepped: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
# Those that a ZeroRedundancyOptimizer steps from its own step(), on this rank's parameters alone.
_shared_out: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
_given_found_inf: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def watch(replica: "Replica") -> None:
    _register_hooks()
    _replicas[:] = [other for other in _replicas if other() is not None] + [weakref.ref(replica)]


def live_replicas() -> "list[Replica]":
    return [*filter(None, (reference() for reference in _replicas))]


def replicas_of(tensors: Callable[[], Iterator[Tensor]]) -> "list[Replica]":
    """Those that have any of the tensors, the latest first. A model's older ones do not count."""
    found: list[Replica] = []
    for replica in reversed(live_replicas()):
        first = next(filter(replica._parameters.has, tensors()), None)
        if first is not None and not any(later._parameters.has(first) for later in found):
            found.append(replica)
    return found


def is_trained(tensor: Tensor) -> bool:
    """Tells weights from inputs that need a gradient, such as an adversarial perturbation."""
    if any(replica._parameters.leaves_alone(tensor) for replica in live_replicas()):
        return False
    return isinstance(tensor, nn.Parameter) or any(
        tensor is other for optimizer in _stepped for other in _tensors_of(optimizer)
    )


@functools.cache
def _register_hooks() -> None:
    hooks.register_optimizer_step_pre_hook(_before_step)
    hooks.register_optimizer_step_post_hook(_after_step)


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def _is_ours(optimizer: torch.optim.Optimizer) -> bool:
    return type(getattr(optimizer, "_core", None)) is _core.Optimizer


def is_zero_optimizer(value: object) -> bool:
    package = sys.modules.get("torch.distributed.optim")
    return package is not None and isinstance(value, package.ZeroRedundancyOptimizer)


def _algorithm_of(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that computes the update."""
    inner: torch.optim.Optimizer = optimizer.optim if is_zero_optimizer(optimizer) else optimizer
    return inner


def _is_watched(optimizer: torch.optim.Optimizer) -> bool:
    return not (_is_ours(optimizer) or torch.compiler.is_compiling() or optimizer in _shared_out)


def _adopt_zero_optimizer(optimizer: Any) -> None:
    if optimizer._overlap_with_ddp:
        problem = "with overlap_with_ddp=True steps only within DDP: leave that option out"
    elif isinstance(optimizer.optim, torch.optim.LBFGS):
        problem = "cannot share out LBFGS, whose update of a parameter depends on all others"
    elif any(map(slabs.is_dtensor, _tensors_of(optimizer))):
        problem = "cannot follow fully_shard(), after which any optimizer's state is sharded"
    else:
        _shared_out.add(optimizer.optim)
        return
    raise _core.Error(f"a ZeroRedundancyOptimizer {problem}")


def _served_by(optimizer: torch.optim.Optimizer) -> "list[Replica]":
    return replicas_of(functools.partial(_tensors_of, optimizer))


def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    if not _is_watched(optimizer):
        return None
    _stepped.add(optimizer)
    replicas = _served_by(optimizer)
    if not replicas:
        return None
    if is_zero_optimizer(optimizer):
        _adopt_zero_optimizer(optimizer)
    for replica in replicas:
        if replica._sharded:
            replica._sharded.before_update(_tensors_of(optimizer))
        replica._before_stock_update()
    if not callable(kwargs.get("closure", args[1] if args[1:] else None)):
        _prepare_gradients(optimizer, replicas)
    replicas[0]._share_random_numbers(True)

    def on_own_stream(closure: Any) -> Any:
        def run() -> Any:
            replicas[0]._share_random_numbers(False)
            loss = _with_global_loss(closure, optimizer, replicas)
            _prepare_gradients(optimizer, replicas)
            replicas[0]._share_random_numbers(True)
            return loss

        return run if callable(closure) else closure

    if "closure" in kwargs:
        return args, {**kwargs, "closure": on_own_stream(kwargs["closure"])}
    return (args[0], *map(on_own_stream, args[1:2]), *args[2:]), kwargs


def _with_global_loss(
    closure: Callable[[], Any], optimizer: torch.optim.Optimizer, replicas: "list[Replica]"
) -> Any:
    """A line search must take the same decisions on all ranks, and so see the same loss."""
    for replica in replicas:
        replica._record_losses()
    own = closure()
    try:
        losses = [loss for replica in replicas for loss in replica._take_recorded_losses()]
    except _core.Error:
        # Of torch's own optimizers, all others merely pass the loss on.
        is_torchs = type(_algorithm_of(optimizer)).__module__.startswith("torch.optim.")
        if is_torchs and not isinstance(optimizer, torch.optim.LBFGS):
            return own
        raise
    if not losses or not isinstance(own, Tensor | float | None):
        return own
    dtype = torch.promote_types(next(_tensors_of(optimizer)).dtype, torch.float32)
    total = sum(losses[1:], losses[0]).to(dtype)
    return total.item() if isinstance(own, float) else total


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not _is_watched(optimizer):
        return
    _take_back_found_inf(optimizer)
    if replicas := _served_by(optimizer):
        replicas[0]._share_random_numbers(False)


def _prepare_gradients(optimizer: torch.optim.Optimizer, replicas: "list[Replica]") -> None:
    _guard_update(optimizer, replicas)
    if any(replica._has_sparse_gradients() for replica in replicas):
        # All ranks' gradients stay alike, whichever rank updates a parameter.
        inner = _algorithm_of(optimizer)
        pairs = zip(inner.param_groups, optimizer.param_groups, strict=True)
        sparse.make_dense_for(inner, [defaults | group for defaults, group in pairs])


def _guard_update(optimizer: torch.optim.Optimizer, replicas: "list[Replica]") -> None:
    """Keeps gradients that are not finite from the weights, on a device that may not know yet.

    A fused optimizer takes the device's flag, as it would a GradScaler's. Any other has to wait.
    """
    if replicas[0].group.device.type == "cpu":
        return
    _take_back_found_inf(optimizer)
    takes_flag = (
        getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
        and not hasattr(optimizer, "found_inf")
    )
    answers = [replica._guard_stock_update(takes_flag) for replica in replicas]
    if flags := [flag for flag in answers if flag is not None]:
        vars(optimizer)["found_inf"] = functools.reduce(torch.maximum, flags)
        _given_found_inf.add(optimizer)


def _take_back_found_inf(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _given_found_inf:
        _given_found_inf.remove(optimizer)
        vars(optimizer).pop("found_inf", None)
