"""Where a loader's batches come from: indices, a stream that is split, or each rank's own stream.

A source keeps no place. It gives the batches of an epoch from any cursor on.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils import data

from allstep import _core
from allstep._data.batch import digest
from allstep._data.fetch import Fetched, Fetcher, Request, Share, with_sizes, worker_options
from allstep._data.sampler import DistributedSampler, shares_from
from allstep._util import rng

T = TypeVar("T")

# What an epoch's order and augmentation are drawn from. It is saved with the cursor, as JSON.
RandomState = dict[str, Any]

_BATCHES_UNTIL_STREAMS_ARE_COMPARED = 20


def sum_over_ranks(group: _core.Group, numbers: list[float], label: str) -> list[float]:
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    group.all_reduce(sums, label=label)
    return sums.tolist()


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)


class Source:
    """`loader` is the user's, for one process. With `pads`, empty shares get padding batches."""

    def __init__(self, group: _core.Group, loader: Any, *, pads: bool) -> None:
        self.group, self.loader, self.pads = group, loader, pads
        self.announces_epochs = True

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        raise NotImplementedError

    def random_state(self, key: int) -> RandomState:
        return {"key": key, "generators": self.generators().save()}

    def generators(self) -> rng.OwnGenerators:
        """The user's generators on which the order depends."""
        return rng.OwnGenerators([])

    def set_epoch(self, epoch: int) -> None:
        for owner in self._order_makers() if self.announces_epochs else ():
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def _order_makers(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        sampler = getattr(batch_sampler, "sampler", getattr(self.loader, "sampler", None))
        return [batch_sampler, sampler, self.loader.dataset if is_stream(self.loader) else None]


class SamplerIndices(Source):
    """Indices from allstep's sampler, which can start at any batch and knows uneven shares."""

    def __init__(
        self, group: _core.Group, loader: Any, sampler: DistributedSampler, *, pads: bool
    ) -> None:
        super().__init__(group, loader, pads=pads)
        self._sampler, self._fetcher = sampler, Fetcher(loader)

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
            yield from self._fetcher.fetch(made, key + rank)


class Split:
    """How the batches of a loader for one process become global batches and shares."""

    def __init__(self, group: _core.Group, loader: Any) -> None:
        self.group, self.loader = group, loader

    def positions(self, size: int) -> range:
        """This rank's positions in a global batch of `size`."""
        return range(self.group.rank, size, self.group.size)

    def index_batches(self) -> Iterable[tuple[list[Any], range]]:
        """Each global batch's indices, with this rank's positions among them."""
        for batch in self.loader.batch_sampler:
            yield list(batch), self.positions(len(batch))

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
        self._split, self._fetcher = split, Fetcher(split.loader)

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

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        return self._fetcher.fetch(self._requests(cursor, random), random["key"] + self.group.rank)

    def _requests(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Request]:
        def checksum_of(drawn: tuple[list[Any], range]) -> int:
            return zlib.crc32(repr(drawn[0]).encode())

        private = rng.PrivateRandom(rng.decode(random["globals"]))
        with private:
            batches = self._from_cursor(cursor, self._split.index_batches(), checksum_of)
        for number in itertools.count(cursor.batch):
            with private:
                following = next(batches, None)
            if number == cursor.batch:
                self._split.note_first_draw(private.states)
            if following is None:
                return
            (indices, mine), last = following
            share = Share(len(mine), len(indices), checksum_of(following[0]), last)
            wanted = range(min(1, len(indices))) if self.pads and not mine else mine
            key = hash((random["key"], number))
            yield Request([indices[at] for at in wanted], wanted, key, self.group.rank, share)


class SplitStream(_SharedOrder):
    """A stream that every rank reads whole, and of which it keeps its share."""

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        size = self._split.stream_batch_size()
        # A list, since workers may need to pickle it.
        positions = [self._split.positions(count) for count in range(size + 1)].__getitem__
        stream = self._fetcher.split_stream(
            size, positions, self.pads, random["key"], self.group.rank
        )
        rest = self._from_cursor(cursor, stream, lambda fetched: fetched[0].checksum)
        return ((replace(share, last=last), batch) for (share, batch), last in rest)


def shared_order(split: Split, *, pads: bool) -> Source:
    return (SplitStream if is_stream(split.loader) else UsersIndices)(split, pads=pads)


class OwnStream(Source):
    """Each rank has its own batches. One whose batches have ended gets none until all have.

    Each batch takes a collective. A padding batch is the rank's last batch again, if it had one.
    If it `compares`, the ranks' streams must have differed by batch `compare_after`.
    """

    def __init__(self, group: _core.Group, loader: Any, *, pads: bool, compares: bool) -> None:
        super().__init__(group, loader, pads=pads)
        self.compare_after = _BATCHES_UNTIL_STREAMS_ARE_COMPARED if compares else 0

    def random_state(self, key: int) -> RandomState:
        return super().random_state(key) | {"ranks": self.group.size}

    def own_batches(self, key: int) -> Iterable[Fetched]:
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
        return with_sizes(data.DataLoader(loader.dataset, size, generator=generator, **options))

    def batches(self, cursor: _core.Cursor, random: RandomState) -> Iterator[Fetched]:
        if cursor.batch and random["ranks"] != self.group.size:
            raise _core.Error(
                f"the loader was within the streams of {random['ranks']} ranks, and cannot tell "
                f"what is left of them for {self.group.size}: call set_epoch() with the next "
                "epoch, or give all ranks the same stream and split_stream=True"
            )
        own = iter(self.own_batches(random["key"]))
        padding_batch: Fetched = (Share(0), None)
        first, samples = None, 0
        for number in itertools.count():
            fetched = next(own, None)
            share, batch = fetched or (Share(0), None)
            if share.size and self.pads:
                padding_batch = (Share(0, padding_rows=share.size), batch)
            if number == 0 and fetched and self.compare_after:
                first = digest(batch, rows=1)
            samples += share.size
            if number < cursor.batch:
                continue
            counts = [float(fetched is not None), float(share.size)]
            ranks, total = sum_over_ranks(self.group, counts, "the loader's next batch")
            if number + 1 == self.compare_after or (not ranks and number < self.compare_after):
                self._refuse_equal_streams(first, None if ranks else samples)
            if not ranks:
                return
            share, batch = (share, batch) if share.size else padding_batch
            yield replace(share, total=int(total)), batch

    def _refuse_equal_streams(self, first: int | None, length: int | None) -> None:
        seen = _core.gather_each(self.group, (first, length), label="the ranks' streams")
        if first and len(seen) > 1 and all(other == seen[0] for other in seen):
            raise _core.Error(
                "all ranks seem to read the same IterableDataset, so each sample would count "
                f"{len(seen)} times. Pass split_stream=True to have it split among them, or "
                "split_stream=False if each rank's stream is its own after all"
            )
