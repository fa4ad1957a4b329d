"""Passes over batches in an order of the user's, and the place that a job has reached in them."""

import itertools
import threading
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.utils import data

from allstep import _batches, _core, _random
from allstep._fetching import Fetched, Fetcher, Request, Share, with_sizes, worker_options

T = TypeVar("T")

_BATCHES_UNTIL_STREAMS_ARE_COMPARED = 20
_REMEDY = (
    "Some samples would be used twice and others never. Give all ranks the same data set and "
    "sampler, with a generator of the same seed or with none: the loader splits each batch."
)


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    batches: int = 0
    digest: int | None = None  # Of the last of those batches.
    start: dict[str, Any] | None = None  # The random numbers with which the pass began.


def sum_over_ranks(group: _core.Group, numbers: list[float], label: str) -> list[float]:
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    group.all_reduce(sums, label=label)
    return sums.tolist()


def _marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    remaining = iter(items)
    held = list(itertools.islice(remaining, 1))
    while held:
        item, held = held[0], list(itertools.islice(remaining, 1))
        yield item, not held


class Reader:
    """Reads this rank's shares of the global batches of `loader`, which is one process's.

    Every rank runs the same sampler on the same random numbers, and the group's next step or
    gather compares what they got. With `fills`, an empty share comes with a sample as a filler.
    """

    def __init__(self, group: _core.Group, loader: Any, *, seed: int, fills: bool) -> None:
        self.group = group
        self.loader = loader
        self.is_stream = isinstance(getattr(loader, "dataset", None), data.IterableDataset)
        self.epoch = 0  # Of the next pass.
        self.place = Place()
        self.resumed: Place | None = None
        # While the loop has a batch. Unlike `place` it is still in the epoch after the last one.
        self.within: Place | None = None
        self.first_epoch = 0
        self._seed = seed
        self._fills = fills
        self._latest_pass = object()
        self._last_was_a_look = False
        if isinstance(loader, data.DataLoader):
            self._fetcher = Fetcher(loader)

    def set_epoch(self, epoch: int) -> None:
        if self.resumed is not None and self.resumed.epoch != epoch:
            self.resumed = None
        self.epoch, self.place = epoch, self.resumed or Place(epoch)
        self.within = None
        self._latest_pass = object()

    def state_dict(self, place: Place | None = None) -> dict[str, Any]:
        return {**vars(place or self.place), "generators": self._generators().save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "generators" not in state:
            raise _core.Error("this state was saved by a loader of another kind")
        place = Place(state["epoch"], state["batches"], state["digest"], state["start"])
        self._generators().restore(state["generators"])
        self.resumed = place if place.start or place.batches else None
        self.first_epoch = place.epoch
        self.set_epoch(place.epoch)

    def read(self, skip: int = 0) -> Generator[Fetched, None, None]:
        """One pass. If it is dropped after one batch it was a look, and the next repeats it."""
        resumed, self.resumed = self.resumed, None
        place = resumed or Place(self.epoch)
        self._announce(place.epoch)
        is_new = place.start is None
        start = place.start or self._start(place.epoch)
        place = replace(place, start=start)
        if skip:
            place = replace(place, batches=skip, digest=None)
        self._generators().restore(start["generators"])
        self.epoch = place.epoch + 1
        this = self._latest_pass = object()
        topic = f"the DataLoader#{id(this)}"
        # When another thread reads is a matter of timing.
        compared = threading.current_thread() is threading.main_thread()
        given, ended = 0, False
        try:
            for share, batch in self._shares(place, start, is_new):
                given, ended = given + 1, share.last
                here = replace(place, batches=place.batches + given, digest=share.digest)
                self.place = Place(place.epoch + 1) if ended else here
                if compared:
                    seen = {"the position": here.batches, "the batch's checksum": share.digest}
                    _core.declare_setting(self.group, topic, seen, _REMEDY)
                self.within = here
                yield share, batch
            self.place, ended = Place(place.epoch + 1), True
        finally:
            _core.forget_setting(self.group, topic)
            if self._latest_pass is this:
                self.within = None
            is_look = given == 1 and not ended
            # A loop around next(iter(loader)) must not get the same batch for ever.
            if is_look and not self._last_was_a_look and self._latest_pass is this:
                self.epoch, self.resumed = place.epoch, resumed
                self._undo_draws(start)
            self._last_was_a_look = is_look

    def _samplers(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        sampler = getattr(batch_sampler, "sampler", getattr(self.loader, "sampler", None))
        return [batch_sampler, sampler, self.loader.dataset if self.is_stream else None]

    def _generators(self) -> _random.OwnGenerators:
        return _random.OwnGenerators([self.loader, *self._samplers()])

    def _announce(self, epoch: int) -> None:
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _start(self, epoch: int) -> dict[str, Any]:
        key = hash((self._seed, epoch))
        states = _random.encode(_random.seeded_states(key))
        return {"key": key, "globals": states, "generators": self._generators().save()}

    def _drawn(self, states: _random.States) -> None:
        """A new pass has drawn its first batch, which has left the global generators like this."""

    def _undo_draws(self, start: dict[str, Any]) -> None:
        self._generators().restore(start["generators"])

    def _global_batches(self) -> Iterable[tuple[list[Any], range]]:
        """Each one's indices, and the positions among them that are this rank's."""
        for batch in self.loader.batch_sampler:
            yield list(batch), self._deal(len(batch))

    def _deal(self, size: int) -> range:
        return range(self.group.rank, size, self.group.size)

    def _stream_batch_size(self) -> int:
        return int(self.loader.batch_size or self.group.size)

    def _refuse_other_order(self, place: Place) -> None:
        raise _core.Error(
            f"the loader resumes after batch {place.batches} of epoch {place.epoch}, but that is "
            "another batch than when it was saved: the data, the batch size or the sampler's seed "
            "has changed, or the order depends on more than set_epoch() and the sampler's generator"
        )

    def _rest(self, place: Place, items: Iterable[T], digest_of: Any) -> Iterator[tuple[T, bool]]:
        """The items after the place, each with whether it is the last."""
        remaining = iter(items)
        found = None
        for number, item in enumerate(itertools.islice(remaining, place.batches), 1):
            found = digest_of(item) if number == place.batches else None
        if place.digest not in (None, found):
            self._refuse_other_order(place)
        return self._with_last(remaining, place.batches)

    def _with_last(self, items: Iterator[T], done: int) -> Iterator[tuple[T, bool]]:
        return _marking_last(items)

    def _shares(self, place: Place, start: dict[str, Any], is_new: bool) -> Iterator[Fetched]:
        key, group = start["key"], self.group
        if not self.is_stream:
            return self._fetcher.fetch(self._requests(place, start, is_new), key + group.rank)
        size = self._stream_batch_size()
        deal = [self._deal(count) for count in range(size + 1)].__getitem__
        stream = self._fetcher.split_stream(size, deal, self._fills, key, group.rank)
        rest = self._rest(place, stream, lambda fetched: fetched[0].digest)
        return ((replace(share, last=last), batch) for (share, batch), last in rest)

    def _requests(self, place: Place, start: dict[str, Any], is_new: bool) -> Iterator[Request]:
        def digest_of(drawn: tuple[list[Any], range]) -> int:
            return zlib.crc32(repr(drawn[0]).encode())

        private = _random.PrivateRandom(_random.decode(start["globals"]))
        with private:
            batches = self._rest(place, self._global_batches(), digest_of)
        for number in itertools.count(place.batches):
            with private:
                following = next(batches, None)
            if is_new and number == place.batches:
                self._drawn(private.states)
            if following is None:
                return
            (indices, mine), last = following
            share = Share(len(mine), len(indices), digest_of(following[0]), last)
            wanted = range(min(1, len(indices))) if self._fills and not mine else mine
            key = hash((start["key"], number))
            yield Request([indices[at] for at in wanted], wanted, key, self.group.rank, share)


class OwnBatchesReader(Reader):
    """Each rank has its own batches. One whose batches have ended gets none until all have.

    Each batch takes a collective. A filler is the rank's last batch again, if it has had one.
    `check_after` is how many batches the ranks take before their streams must have differed.
    """

    def __init__(
        self, group: _core.Group, loader: Any, *, seed: int, fills: bool, compare_streams: bool
    ) -> None:
        super().__init__(group, loader, seed=seed, fills=fills)
        self.check_after = _BATCHES_UNTIL_STREAMS_ARE_COMPARED if compare_streams else 0

    # They differ between ranks, and only one rank's state is kept.
    def _generators(self) -> _random.OwnGenerators:
        return _random.OwnGenerators([])

    def _start(self, epoch: int) -> dict[str, Any]:
        return {"key": hash((self._seed, epoch)), "generators": {}, "ranks": self.group.size}

    def _own_batches(self, key: int) -> Iterable[Fetched]:
        loader, group = self.loader, self.group
        size = loader.batch_size and len(self._deal(loader.batch_size))
        if loader.batch_size is not None and loader.batch_size < group.size:
            raise _core.Error(
                f"a global batch of {loader.batch_size} has no room for a sample from each of "
                f"{group.size} ranks' streams"
            )
        options = {
            name: getattr(loader, name) for name in ("collate_fn", "drop_last", "worker_init_fn")
        }
        generator = torch.Generator().manual_seed(hash((key, group.rank)) % 2**63)
        options |= worker_options(loader)
        return with_sizes(data.DataLoader(loader.dataset, size, generator=generator, **options))

    def _shares(self, place: Place, start: dict[str, Any], is_new: bool) -> Iterator[Fetched]:
        if place.batches and start["ranks"] != self.group.size:
            raise _core.Error(
                f"the loader was within the streams of {start['ranks']} ranks, and cannot tell "
                f"what is left of them for {self.group.size}: call set_epoch() with the next "
                "epoch, or give all ranks the same stream and split_stream=True"
            )
        own = iter(self._own_batches(start["key"]))
        filler: Fetched = (Share(0), None)
        first, samples = None, 0
        for number in itertools.count():
            fetched = next(own, None)
            share, batch = fetched or (Share(0), None)
            if share.size and self._fills:
                filler = (Share(0, filler_rows=share.size), batch)
            if number == 0 and fetched and self.check_after:
                first = _batches.digest(batch, rows=1)
            samples += share.size
            if number < place.batches:
                continue
            counts = [float(fetched is not None), float(share.size)]
            ranks, total = sum_over_ranks(self.group, counts, "the loader's next batch")
            if number + 1 == self.check_after or (not ranks and number < self.check_after):
                self._refuse_equal_streams(first, None if ranks else samples)
            if not ranks:
                return
            share, batch = (share, batch) if share.size else filler
            yield replace(share, total=int(total)), batch

    def _refuse_equal_streams(self, first: int | None, length: int | None) -> None:
        seen = _core.gather_each(self.group, (first, length), label="the ranks' streams")
        if first and len(seen) > 1 and all(other == seen[0] for other in seen):
            raise _core.Error(
                "all ranks seem to read the same IterableDataset, so each sample would count "
                f"{len(seen)} times. Pass split_stream=True to have it split among them, or "
                "split_stream=False if each rank's stream is its own after all"
            )
