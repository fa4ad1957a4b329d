"""Where a loader's batches come from: indices, a stream that is split, or each rank's own stream.

A source keeps no place. It gives the batches of an epoch from any cursor on.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils import data

from allstep import _core
from allstep._data import compare
from allstep._data.fetch import (
    ComparingFetcher,
    Fetched,
    Request,
    Share,
    with_sizes,
    worker_options,
)
from allstep._data.sampler import DistributedSampler, shares_from
from allstep._util import rng, verification

T = TypeVar("T")

# What an epoch's order and augmentation are drawn from. It is saved with the cursor, as JSON.
RandomState = dict[str, Any]

_CHECKSUM_PRIME = 2**31 - 1  # A float64 holds the sum of all ranks' checksums exactly.


def sum_over_ranks(group: _core.Group, numbers: Sequence[T], label: str) -> list[T]:
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    group.all_reduce(sums, label=label)
    return sums.tolist()


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)


class EpochWatch:
    """Notices a call of set_epoch() on some objects, by an attribute that removes itself."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._owners = [it for it in owners if hasattr(it, "set_epoch") and hasattr(it, "__dict__")]
        was_set = any(getattr(it, "epoch", 0) and not _is_watched(it) for it in self._owners)
        if not was_set:
            self.arm()

    def arm(self) -> None:
        for owner in self._owners:
            vars(owner).setdefault("set_epoch", functools.partial(_set_epoch_unwatched, owner))

    def user_sets_epochs(self) -> bool:
        return not all(map(_is_watched, self._owners))


def _is_watched(owner: Any) -> bool:
    return "set_epoch" in vars(owner)


def _set_epoch_unwatched(owner: Any, *arguments: Any, **keywords: Any) -> Any:
    vars(owner).pop("set_epoch", None)
    return owner.set_epoch(*arguments, **keywords)


class Source:
    """`loader` is the user's, for one process. With `pads`, empty shares get padding batches."""

    def __init__(self, group: _core.Group, loader: Any, *, pads: bool) -> None:
        self.group, self.loader, self.pads = group, loader, pads
        self.announces_epochs = True
        self.announces_to_data_set = False  # A stream hears of epochs in any case.
        self._watch: EpochWatch | None = None

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        raise NotImplementedError

    def random_state(self, key: int) -> RandomState:
        return {"key": key, "generators": self.generators().save()}

    def generators(self) -> rng.OwnGenerators:
        """The user's generators on which the order depends."""
        return rng.OwnGenerators([])

    def set_epoch(self, epoch: int) -> None:
        if self.announces_epochs and not (self._watch and self._watch.user_sets_epochs()):
            is_told_too = self.announces_to_data_set and not is_stream(self.loader)
            for owner in self._order_makers() + ([self.loader.dataset] if is_told_too else []):
                if hasattr(owner, "set_epoch"):
                    owner.set_epoch(epoch)
            if self._watch:
                self._watch.arm()

    def leave_epochs_to_the_user(self) -> None:
        """From when the user calls set_epoch() on their sampler or stream, this source does not."""
        self._watch = EpochWatch(self._order_makers())

    def _order_makers(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        sampler = getattr(batch_sampler, "sampler", getattr(self.loader, "sampler", None))
        return [batch_sampler, sampler, self.loader.dataset if is_stream(self.loader) else None]


class SamplerIndices(Source):
    """Indices from allstep's sampler, which can start at any batch and knows uneven shares."""

    def __init__(
        self,
        group: _core.Group,
        loader: Any,
        sampler: DistributedSampler,
        *,
        pads: bool,
        batcher: _core.MicroBatcher | None = None,
    ) -> None:
        super().__init__(group, loader, pads=pads)
        self._sampler, self._fetcher = sampler, ComparingFetcher(group, loader, batcher)

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        key, rank, count = random["key"], self.group.rank, len(self._sampler)

        def requests() -> Any:
            for batch, indices in enumerate(shares_from(self._sampler, cursor), cursor.batch):
                wanted = indices or ([0] if self.pads else [])
                share = Share(len(indices), last=batch + 1 == count)
                yield Request(
                    wanted, wanted, key, hash((cursor.epoch * count + batch, rank)), share
                )

        with closing(requests()) as made:  # Persistent workers would keep the epoch's order alive.
            to_compare = compare.spread_indices(len(self.loader.dataset))
            yield from self._fetcher.fetch_and_compare(made, key + rank, lambda: to_compare)


def _fixed_positions(batcher: _core.MicroBatcher, rank: int, ranks: int, size: int) -> list[int]:
    """The ranks take a batch's micro-batches in turn."""
    return [position for part in batcher.cut(size)[rank::ranks] for position in range(*part)]


class Split:
    """How the batches of a loader for one process become global batches and shares."""

    batcher: _core.MicroBatcher | None = None  # What cuts the shares into micro-batches.

    def __init__(self, group: _core.Group, loader: Any) -> None:
        self.group, self.loader = group, loader

    def positions(self, size: int) -> Sequence[int]:
        """This rank's positions in a global batch of `size`."""
        if self.batcher is None or not self.batcher.is_fixed:
            chosen = verification.positions(self.group, size, by_turns=True)
            return range(self.group.rank, size, self.group.size) if chosen is None else chosen
        return _fixed_positions(self.batcher, self.group.rank, self.group.size, size)

    def positions_up_to(self, largest: int) -> Callable[[int], Sequence[int]]:
        """positions() in a form that can be pickled for workers."""
        if self.batcher is None or not self.batcher.is_fixed:
            return [self.positions(size) for size in range(largest + 1)].__getitem__
        return functools.partial(_fixed_positions, self.batcher, self.group.rank, self.group.size)

    def index_batches(self) -> Iterable[tuple[list[Any], Sequence[int]]]:
        """Each global batch's indices, with this rank's positions among them."""
        for batch in self.loader.batch_sampler:
            yield list(batch), self.positions(len(batch))

    def draws_only_at_start(self) -> bool:
        """Whether a pass leaves the global generators alone after its first batch."""
        batches, plain = self.loader.batch_sampler, (data.RandomSampler, data.SequentialSampler)
        return type(batches) is data.BatchSampler and type(batches.sampler) in plain

    def stream_batch_size(self) -> int:
        return int(self.loader.batch_size or self.group.size)

    def mark_last(self, batches: Iterator[T], done: int) -> Iterator[tuple[T, bool]]:
        """Pairs each batch after the first `done` with whether it is the epoch's last."""
        held = list(itertools.islice(batches, 1))
        while held:
            batch, held = held[0], list(itertools.islice(batches, 1))
            yield batch, not held

    def note_first_draw(self, states: rng.States) -> None:
        """A pass has drawn its first indices, which has left the global generators in `states`."""

    def refuse_other_order(self, cursor: _core.Cursor) -> None:
        raise _core.Error(
            f"the loader resumes after batch {cursor.batch} of epoch {cursor.epoch}, but that is "
            "another batch than when it was saved: the data, the batch size or the sampler's seed "
            "has changed, or the order depends on more than set_epoch() and the sampler's generator"
        )


class _SharedOrder(Source):
    """An order of the user's, which every rank draws whole, from the same random numbers.

    Each batch has a checksum, which the ranks compare at their next step or gather.
    """

    def __init__(self, split: Split, *, pads: bool) -> None:
        super().__init__(split.group, split.loader, pads=pads)
        self._split = split
        self._fetcher = ComparingFetcher(split.group, split.loader, split.batcher)

    def random_state(self, key: int) -> RandomState:
        return super().random_state(key) | {"globals": rng.encode(rng.seeded_states(key))}

    def generators(self) -> rng.OwnGenerators:
        return rng.OwnGenerators([self.loader, *self._order_makers()])

    def _from_cursor(
        self, cursor: _core.Cursor, batches: Iterable[T], checksum_of: Callable[[T], int | None]
    ) -> Iterator[tuple[T, bool]]:
        """Passes over the batches that are done, and pairs each other with whether it is last."""
        remaining, found = iter(batches), None
        for number, batch in enumerate(itertools.islice(remaining, cursor.batch), 1):
            found = checksum_of(batch) if number == cursor.batch else None
        if cursor.checksum not in (None, found):
            self._split.refuse_other_order(cursor)
        return self._split.mark_last(remaining, cursor.batch)


class UsersIndices(_SharedOrder):
    """Indices from the user's sampler or batch sampler."""

    _latest_indices: Sequence[Any] = ()  # Of the global batch that was drawn last.

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        seed = random["key"] + self.group.rank
        requests = self._requests(cursor, random)
        return self._fetcher.fetch_and_compare(requests, seed, lambda: self._latest_indices)

    def _requests(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Request]:
        def checksum_of(drawn: tuple[list[Any], Sequence[int]]) -> int:
            return zlib.crc32(repr(drawn[0]).encode())

        private = rng.PrivateRandom(rng.decode(random["globals"]))
        may_draw_later = not self._split.draws_only_at_start()  # Swapping generators is slow.
        with private:
            batches = self._from_cursor(cursor, self._split.index_batches(), checksum_of)
        for number in itertools.count(cursor.batch):
            with private if number == cursor.batch or may_draw_later else nullcontext():
                following = next(batches, None)
            if number == cursor.batch:
                self._split.note_first_draw(private.states)
            if following is None:
                return
            (indices, mine), last = following
            self._latest_indices = indices
            share = Share(len(mine), len(indices), checksum_of(following[0]), last)
            wanted = range(min(1, len(indices))) if self.pads and not mine else mine
            key = hash((random["key"], number))
            yield Request([indices[at] for at in wanted], wanted, key, self.group.rank, share)


class SplitStream(_SharedOrder):
    """A stream that every rank reads whole, and of which it keeps its share."""

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        size = self._split.stream_batch_size()
        positions = self._split.positions_up_to(size)
        stream = self._fetcher.split_stream(
            size, positions, self.pads, random["key"], self.group.rank
        )
        rest = self._from_cursor(cursor, stream, lambda fetched: fetched[0].checksum)
        return ((replace(share, last=last), batch) for (share, batch), last in rest)


def shared_order(split: Split, *, pads: bool) -> Source:
    return (SplitStream if is_stream(split.loader) else UsersIndices)(split, pads=pads)


def _as_padding(share: Share, batch: Any) -> Fetched:
    if share.cut is None:
        return Share(0, padding_rows=share.size), batch
    return Share(0, padding_rows=share.cut.ranges[0][1]), batch[0]


class OwnStream(Source):
    """Each rank has its own batches. One whose batches have ended gets none until all have.

    Each batch takes a collective. A padding batch is the rank's last batch again, if it had one.
    If it `compares`, the first pass raises where the ranks turn out to read the same stream.
    It resumes on other ranks if their batches before the cursor hold the samples that are done.
    """

    def __init__(self, group: _core.Group, loader: Any, *, pads: bool, compares: bool) -> None:
        super().__init__(group, loader, pads=pads)
        self._compares = compares and group.size > 1
        verification.doubt("the batches of each rank's own stream")
        self.batcher: _core.MicroBatcher | None = None
        self.length: int | None = None  # For a loop that never asks for a batch beyond it.

    def random_state(self, key: int) -> RandomState:
        return super().random_state(key) | {"ranks": self.group.size}

    def own_batches(self, key: int, record: compare.StreamRecorder | None) -> Iterable[Fetched]:
        loader, group = self.loader, self.group
        size = loader.batch_size and len(range(group.rank, loader.batch_size, group.size))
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
        return with_sizes(
            data.DataLoader(loader.dataset, size, generator=generator, **options),
            record,
            self.batcher,
        )

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        read = 0  # The checksum of what this rank has read in the epoch.
        overlap = compare.StreamOverlap(self.group)
        record = compare.StreamRecorder() if self._compares else None
        own = iter(self.own_batches(random["key"], record))
        padding_batch: Fetched = (Share(0), None)
        for number in itertools.count(1):
            fetched = next(own, None)
            share, batch = fetched or (Share(0), None)
            if share.size and self.pads:
                padding_batch = _as_padding(share, batch)
            overlap.add(share.sample_checksums)
            read = (read + compare.additive_checksum(batch)) % _CHECKSUM_PRIME
            if number == cursor.batch and random["ranks"] != self.group.size:
                self._require_same_samples(cursor, random["ranks"], read)
            if number <= cursor.batch:
                continue
            counts: list[float] = [fetched is not None, share.size, self._compares, read]
            ranks, total, comparing, all_read = sum_over_ranks(
                self.group, counts, "the loader's next batch"
            )
            has_ended = not ranks or number == self.length
            if comparing == self.group.size:  # A rank that has joined would compare alone.
                overlap.check(number, has_ended)
            self._compares = self._compares and not has_ended
            if not ranks:
                return
            share, batch = (share, batch) if share.size else padding_batch
            yield replace(share, total=int(total), checksum=int(all_read) % _CHECKSUM_PRIME), batch

    def _require_same_samples(self, cursor: _core.Cursor, saved_ranks: int, read: int) -> None:
        (all_read,) = sum_over_ranks(self.group, [read], "the samples that are done")
        if not cursor.checksum or cursor.checksum != all_read % _CHECKSUM_PRIME:
            raise _core.Error(
                f"the loader was within the streams of {saved_ranks} ranks, and cannot tell what "
                f"is left of them for {self.group.size}, whose first {cursor.batch} batches hold "
                f"other samples: resume on {saved_ranks} ranks, call set_epoch() with the next "
                "epoch, or give all ranks the same stream and split_stream=True"
            )
