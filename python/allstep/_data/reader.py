"""Hands a source's batches to the loop, and keeps the cursor as it does."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from allstep import _core
from allstep._data.fetch import Fetched
from allstep._data.sources import RandomState, Source
from allstep._util import rng

# Changes the batches on their way from the source to the loop, one for one.
Finish = Callable[[Iterator[Fetched]], Iterator[Fetched]]


class Reader:
    """A source, with the tracker that knows where the job is in it."""

    def __init__(self, tracker: _core.CursorTracker, source: Source, seed: int | None) -> None:
        self.tracker, self.source, self._seed = tracker, source, seed

    @property
    def seed(self) -> int | None:
        return self.tracker.default_seed() if self._seed is None else self._seed

    def read(self, skip: int = 0, finish: Finish = iter) -> "EpochIterator":
        """One pass over the next epoch, or over the rest of a resumed one."""
        return EpochIterator(self, skip, finish)

    def draw_random_state(self, epoch: int) -> RandomState:
        return self.source.random_state(hash((self.seed, epoch)))

    def undo_peek(self, generators: dict[str, Any]) -> None:
        self.source.generators().restore(generators)

    def state_dict(self) -> dict[str, Any]:
        generators = self.source.generators().save()
        seed = (self.seed or 0) % 2**63
        return {"cursor": self.tracker.state(), "generators": generators, "seed": seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tracker.load_state(cursor_in(state))
        self.tracker.set_default_seed(state.get("seed", 0))
        self.source.generators().restore(state["generators"])


def cursor_in(state: dict[str, Any]) -> dict[str, Any]:
    """The tracker's part of a reader's state."""
    if "generators" not in state:
        raise _core.Error("this state was saved by a loader of another kind")
    if "cursor" in state:
        return dict(state["cursor"])
    return {  # As release 0.1 saved it.
        "epoch": state["epoch"],
        "batch": state["batches"],
        "next_epoch": state["epoch"] + (state["batches"] > 0),
        "random_state": rng.to_text(state["start"]) if state["start"] else "",
    }


class EpochIterator:
    """One pass. It begins with its first batch, and advances its cursor as each batch leaves.

    It is no generator, since the tracker must also hear of a next() that comes after the end.
    """

    def __init__(self, reader: Reader, skip: int, finish: Finish) -> None:
        self._reader, self._skip, self._finish = reader, skip, finish
        self._cursor = _core.EpochIterator(reader.tracker)
        self._batches: Iterator[Fetched] | None = None
        self._batch = 0
        self._generators_before: dict[str, Any] = {}
        self._is_closed = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Fetched:
        if self._is_closed:
            raise StopIteration
        self._cursor.begin_load()
        try:
            if self._batches is None:
                self._batches = self._begin()
            fetched = next(self._batches, None)
        except BaseException:
            self.close()  # Or the next call would take the broken source's end for the epoch's.
            raise
        self._cursor.end_load()
        if fetched is None:
            self._cursor.end()
            self._undo_if_peek()
            raise StopIteration
        self._batch += 1
        self._cursor.advance_to(self._batch, fetched[0].last, fetched[0].checksum)
        return fetched

    def _begin(self) -> Iterator[Fetched]:
        reader, cursor = self._reader, self._cursor.begin()
        if self._skip:
            cursor.batch, cursor.checksum = self._skip, None
        self._batch = cursor.batch
        if cursor.at_end:
            return iter(())
        reader.source.set_epoch(cursor.epoch)
        self._generators_before = reader.source.generators().save()
        if not self._cursor.random_state:
            self._cursor.random_state = rng.to_text(reader.draw_random_state(cursor.epoch))
        random = json.loads(self._cursor.random_state)
        reader.source.generators().restore(random["generators"])
        return self._finish(reader.source.batches(cursor, random))

    def _undo_if_peek(self) -> None:
        before, self._generators_before = self._generators_before, {}
        if before and not self._cursor.has_used_up_epoch():
            self._reader.undo_peek(before)

    def close(self) -> None:
        self._is_closed, self._batches = True, None
        self._cursor.close()
        self._undo_if_peek()

    def __del__(self) -> None:
        self.close()
