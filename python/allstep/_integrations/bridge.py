"""Trains a framework's modules through a replica."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._integrations.local_batch import LocalBatch
from allstep._integrations.one_process_random import OneProcessRandom
from allstep._integrations.uneven_gathers import UnevenGathers
from allstep._replica import fsdp, stock_optimizers
from allstep._replica.replica import Replica

_TO_ACCEPT = "With a weight, check_weights=False accepts a loss that depends on the split."


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object an attribute of its own for a while."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if name in before else delattr(owner, name)


def skips_overflows(scaler: torch.amp.GradScaler | None) -> bool:
    """Whether the framework leaves out steps that are not finite, so that they are no error."""
    return scaler is not None and scaler.is_enabled()


class _FrameworksReplica(Replica):
    """Unlike one that the user has made, it is never taken over by another adapter."""


class _CatchUpHook:
    """Runs before a module's state_dict(), by which any framework reads the weights to save."""

    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = weakref.ref(bridge)

    def __call__(self, *_: object) -> None:
        if (bridge := self._bridge()) is not None:
            bridge.catch_up()

    def __reduce__(self) -> tuple[Any, ...]:
        """torch.save(model) is a save too, and its file must open without allstep.

        So a copy's hook is slice(), a built-in that takes a hook's three arguments to no effect.
        """
        self()
        return functools.partial, (slice,)


class Bridge:
    """Drives a replica from a framework's loop, which tells of a micro-batch only as it comes.

    Each backward() adds the gradient that one process would get from the global batch. `batch` says
    what this rank has in hand, and `how_to_weigh` is how the framework's user gives a weight.
    """

    def __init__(
        self, group: _core.Group, batch: Callable[[], LocalBatch], how_to_weigh: str
    ) -> None:
        self.group = group
        self.random = OneProcessRandom(group.rank)
        self.replica: Replica | None = None
        self._batch, self._how_to_weigh = batch, how_to_weigh
        self.uneven_gathers = UnevenGathers()
        self._is_within_step = self._has_run_backward = False
        self._resumed_batch_norm: str | None = None
        self._hooks = ExitStack()

    def replicate(self, modules: Sequence[nn.Module], scales_loss: bool, **options: Any) -> None:
        """Collective. One replica has all modules, since a loss may reach any of them."""
        self.finish()
        self.catch_up()
        if not self.random.is_detached:
            self.random.detach()
        whole = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        if fsdp.has_shards(whole):
            raise _core.Error(
                "allstep's adapters refuse fully_shard(): use a Replica in your own loop"
            )
        latest = next(iter(stock_optimizers.replicas_of(whole.parameters)), None)
        if type(latest) is Replica and latest.module is whole:
            self.replica = latest  # The user has made it, for an optimizer of allstep's.
        else:
            if scales_loss:  # All ranks have the same sums, so their scalers decide alike.
                options["non_finite"] = "ignore"
            self.replica = _FrameworksReplica(self.group, whole, **options)
        this = weakref.ref(self)
        self.replica._norms.is_on_filler = lambda: (it := this()) is not None and it._is_on_filler()
        if self._resumed_batch_norm is not None:
            self.replica._resume_batch_norm(self._resumed_batch_norm)
        self._hooks.close()
        hook = _CatchUpHook(self)
        layer: Any
        for layer in whole.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # These take no hooks.
                self._hooks.enter_context(layer.register_state_dict_pre_hook(hook))

    def _is_on_filler(self) -> bool:
        batch = self._batch()
        batch.require_known("BatchNorm")
        return batch.is_filler

    def catch_up(self) -> None:
        """Raises if a step was not finite, which a device tells the host only two steps later.

        Every rank's device knows of all ranks, so one rank may call this alone.
        """
        if self.replica is not None:
            self.replica._catch_up()

    def release(self) -> None:
        """Leaves the modules and the default generator as one process would."""
        try:
            self.catch_up()
        finally:
            if isinstance(self.replica, _FrameworksReplica):
                self.replica._norms.release()
            self.replica, self._resumed_batch_norm = None, None
            self._hooks.close()
            if self.random.is_detached:
                self.random.attach()

    def backward(
        self,
        loss: Tensor,
        scaled: Tensor,
        weight: SupportsFloat | None,
        *,
        is_last: bool,
        retain_graph: bool = False,
        **others: Any,
    ) -> _core.GlobalLoss:
        """Collective. `scaled` is the framework's multiple of the user's `loss`.

        Gradients stay on their ranks until the step's last micro-batch.
        """
        if others:
            raise TypeError(f"allstep's backward() takes no {', '.join(others)}")
        if self.replica is None:
            raise _core.Error(
                "backward() needs a model with trainable parameters from prepare(), which "
                "free_memory() undoes"
            )
        batch = self._batch()
        self._has_run_backward = True
        self.uneven_gathers.check(_core.undivided_loss(loss, scaled))
        given = 0.0 if batch.is_filler else None if weight is None else float(weight)
        is_first, self._is_within_step = not self._is_within_step, False
        try:
            result = _core.backward_for_adapter(
                self.replica, loss, scaled, given, retain_graph, is_first, is_last
            )
        except _core.Error as error:
            if str(error).startswith("the loss at"):
                error.args = (f"{error}\n{self._how_to_weigh} {_TO_ACCEPT}",)
            raise
        self._is_within_step = not is_last
        if result.has_sum:
            batch.require_known("a sum, unlike a mean with its weight,")
        return result

    def finish(self) -> None:
        """Collective. Sums the gradients so far, although more micro-batches were to come."""
        self._is_within_step = False
        if self.replica is not None:
            self.replica._finish_step()

    def require_backward(self, optimizer: torch.optim.Optimizer, instead: str) -> None:
        """Before an update. Under DDP a plain loss.backward() sums the gradients too."""
        if self._has_run_backward or self.replica is None or self.group.size == 1:
            return
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        has = self.replica._parameters.has
        if self.replica.steps == 0 and any(has(it) and it.grad is not None for it in parameters):
            raise _core.Error(
                f"loss.backward() has given each rank only its own gradients: call {instead}"
            )

    def clip_by_replica(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        """Collective. Returns the 2-norm, or None if the clipping is left to the framework.

        The replica reads whole buckets, where torch reads each .grad. And no rank has those whole
        on a device if allstep's optimizer is sharded.
        """
        replica = self.replica
        # One process may have called the loss's own backward(), of which a replica knows nothing.
        if replica is None or (self.group.size == 1 and type(replica) is not Replica):
            return None
        given = {id(each): each for each in parameters}
        own = {id(each): each for _, each in replica._parameters.named}
        if any(own[key].requires_grad for key in own.keys() - given.keys()):
            return None
        # A frozen parameter may have kept a gradient, as a GAN's other network does.
        either = own | given
        if any(either[key].grad is not None for key in own.keys() ^ given.keys()):
            return None
        return replica.clip_grad_norm(max_norm)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        steps = 0 if self.replica is None else self.replica.steps
        batch_norm = "sync" if self.replica is None else self.replica._batch_norm
        return {"steps": steps, "random": self.random.state_dict(), "batch_norm": batch_norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.finish()
        self._resumed_batch_norm = state.get("batch_norm", "local")
        if self.replica is not None:
            self.replica._continue_at(state["steps"])
            self.replica._resume_batch_norm(self._resumed_batch_norm)
        self.random.load_state_dict(state["random"])
