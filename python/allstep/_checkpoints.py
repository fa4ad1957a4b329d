import atexit
import functools
import io
import weakref
from collections.abc import Callable
from os import PathLike
from types import TracebackType
from typing import Any

import torch

from allstep import _core
from allstep._optimizers import Optimizer


def _to_bytes(state: object) -> torch.Tensor:
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _from_bytes(saved: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(saved.numpy().tobytes()), map_location="cpu", weights_only=True)


def _finish(reference: "weakref.ref[Checkpoints]") -> None:
    if (checkpoints := reference()) is not None:
        checkpoints._finish_writing()


class Checkpoints(_core.Checkpoints):
    """Saves a job as it runs, and resumes it on any number of ranks.

    Collective. All ranks track the same things under the same names. Leaving a `with` block
    waits for the last save.
    """

    def __init__(
        self, group: _core.Group, directory: str | PathLike[str], *, keep: int = 3
    ) -> None:
        super().__init__(group, directory, keep=keep)
        # The garbage collector cannot follow references from C++, so the strong ones are here.
        self._tracked: list[object] = []
        atexit.register(_finish, weakref.ref(self))

    def _track_object(self, name: str, state: _core.Stateful) -> None:
        super()._track_object(name, state)
        self._tracked.append(state)

    def _track_value(
        self, name: str, save: Callable[[], Any], restore: Callable[[Any], object]
    ) -> None:
        functions = functools.partial(save), functools.partial(restore)
        super()._track_value(name, weakref.proxy(functions[0]), weakref.proxy(functions[1]))
        self._tracked.append(functions)

    def track(self, name: str, state: Any, restore: Callable[[Any], object] | None = None) -> None:
        """Tracks an object of allstep's, or anything with `state_dict` and `load_state_dict`.

        With `restore`, `state` is a function that returns a value which is the same on all ranks.
        """
        if restore is not None:
            self._track_value(name, state, restore)
        elif isinstance(state, Optimizer):
            self._track_optimizer(name, state)
        elif isinstance(state, _core.Stateful):
            self._track_object(name, state)
        elif hasattr(state, "state_dict") and hasattr(state, "load_state_dict"):
            self._track_value(
                name,
                lambda: _to_bytes(state.state_dict()),
                lambda saved: state.load_state_dict(_from_bytes(saved)),
            )
        else:
            raise TypeError(
                f"cannot track a {type(state).__name__} as {name!r}: it has no state_dict(), so "
                "give a function that returns it and one that restores it"
            )

    def _track_optimizer(self, name: str, optimizer: Optimizer) -> None:
        # Schedulers keep part of their state in the groups.
        def save_options() -> list[dict[str, Any]]:
            return [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in optimizer.param_groups
            ]

        def restore_options(saved: list[dict[str, Any]]) -> None:
            if len(saved) != len(optimizer.param_groups):
                raise _core.Error(
                    f"the saved optimizer has {len(saved)} groups of parameters, "
                    f"not {len(optimizer.param_groups)}"
                )
            for group, options in zip(optimizer.param_groups, saved, strict=True):
                group.update(options)
            optimizer._core.set_groups(optimizer.param_groups)

        self._track_value(f"{name}.options", save_options, restore_options)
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
