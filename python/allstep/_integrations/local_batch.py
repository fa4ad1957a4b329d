"""What an adapter knows of the batch that a rank has in hand.

Every rank gets samples at every step. If a global batch has too few, the first ranks split it, and
each other rank gets one of their shares again, as a filler that must not count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from allstep import _core

FULL_BATCHES = "drop_last=True avoids such a batch"


@dataclass(frozen=True)
class LocalBatch:
    rows: int
    is_filler: bool = False
    # How many ranks have split the global batch, if not all have.
    split_among: int | None = None
    # Nobody knows whether it is a filler. If there are any, all shares have the same number of
    # them, so a mean over all ranks is still right.
    may_be_filler: bool = False

    @property
    def samples(self) -> int:
        return 0 if self.is_filler else self.rows

    def require_known(self, what: str) -> None:
        if self.may_be_filler:
            raise _unknown(what)


# A rank's batches of one pass over a loader.
Pass = list[LocalBatch]


def any_of(batches: Sequence[LocalBatch], ranks: int) -> LocalBatch:
    """What holds for a step that has one of these batches, or several of them."""
    if len({(batch.split_among, batch.is_filler) for batch in batches}) == 1:
        return batches[-1]
    for batch in batches:
        if ranks % batch.split_among if batch.split_among else batch.is_filler:
            raise _unknown("the loss's weight")
    return replace(batches[-1], is_filler=False, split_among=None, may_be_filler=True)


def _unknown(what: str) -> _core.Error:
    return _core.Error(
        f"a batch has too few samples for all ranks, so some have a filler, which {what} must "
        "leave out. But this loop keeps batches for later, passes over some, or combines those of "
        f"several loaders, so allstep cannot tell which step has it. {FULL_BATCHES}"
    )
