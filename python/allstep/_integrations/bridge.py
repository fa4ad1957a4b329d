"""What the adapters to Lightning, Accelerate and transformers have in common."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from allstep import _core
from allstep._replica import stock_optimizers
from allstep._replica.replica import Replica
from allstep._util import rng

_DDP_NAMES = {"bucket_cap_mb": "bucket_mb", "broadcast_buffers": "sync_buffers"}
_NEEDLESS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object an attribute of its own for a while."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if name in before else delattr(owner, name)


def join(device: Literal["auto", "cpu", "cuda"], timeout: float | None = None) -> _core.Group:
    """Collective. The job's group, whose ranks torch.distributed has too if they are several."""
    if dist.is_initialized():
        return _core.Group.from_process_group(device=device)
    group = _core.Group.from_environment(device=device, timeout=timeout)
    if group.size > 1:
        group.init_process_group()
    return group


def export_ranks(group: _core.Group) -> None:
    """Accelerate knows only these variables, which srun and mpirun do not set."""
    if group.size > 1 and "LOCAL_RANK" not in os.environ:
        ranks = {"RANK": group.rank, "WORLD_SIZE": group.size, "LOCAL_RANK": group.local_rank}
        ranks["LOCAL_WORLD_SIZE"] = group.local_size
        os.environ.update({name: str(number) for name, number in ranks.items()})


def replica_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """From a mix of a Replica's options and DistributedDataParallel's."""
    kept = {name: value for name, value in options.items() if name not in _NEEDLESS}
    return {_DDP_NAMES.get(name, name): value for name, value in kept.items() if value is not None}


def skips_overflows(scaler: torch.amp.GradScaler | None) -> bool:
    """Whether the framework leaves out steps that are not finite, so that they are no error."""
    return scaler is not None and scaler.is_enabled()


class OneProcessRandom:
    """torch's default generator as one process would have it, if only its loaders drew from it.

    A replica gives each rank its own stream, so the loaders' order must come from here.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._generator = torch.default_generator
        self._seeds: list[int] = []

    def detach(self) -> None:
        """From now on the default generator goes its own way."""
        self._generator = torch.Generator().set_state(torch.get_rng_state())
        self._seeds = [torch.initial_seed()]

    def attach(self) -> None:
        torch.set_rng_state(self._current().get_state())
        self._generator = torch.default_generator

    @property
    def is_detached(self) -> bool:
        return self._generator is not torch.default_generator

    def _current(self) -> torch.Generator:
        if not self.is_detached:
            return self._generator
        seed = torch.initial_seed()
        as_seeded = torch.Generator().manual_seed(seed)
        if seed not in self._seeds or torch.equal(torch.get_rng_state(), as_seeded.get_state()):
            self._generator, self._seeds = as_seeded, [seed]
            torch.rand((), device="cpu")  # So that this call of manual_seed() is noticed only once.
        return self._generator

    def draw_seed(self, generator: torch.Generator | None) -> int:
        seed = torch.empty((), dtype=torch.int64, device="cpu")
        return int(seed.random_(generator=generator or self._current()))

    def states(self) -> rng.States:
        return self._current().get_state(), *rng.get_states()[1:]

    def go_on_from(self, states: rng.States) -> None:
        if self._rank == 0:
            rng.set_states((torch.get_rng_state(), *states[1:]))
        if self._rank == 0 or self.is_detached:
            self._current().set_state(states[0])

    def state_dict(self) -> dict[str, Any]:
        return {"states": rng.encode(self.states()), "seed": torch.initial_seed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.go_on_from(rng.decode(state["states"]))
        self._seeds = [torch.initial_seed(), state["seed"]]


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

    Each backward() adds the gradient of the weighted mean over the ranks, as one process's would
    on the global batch. The framework goes on dividing losses by its number of micro-batches, and
    scaling them for float16.
    """

    def __init__(self, group: _core.Group) -> None:
        self.group = group
        self.random = OneProcessRandom(group.rank)
        self.replica: Replica | None = None
        # Whether the batch at hand only stands in for an empty share, which BatchNorm leaves out.
        self.is_on_filler: Callable[[], bool] = bool
        self._resumed_batch_norm: str | None = None
        self._hooks = ExitStack()

    def replicate(self, modules: Sequence[nn.Module], scales_loss: bool, **options: Any) -> None:
        """Collective. One replica has all modules, since a loss may reach any of them."""
        self.finish()
        self.catch_up()
        if not self.random.is_detached:
            self.random.detach()
        whole = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        latest = next(iter(stock_optimizers.replicas_of(whole.parameters)), None)
        if type(latest) is Replica and latest.module is whole:
            self.replica = latest  # The user has made it, for an optimizer of allstep's.
        else:
            if scales_loss:  # All ranks have the same sums, so their scalers decide alike.
                options["non_finite"] = "ignore"
            self.replica = _FrameworksReplica(self.group, whole, **options)
        this = weakref.ref(self)
        self.replica._norms.is_on_filler = lambda: (it := this()) is not None and it.is_on_filler()
        if self._resumed_batch_norm is not None:
            self.replica._resume_batch_norm(self._resumed_batch_norm)
        self._hooks.close()
        hook = _CatchUpHook(self)
        layer: Any
        for layer in whole.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # These take no hooks.
                self._hooks.enter_context(layer.register_state_dict_pre_hook(hook))

    def catch_up(self) -> None:
        """Raises if a step was not finite, which a device tells the host only two steps later.

        Every rank's device knows of all ranks, so one rank may call this alone.
        """
        if self.replica is not None:
            self.replica._catch_up()

    def serve_forward(self) -> None:
        """Collective. Serves BatchNorm until the other ranks have ended their forward passes."""
        if self.replica is not None:
            self.replica._serve_forward()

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
        weight: float,
        *,
        to_come: int = 0,
        total: float | None = None,
        retain_graph: bool = False,
        **others: Any,
    ) -> None:
        """Collective. Gradients stay on their ranks while more micro-batches are `to_come`.

        `total` is the sum of the ranks' weights, if that is known.
        """
        if others:
            raise TypeError(f"allstep's backward() takes no {', '.join(others)}")
        if self.replica is None:
            raise _core.Error(
                "backward() needs a model with trainable parameters from prepare(), which "
                "free_memory() undoes"
            )
        totals = None if total is None else [float(total)]
        self.replica._backward_for_adapter(loss, float(weight), retain_graph, to_come == 0, totals)

    def finish(self) -> None:
        """Collective. Sums the gradients so far, although more micro-batches were to come."""
        if self.replica is not None:
            self.replica._finish_step()

    def clip_by_replica(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        """Collective. Returns the 2-norm, or None if the clipping is left to the framework.

        That reads .grad, which no rank has whole on a device if allstep's optimizer is sharded.
        """
        if type(self.replica) is not Replica:  # Only the user's can have such an optimizer.
            return None
        trained = {id(each) for each in self.replica.module.parameters() if each.requires_grad}
        if {id(each) for each in parameters if each.requires_grad} != trained:
            return None
        return self.replica.clip_grad_norm(max_norm)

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
