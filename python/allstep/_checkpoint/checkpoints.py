import atexit
import contextlib
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from types import TracebackType
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

import torch
from torch import nn

from allstep import _core
from allstep._checkpoint import large_tensors, state_dicts
from allstep._checkpoint.module_state import ExtraState, FrozenWeights, LateBuffers
from allstep._data.loader import DataLoader
from allstep._data.reader import Reader
from allstep._optim.optimizers import Optimizer
from allstep._replica.replica import Replica
from allstep._util.arguments import require_group

Result = TypeVar("Result")
Restore = Callable[[Any], object]
Regroup = Callable[[list[Any]], Any]


@dataclass
class _Tracked:
    """What the C++ side calls. `take` gives the state, what must be equal, and what may differ."""

    take: Callable[[], tuple[Any, Any, Any]]
    restore: Restore
    regroup: Regroup | None = None
    decode: Callable[[Any], Any] = lambda saved: saved
    # With --min-ranks: gives what can change outside an update, and takes a copy of it back.
    volatile: tuple[Callable[[], Any], Restore] | None = None

    def keep(self) -> Callable[[], object] | None:
        """Copies what is volatile, and returns the function that brings it back."""
        if self.volatile is None:
            return None
        save, restore = self.volatile
        kept = state_dicts.copy_of(save())
        return lambda: restore(state_dicts.copy_of(kept))

    def load(self, saved: Any) -> None:
        self.restore(self.decode(saved))

    def load_from_all(self, saved: list[Any]) -> None:
        assert self.regroup is not None
        self.restore(self.regroup([self.decode(state) for state in saved]))


def _first_ranks(states: list[Any]) -> Any:
    return states[0]


def _of_functions(save: Callable[[], Any], restore: Restore, regroup: Regroup | None) -> _Tracked:
    def take() -> tuple[Any, Any, Any]:
        state = save()
        return state, None, state

    def go_back(state: Any) -> None:
        restore(state_dicts.copy_of(state, "cpu"))

    return _Tracked(take, restore, regroup, volatile=(save, go_back))


def _options_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Schedulers keep part of their state in the groups."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _set_options(optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
    if len(saved) != len(optimizer.param_groups):
        raise _core.Error(
            f"the saved optimizer has {len(saved)} groups of parameters, "
            f"not {len(optimizer.param_groups)}"
        )
    for group, options in zip(optimizer.param_groups, saved, strict=True):
        group.update(options)
    if isinstance(optimizer, Optimizer):
        optimizer._core.set_groups(optimizer.param_groups)


def _volatile_of(owner: Any) -> tuple[Callable[[], Any], Restore] | None:
    if isinstance(owner, torch.optim.Optimizer):
        return partial(_options_of, owner), partial(_set_options, owner)
    if isinstance(owner, LateBuffers) or (isinstance(owner, ExtraState) and owner.is_empty()):
        return None
    return owner.state_dict, owner.load_state_dict


def _of_object(name: str, owner: Any, regroup: Regroup | None) -> _Tracked:
    if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
        raise TypeError(
            f"cannot track a {type(owner).__name__} as {name!r}: it has no state_dict(), so "
            "give a function that returns it and one that restores it"
        )

    def take() -> tuple[Any, Any, Any]:
        state = owner.state_dict()
        compared = state_dicts.leaves(state)
        trained: list[str] = []
        if isinstance(owner, torch.optim.Optimizer):
            trained = list(compared)
        elif isinstance(owner, nn.Module):
            trained = [key for key, _ in owner.named_parameters(remove_duplicate=False)]
        identical = {key: compared.pop(key) for key in trained if key in compared}
        return large_tensors.pack(state), identical, compared

    def restore(saved: Any) -> None:
        is_module = isinstance(owner, nn.Module)
        owner.load_state_dict(state_dicts.renamed_for(owner, saved) if is_module else saved)

    return _Tracked(take, restore, regroup, large_tensors.unpack, _volatile_of(owner))


def _check_name(name: object, state: object, method: str) -> None:
    if not isinstance(name, str) or state is None:
        raise TypeError(
            f'write checkpoints.{method}(name, state), as in {method}("model", replica)'
        )


def _finish(reference: "weakref.ref[Checkpoints]") -> None:
    if (checkpoints := reference()) is not None:
        checkpoints._finish_writing()


class Checkpoints(_core.Checkpoints):
    """Saves a job as it runs, and resumes it on any number of ranks.

    Collective. All ranks track the same things under the same names. Leaving a `with` block
    waits for the last save.
    """

    def __init__(
        self,
        group: _core.Group,
        directory: str | PathLike[str] | None = None,
        *,
        keep: int = 3,
        commit_copies: bool | None = None,
    ) -> None:
        require_group(group, "Checkpoints(group, directory)")
        if not isinstance(directory, str | PathLike) or not isinstance(keep, SupportsIndex):
            raise TypeError("write Checkpoints(group, directory, keep=3), with a path and a number")
        super().__init__(group, directory, keep=keep, commit_copies=commit_copies)
        # The garbage collector cannot follow references from C++, so the strong ones are here.
        self._tracked: list[object] = []
        self._is_elastic = group._is_elastic
        self._modules: list[nn.Module] = []
        self._frozen: list[FrozenWeights] = []
        atexit.register(_finish, weakref.ref(self))

    def _track_object(self, name: str, state: _core.Stateful) -> None:
        super()._track_object(name, state)
        self._tracked.append(state)

    def _add(
        self, name: str, tracked: _Tracked, *, per_rank: bool = False, optional: bool = False
    ) -> None:
        self._track_value(
            name, weakref.proxy(tracked), tracked.regroup is not None, per_rank, optional
        )
        self._tracked.append(tracked)

    def track(
        self,
        name: str,
        state: Any = None,
        restore: Restore | None = None,
        *,
        trainable_only: bool = False,
    ) -> None:
        """Tracks an object of allstep's, or anything with `state_dict` and `load_state_dict`.

        With `restore`, `state` is a function that returns a value. State that turns out to differ
        between ranks is saved for each of them, except that a module's parameters and an
        optimizer's state must be equal. With `trainable_only`, a replica's frozen parameters are
        left out, and `resume` checks that the model has the same ones.
        """
        _check_name(name, state, "track")
        if trainable_only:
            if not isinstance(state, Replica):
                raise TypeError(f"trainable_only is for a Replica, not a {type(state).__name__}")
            self._frozen.append(FrozenWeights(state))
        if restore is not None:
            self._add(name, _of_functions(state, restore, None))
        elif isinstance(state, Optimizer):
            self._track_optimizer(name, state)
        elif isinstance(state, Replica):
            self._track_replica(name, state)
        elif isinstance(state, _core.Stateful):
            self._track_object(name, state)
        elif isinstance(state, DataLoader):
            self.track(name, state._stateful)
        elif isinstance(state, Reader):
            state.tracker.track()
            self._add(name, _of_object(name, state, _first_ranks))
        else:
            if isinstance(state, nn.Module):
                self._modules.append(state)
            # As for a Replica's buffers, rank 0's serve on another number of ranks.
            has_weights = isinstance(state, nn.Module) and any(True for _ in state.parameters())
            self._add(name, _of_object(name, state, _first_ranks if has_weights else None))

    def track_per_rank(
        self,
        name: str,
        state: Any = None,
        restore: Restore | None = None,
        *,
        regroup: Regroup | None = None,
    ) -> None:
        """Tracks state that each rank has its own of, given as for `track`.

        On another number of ranks, `regroup` makes this rank's state from the list of all that
        were saved. Without it `resume` raises.
        """
        _check_name(name, state, "track_per_rank")
        if isinstance(state, Optimizer | _core.Stateful):
            self.track(name, state)
        elif restore is not None:
            self._add(name, _of_functions(state, restore, regroup), per_rank=True)
        else:
            self._add(name, _of_object(name, state, regroup), per_rank=True)

    def _track_replica(self, name: str, replica: Replica) -> None:
        self._modules.append(replica.module)
        buffers = LateBuffers(replica.module, replica._buffers.first_names)
        self._add(f"{name}.late_buffers", _of_object(name, buffers, _first_ranks), optional=True)
        self._track_object(name, replica)
        extra = ExtraState(replica.module)
        self._add(f"{name}.extra_state", _of_object(name, extra, _first_ranks), optional=True)

    def save(self, step: int | None = None, score: SupportsFloat | None = None) -> None:
        """Collective. Copies the state, and writes it in the background. Lower scores are better.

        If any state cannot be saved, all ranks raise and nothing is written.
        """
        if not isinstance(step, SupportsIndex):
            raise TypeError(
                "write checkpoints.save(replica.steps): it saves what was given to track(), under "
                "a whole number that grows as the job goes on"
            )
        with contextlib.ExitStack() as stack:
            for frozen in self._frozen:
                stack.enter_context(frozen.left_out())
            self._save(operator.index(step), None if score is None else float(score))

    def run(self, loop: Callable[[], Result]) -> Result:
        """Collective. Calls `loop`, and returns its result.

        With --min-ranks, whenever a rank is lost or joins, the tracked state goes back to the last
        `commit` and `loop` is called again. It must go on from that state, as after `resume`. With
        too few ranks the job is saved, and SystemExit(69) raised.
        """
        if not callable(loop):
            raise TypeError("write checkpoints.run(train), with a function that takes no arguments")
        if not self._is_elastic:
            return loop()
        modes = [(layer, layer.training) for module in self._modules for layer in module.modules()]
        results: list[Result] = []
        endings: list[BaseException] = []

        def attempt() -> object:
            for layer, training in modes:
                layer.training = training
            try:
                results.append(loop())
            except _core.PeerError as error:
                return (
                    error.rank,
                    str(error).replace(f" (caused by rank {error.rank})", ""),
                    error.cause,
                )
            except Exception:
                raise
            except BaseException as ending:
                endings.append(ending)
                return False
            return None

        if code := self._run(attempt):
            raise SystemExit(code)
        if endings:
            raise endings.pop()
        return results[-1]

    def _track_optimizer(self, name: str, optimizer: Optimizer) -> None:
        def take_options() -> tuple[Any, Any, Any]:
            optimizer._state.flush()
            options = _options_of(optimizer)
            return options, options, None

        def restore(options: list[dict[str, Any]]) -> None:
            optimizer._state.forget_copy()
            _set_options(optimizer, options)

        self._add(
            f"{name}.options", _Tracked(take_options, restore, volatile=_volatile_of(optimizer))
        )
        self._track_object(name, optimizer._core)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.wait()
