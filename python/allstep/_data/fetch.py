"""Reads and collates a rank's shares, in torch's workers or without them."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from allstep import _core
from allstep._data import compare, torch_loader
from allstep._data.batch import count_rows
from allstep._data.micro_batches import Cut
from allstep._data.seeding import SampleSeeder
from allstep._util import rng, verification

# Given the size of a global batch, the positions in it that are this rank's.
Positions = Callable[[int], Sequence[int]]


@dataclass(frozen=True)
class Share:
    """What is known of a rank's part of a batch, beside its data.

    The data of an empty share is None, or a padding batch: `padding_rows` samples that only show
    what a batch looks like, and must not count.
    """

    size: int
    total: int = 0  # The size of the global batch.
    checksum: int | None = None  # Of the global batch.
    last: bool = False  # The epoch is known to end with this batch.
    padding_rows: int = 1
    probed: tuple[compare.Probe, compare.Checksums] | None = None  # If the request had a probe.
    sample_checksums: tuple[int, ...] = ()  # Of the first samples of a rank's own stream.
    cut: Cut | None = None  # If it has one, the data is a list of micro-batches.


@dataclass(frozen=True)
class Request:
    """Sample i is read with random numbers from `key` and `salts[i]`, whichever rank reads it."""

    indices: Sequence[Any]
    salts: Sequence[int]
    key: int
    collation_salt: int
    share: Share
    probe: compare.Probe | None = None


Fetched = tuple[Share, Any]


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if type(dataset) is data.Subset else dataset


def _rows_at_once(dataset: Any, indices: Sequence[Any]) -> torch.Tensor | list[torch.Tensor] | None:
    """What default_collate makes of these samples, if the data set is rows of plain tensors."""
    if set(map(type, indices)) != {int}:
        return None
    if type(dataset) is data.Subset:
        return _rows_at_once(dataset.dataset, [dataset.indices[index] for index in indices])
    tensors = dataset.tensors if type(dataset) is data.TensorDataset else [dataset]
    if not all(
        type(it) is torch.Tensor and it.layout == torch.strided and it.is_cpu and it.is_contiguous()
        for it in tensors
    ):
        return None
    rows = torch.from_numpy(np.array(indices))
    try:
        columns = [tensor.index_select(0, rows) for tensor in tensors]
    except (IndexError, RuntimeError):  # Such as for a negative index, which a sample may have.
        return None
    return columns if type(dataset) is data.TensorDataset else columns[0]


def _collate(function: Callable[[Any], Any], samples: list[Any], batched: bool) -> tuple[Any, int]:
    """The batch and its size. Unless `batched`, the one sample is a batch already."""
    with verification.collating():
        batch = function(samples if batched else samples[0])
    return batch, len(samples) if batched else count_rows(batch)


def _with_rows(share: Share, rows: int) -> Share:
    return replace(share, size=rows) if share.size else replace(share, padding_rows=rows)


def _collate_part(function: Callable[[Any], Any], cut: Cut, begin: int, end: int) -> Any:
    """Some of a stream's samples. A collation may pop from its samples, and so gets copies."""
    with rng.kept_states(), verification.collating():
        rng.seed_all(cut.key, cut.salts[begin])
        return function([copy.copy(it) if type(it) is dict else it for it in cut.items[begin:end]])


def _in_micro_batches(
    function: Callable[[Any], Any], batcher: _core.MicroBatcher, share: Share, cut: Cut
) -> Fetched:
    cut = replace(cut, ranges=batcher.cut(len(cut.items)))
    parts = [_collate_part(function, cut, *samples) for samples in cut.ranges]
    return replace(share, cut=replace(cut, items=()) if batcher.is_fixed else cut), parts


def collate_again(loader: data.DataLoader[Any], cut: Cut, begin: int, end: int) -> Any:
    """One micro-batch of a share, made in this process."""
    if not isinstance(loader.dataset, data.IterableDataset):
        return _Indexed(loader, SampleSeeder()).read_part(cut, begin, end)
    if not cut.items:
        raise _core.Error(
            "a micro-batch of the stream is needed again, but its tensors have been changed in "
            "place: write x = x / 255, and not x /= 255"
        )
    return _collate_part(loader.collate_fn, cut, begin, end)


class _Indexed(data.Dataset[Fetched]):
    def __init__(self, loader: data.DataLoader[Any], seeder: SampleSeeder) -> None:
        self.dataset: Any = loader.dataset
        self._seeder = seeder
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        inner = _innermost(self.dataset)
        self._reads_whole_batches = self._batched and bool(getattr(inner, "__getitems__", None))
        self._may_draw = type(inner) not in (data.TensorDataset, torch.Tensor, np.ndarray, list)

    def __getitem__(self, request: Request) -> Fetched:
        if request.probe is not None:
            with rng.kept_states():
                probed = request.probe, request.probe.run(self._read_one)
            request = replace(request, share=replace(request.share, probed=probed))
        if not request.indices:
            return request.share, None
        if (cut := request.share.cut) is None:
            return self._read_and_collate(request)
        return request.share, [self.read_part(cut, *samples) for samples in cut.ranges]

    def read_part(self, cut: Cut, begin: int, end: int) -> Any:
        indices, salts = cut.items[begin:end], cut.salts[begin:end]
        request = Request(indices, salts, cut.key, salts[0], Share(end - begin))
        return self._read_and_collate(request)[1]

    def _read_and_collate(self, request: Request) -> Fetched:
        collation_may_draw = self._collate is not data.default_collate
        if self._batched and not (self._may_draw or collation_may_draw):
            batch = _rows_at_once(self.dataset, request.indices)
            if batch is not None:
                return _with_rows(request.share, len(request.indices)), batch
        with rng.kept_states() if self._may_draw or collation_may_draw else nullcontext():
            samples = self._read(request)
            if collation_may_draw:
                rng.seed_all(request.key, request.collation_salt, 1)
            batch, rows = _collate(self._collate, samples, self._batched)
        return _with_rows(request.share, rows), batch

    def _read_one(self, index: Any) -> Any:
        samples = self._read(Request([index], [0], 0, 0, Share(1)))
        return samples[0] if isinstance(samples, list) else samples

    def _read(self, request: Request) -> list[Any]:
        if self._reads_whole_batches:
            rng.seed_all(request.key, request.collation_salt, 2)
            return self.dataset.__getitems__(list(request.indices))  # type: ignore[no-any-return]
        if not self._may_draw:
            return [self.dataset[index] for index in request.indices]
        return self._seeder.read(self.dataset, request.indices, request.key, request.salts)


@dataclass
class _SplitStream(data.IterableDataset[Fetched]):
    """Reads the whole stream, as every rank does, and collates this rank's part of each batch."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    batch_size: int
    drop_last: bool
    positions: Positions
    pads: bool
    key: int
    rank: int
    has_checksums: bool
    batcher: _core.MicroBatcher | None

    def __iter__(self) -> Iterator[Fetched]:
        worker = getattr(data.get_worker_info(), "id", 0)
        reading = rng.PrivateRandom(rng.seeded_states(self.key, worker))
        with reading:
            stream = iter(self.dataset)
        for number in itertools.count():
            with reading:
                samples = list(itertools.islice(stream, self.batch_size))
            if not samples or (self.drop_last and len(samples) < self.batch_size):
                return
            positions = self.positions(len(samples))
            mine = [samples[position] for position in positions]
            checksum = compare.stream_checksum(samples) if self.has_checksums else None
            share = Share(len(mine), len(samples), checksum)
            if not mine and not self.pads:
                yield share, None
                continue
            if mine and self.batcher is not None:
                cut = Cut([], mine, hash((self.key, worker, number)), positions)
                yield _in_micro_batches(self.collate, self.batcher, share, cut)
                continue
            with rng.kept_states():
                rng.seed_all(self.key, worker, number, self.rank)
                batch, rows = _collate(self.collate, mine or samples[:1], self.batched)
            yield _with_rows(share, rows), batch


def _with_cut(batcher: _core.MicroBatcher, request: Request) -> Request:
    """A share is cut before it goes to a worker, which would not hear of a smaller size."""
    if not request.share.size:
        return request
    cut = Cut(batcher.cut(len(request.indices)), request.indices, request.key, request.salts)
    return replace(request, share=replace(request.share, cut=cut))


class _Requests:
    """The sampler of a loader whose workers may outlive a pass."""

    current: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.current)


def _unchanged(fetched: Any) -> Any:
    return fetched


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    torch_loader.show_worker_the_inner_dataset()
    if users is not None:
        users(number)


def _count_and_collate(
    function: Callable[[Any], Any],
    record: compare.StreamRecorder | None,
    batcher: _core.MicroBatcher | None,
    samples: list[Any],
) -> Fetched:
    share = Share(len(samples), sample_checksums=record(samples) if record else ())
    if batcher is None:
        return share, function(samples)
    # A rank's own stream has no seeds for its batches.
    key = int(torch.randint(2**62, (), device="cpu"))
    return _in_micro_batches(function, batcher, share, Cut([], samples, key, range(len(samples))))


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in names}


class Fetcher:
    """Takes the data set, the collation and the workers' options from a loader."""

    def __init__(
        self, loader: data.DataLoader[Any], batcher: _core.MicroBatcher | None = None
    ) -> None:
        self._loader, self._batcher = loader, batcher
        self._requests, self._seeder = _Requests(), SampleSeeder()
        self._persistent: data.DataLoader[Any] | None = None

    def fetch(self, requests: Iterable[Request], seed: int) -> Iterator[Fetched]:
        if self._batcher is not None:
            requests = map(functools.partial(_with_cut, self._batcher), requests)
        indexed = _Indexed(self._loader, self._seeder)
        if self._loader.num_workers == 0 and not self._loader.pin_memory:
            return map(indexed.__getitem__, requests)
        if not self._loader.persistent_workers:
            return iter(self._make(indexed, seed, sampler=requests))
        if self._persistent is None:
            self._persistent = self._make(
                indexed, seed, sampler=self._requests, persistent_workers=True
            )
        self._requests.current = requests
        return iter(self._persistent)

    def split_stream(
        self, batch_size: int, positions: Positions, pads: bool, key: int, rank: int
    ) -> Iterator[Fetched]:
        loader = self._loader
        how = loader.collate_fn, loader.batch_sampler is not None, batch_size, loader.drop_last
        has_checksums = not compare.may_differ(loader.dataset)
        stream = _SplitStream(
            loader.dataset, *how, positions, pads, key, rank, has_checksums, self._batcher
        )
        return iter(self._make(stream, key))

    def _make(self, dataset: data.Dataset[Any], seed: int, **options: Any) -> data.DataLoader[Any]:
        return data.DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, self._loader.worker_init_fn),
            generator=torch.Generator().manual_seed(seed % 2**63),
            **worker_options(self._loader),
            **options,
        )


class ComparingFetcher(Fetcher):
    """Also reads a few samples at the start of each pass, which the ranks then compare.

    They are read with the first batch, since a data set may work only in the loader's workers.
    """

    def __init__(
        self,
        group: _core.Group,
        loader: data.DataLoader[Any],
        batcher: _core.MicroBatcher | None = None,
    ) -> None:
        super().__init__(loader, batcher)
        self._group, self._comparison = group, compare.Comparison(group)

    def fetch_and_compare(
        self, requests: Iterable[Request], seed: int, indices: Callable[[], Sequence[Any]]
    ) -> Iterator[Fetched]:
        """`indices` gives the samples to compare, once the first request has been made."""

        def with_probe(number: int, request: Request) -> Request:
            if number > 0 or not len(indices()):
                return request
            return replace(request, probe=self._comparison.probe(indices()))

        if self._group.size > 1 and not compare.may_differ(self._loader.dataset):
            requests = map(with_probe, itertools.count(), requests)
        for share, batch in self.fetch(requests, seed):
            if share.probed is not None:
                self._comparison.declare(*share.probed)
            yield share, batch


def with_sizes(
    batches: Iterable[Any],
    record: compare.StreamRecorder | None,
    batcher: _core.MicroBatcher | None = None,
) -> Iterable[Fetched]:
    """Pairs each of a rank's own batches with its size, and with what `record` makes of it."""
    if type(batches) is not data.DataLoader or batches.batch_sampler is None:
        return _Counted(batches, record)
    counting = copy.copy(batches)
    counting.collate_fn = functools.partial(_count_and_collate, batches.collate_fn, record, batcher)
    return counting


@dataclass
class _Counted:
    batches: Iterable[Any]
    record: compare.StreamRecorder | None

    def __iter__(self) -> Iterator[Fetched]:
        for batch in self.batches:
            checksums = self.record([batch]) if self.record else ()
            yield Share(count_rows(batch), sample_checksums=checksums), batch
