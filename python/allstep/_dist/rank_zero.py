"""Work that rank 0 does first, or alone. A failure on any rank becomes an error on all."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch

from allstep import _core


def _share(group: _core.Group, error: BaseException | None, label: str) -> None:
    """Collective. Raises on the ranks that have no error of their own, if another has one."""
    if error is None:
        group._share_failure(None, label)
    elif isinstance(error, Exception):  # Otherwise this process is leaving, which its peers see.
        with contextlib.suppress(_core.Error):
            group._share_failure(ascii(error), label)


class RankZeroFirst:
    def __init__(self, group: _core.Group) -> None:
        self._group = group

    def __enter__(self) -> None:
        if self._group.rank != 0:
            _share(self._group, None, "rank_zero_first()")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._group.rank == 0:
            _share(self._group, error, "rank_zero_first()")
            if error is not None:
                return
        _share(self._group, error, "the end of rank_zero_first()")


def on_rank_zero(
    group: _core.Group, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    result = pickled = None
    calls = group.rank == 0 and not group.joining  # The broadcast gives a joiner the job's result.
    try:
        if calls:
            result = function(*args, **kwargs)
            pickled = torch.frombuffer(bytearray(pickle.dumps(result)), dtype=torch.uint8)
    except Exception as error:
        _share(group, error, "on_rank_zero()")
        raise
    _share(group, None, "on_rank_zero()")
    received = _core.broadcast(group, pickled, label="the result of on_rank_zero()")
    return result if calls else pickle.loads(received.numpy().tobytes())
