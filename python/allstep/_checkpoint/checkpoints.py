import atexit
import contextlib
import operator
import weakref
from collections.abc import Callable
from os import PathLike
from types import TracebackType
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from torch import nn

from allstep import _core
from allstep._checkpoint import admission
from allstep._checkpoint.module_state import ExtraState, FrozenWeights, LateBuffers
from allstep._checkpoint.tracked import (
    Regroup,
    Restore,
    Taken,
    Tracked,
    first_ranks,
    of_functions,
    of_object,
    options_of,
    set_options,
    volatile_of,
)
from allstep._checkpoint.zero_optimizer import of_zero_optimizer
from allstep._data.loader import DataLoader
from allstep._data.reader import Reader
from allstep._dist.description import describe_code
from allstep._optim.optimizers import Optimizer
from allstep._replica.replica import Replica
from allstep._replica.stock_optimizers import is_zero_optimizer
from allstep._util.arguments import require_group

Result = TypeVar("Result")


def _check_name(name: object, state: object, method: str) -> None:
    if not isinstance(name, str) or state is None:
        raise TypeError(
            f'write checkpoints.{method}(name, state), as in {method}("model", replica)'
        )


def _finish(reference: "weakref.ref[Checkpoints]") -> None:
    if (checkpoints := reference()) is not None:
        checkpoints._finish_writing()


class Checkpoints(_core.Checkpoints):
    """Collective. Saves a job as it runs, and resumes it on any number of ranks.

    All ranks `track()` the same things under the same names, call `resume()` once, and then
    `save()` between steps. Leaving a `with` block waits for the last save.

    Args:
        group: The ranks of the job.
        directory: Where the checkpoints go. All ranks must see the same directory.
        keep: How many of the latest checkpoints stay. The one with the best score stays too.
        commit_copies: Whether `commit()` copies the weights and the optimizers' state, so that
            `run()` can take an update back. By default it does once the loop has shown a need.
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
        self._tracked: dict[str, object] = {}
        self._group = group
        self._modules: list[nn.Module] = []
        self._frozen: list[FrozenWeights] = []
        atexit.register(_finish, weakref.ref(self))

    def _track_object(self, name: str, state: _core.Stateful) -> None:
        super()._track_object(name, state)
        self._tracked[name] = state

    def _add(
        self, name: str, tracked: Tracked, *, per_rank: bool = False, optional: bool = False
    ) -> None:
        self._track_value(
            name, weakref.proxy(tracked), tracked.regroup is not None, per_rank, optional
        )
        self._tracked[name] = tracked

    def track(
        self,
        name: str,
        state: Any = None,
        restore: Restore | None = None,
        *,
        trainable_only: bool = False,
    ) -> None:
        """Adds an object to what is saved and restored.

        DTensors are saved by their shards. Other state that turns out to differ between ranks is
        saved for each of them.

        Args:
            name: What the checkpoint calls the object. It has no slash, and does not start with a
                dot.
            state: A replica, a `Metrics`, or anything with `state_dict()` and `load_state_dict()`,
                such as an optimizer, a scheduler or allstep's loader. With `restore`, it is a
                function that returns a value of the types that `gather()` takes.
            restore: A function that takes the saved value when the job resumes.
            trainable_only: Whether to leave out a replica's frozen parameters. `resume()` then
                checks that the model has the same ones.
        """
        _check_name(name, state, "track")
        if self._group._is_elastic:
            admission.describe_tracked(self._group, name, state)
        if trainable_only:
            if not isinstance(state, Replica):
                raise TypeError(f"trainable_only is for a Replica, not a {type(state).__name__}")
            self._frozen.append(FrozenWeights(state))
        if restore is not None:
            self._add(name, of_functions(state, restore, None))
        elif isinstance(state, Optimizer):
            self._track_optimizer(name, state)
        elif isinstance(state, Replica):
            self._track_replica(name, state)
        elif isinstance(state, _core.Stateful):
            self._track_object(name, state)
        elif is_zero_optimizer(state):
            self._add(name, of_zero_optimizer(self._group, state))
        elif isinstance(state, DataLoader):
            self.track(name, state._stateful)
        elif isinstance(state, Reader):
            state.tracker.track()
            self._add(name, of_object(name, state, first_ranks))
        else:
            if isinstance(state, nn.Module):
                self._modules.append(state)
            # As for a Replica's buffers, rank 0's serve on another number of ranks.
            has_weights = isinstance(state, nn.Module) and any(True for _ in state.parameters())
            self._add(name, of_object(name, state, first_ranks if has_weights else None))

    def track_per_rank(
        self,
        name: str,
        state: Any = None,
        restore: Restore | None = None,
        *,
        regroup: Regroup | None = None,
    ) -> None:
        """Adds state of which each rank has its own to what is saved and restored.

        Args:
            name: What the checkpoint calls the state.
            state: An object or a function, as for `track()`.
            restore: A function that takes this rank's saved value, as for `track()`.
            regroup: A function that makes this rank's state from the list of all that were saved,
                for a resume on another number of ranks. Without it such a `resume()` raises.
        """
        _check_name(name, state, "track_per_rank")
        if isinstance(state, Optimizer | _core.Stateful) or is_zero_optimizer(state):
            self.track(name, state)
        elif restore is not None:
            self._add(name, of_functions(state, restore, regroup), per_rank=True)
        else:
            self._add(name, of_object(name, state, regroup), per_rank=True)

    def _track_replica(self, name: str, replica: Replica) -> None:
        self._modules.append(replica.module)
        buffers = LateBuffers(replica.module, replica._buffers.first_names)
        self._add(f"{name}.late_buffers", of_object(name, buffers, first_ranks), optional=True)
        self._track_object(name, replica)
        extra = ExtraState(replica.module)
        self._add(f"{name}.extra_state", of_object(name, extra, first_ranks), optional=True)

    def save(self, step: int | None = None, score: SupportsFloat | None = None) -> None:
        """Collective. Copies all that is tracked, and writes it in the background.

        Call it between steps, after the optimizer's. If any state cannot be saved, all ranks raise
        and nothing is written.

        Args:
            step: A whole number that grows as the job goes on, usually `replica.steps`. It is
                required.
            score: How good the model is, such as its validation loss. The checkpoint with the
                lowest score is kept, and `best` names it.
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
        """Collective. Runs the training loop so that it can outlive a rank, and returns its result.

        With `--min-ranks`, whenever a rank is lost or joins, the tracked state goes back to the
        last `commit()` and the loop is called again. With too few ranks the job is saved, and
        `SystemExit(69)` is raised. Without that flag the loop is just called.

        Args:
            loop: A function without arguments that trains on from the tracked state, as it would
                after `resume()`.
        """
        if not callable(loop):
            raise TypeError("write checkpoints.run(train), with a function that takes no arguments")
        if not self._group._is_elastic:
            return loop()
        for name, tracked in self._tracked.items():
            if isinstance(tracked, Tracked) and tracked.has_dtensors():
                raise _core.Error(
                    f'"{name}" has DTensors, whose shards would be lost with their rank: use '
                    "--max-restarts in place of --min-ranks"
                )
        describe_code(self._group)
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
        def take_options() -> Taken:
            optimizer._state.flush()
            options = options_of(optimizer)
            return Taken(options, options, None)

        def restore(options: list[dict[str, Any]]) -> None:
            optimizer._state.forget_copy()
            set_options(optimizer, options)

        self._add(
            f"{name}.options", Tracked(take_options, restore, volatile=volatile_of(optimizer))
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
