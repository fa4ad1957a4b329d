"""What loaders and adapters do differently while `allstep verify` runs the program."""

from collections.abc import Iterator
from contextlib import contextmanager

from allstep import _core

_verifier = _core.active_verifier()


def is_active() -> bool:
    return _verifier is not None


def batch_factor() -> int:
    """For how many ranks this one stands: a batch size for each rank is multiplied by this."""
    return _verifier.batch_factor() if _verifier else 1


def positions(group: _core.Group, size: int, *, by_turns: bool = False) -> list[int] | None:
    """This rank's positions in a global batch of `size`, or None if the loader is to choose.

    The ranks get one block each, in their order, unless they take the samples `by_turns`.
    """
    return _verifier.split(size, group.rank, group.size, by_turns) if _verifier else None


def doubt(what: str) -> None:
    """Names something that may differ between one rank and several in a right program."""
    if _verifier:
        _verifier.doubt(what)


def give_up(reason: str) -> None:
    """Ends a run that cannot be compared with another. The `reason` speaks of the program."""
    if _verifier:
        _verifier.give_up(reason)


@contextmanager
def collating() -> Iterator[None]:
    """Within this, torch's random numbers are the same for each sample, on any rank."""
    if _verifier:
        _verifier.set_collating(True)
    try:
        yield
    finally:
        if _verifier:
            _verifier.set_collating(False)
