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
from allstep._util import rng

# Given the size of a global batch, the positions in it that are this rank's.
Positions = Callable[[int], range]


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


def _collate(function: Callable[[Any], Any], samples: list[Any], batched: bool) -> tuple[Any, int]:
    """The batch and its size. Unless `batched`, the one sample is a batch already."""
    batch = function(samples if batched else samples[0])
    return batch, len(samples) if batched else count_rows(batch)


def _with_rows(share: Share, rows: int) -> Share:
    return replace(share, size=rows) if share.size else replace(share, padding_rows=rows)


class _Indexed(data.Dataset[Fetched]):
    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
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
        collation_may_draw = self._collate is not data.default_collate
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
        samples = []
        for index, salt in zip(request.indices, request.salts, strict=True):
            if self._may_draw:
                rng.seed_all(request.key, salt)
            samples.append(self.dataset[index])
        return samples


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
            mine = [samples[position] for position in self.positions(len(samples))]
            checksum = compare.stream_checksum(samples) if self.has_checksums else None
            share = Share(len(mine), len(samples), checksum)
            if not mine and not self.pads:
                yield share, None
                continue
            with rng.kept_states():
                rng.seed_all(self.key, worker, number, self.rank)
                batch, rows = _collate(self.collate, mine or samples[:1], self.batched)
            yield _with_rows(share, rows), batch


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
    function: Callable[[Any], Any], record: compare.StreamRecorder | None, samples: list[Any]
) -> Fetched:
    return Share(len(samples), sample_checksums=record(samples) if record else ()), function(
        samples
    )


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in names}


class Fetcher:
    """Takes the data set, the collation and the workers' options from a loader."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        self._requests = _Requests()
        self._persistent: data.DataLoader[Any] | None = None

    def fetch(self, requests: Iterable[Request], seed: int) -> Iterator[Fetched]:
        if self._loader.num_workers == 0 and not self._loader.pin_memory:
            return map(_Indexed(self._loader).__getitem__, requests)
        if not self._loader.persistent_workers:
            return iter(self._make(_Indexed(self._loader), seed, sampler=requests))
        if self._persistent is None:
            self._persistent = self._make(
                _Indexed(self._loader), seed, sampler=self._requests, persistent_workers=True
            )
        self._requests.current = requests
        return iter(self._persistent)

    def split_stream(
        self, batch_size: int, positions: Positions, pads: bool, key: int, rank: int
    ) -> Iterator[Fetched]:
        loader = self._loader
        how = loader.collate_fn, loader.batch_sampler is not None, batch_size, loader.drop_last
        has_checksums = not compare.may_differ(loader.dataset)
        stream = _SplitStream(loader.dataset, *how, positions, pads, key, rank, has_checksums)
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

    def __init__(self, group: _core.Group, loader: data.DataLoader[Any]) -> None:
        super().__init__(loader)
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


def with_sizes(batches: Iterable[Any], record: compare.StreamRecorder | None) -> Iterable[Fetched]:
    """Pairs each of a rank's own batches with its size, and with what `record` makes of it."""
    if type(batches) is not data.DataLoader or batches.batch_sampler is None:
        return _Counted(batches, record)
    counting = copy.copy(batches)
    counting.collate_fn = functools.partial(_count_and_collate, batches.collate_fn, record)
    return counting


@dataclass
class _Counted:
    batches: Iterable[Any]
    record: compare.StreamRecorder | None

    def __iter__(self) -> Iterator[Fetched]:
        for batch in self.batches:
            checksums = self.record([batch]) if self.record else ()
            yield Share(count_rows(batch), sample_checksums=checksums), batch
