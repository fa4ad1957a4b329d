"""Makes a task's batches from its data sets."""

import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from allstep._data import compare
from allstep._data.batch import count_rows, without_rows
from allstep._data.fetch import Fetcher, Request, Share
from allstep._trainer.task import InputError, Split, Task
from allstep._util import rng

_CHUNK = 16  # Samples between two exchanges of the generators' states, which are slow.
_SECONDS_TO_WARN = 10


@dataclass(frozen=True)
class Selection:
    """The samples of one micro-batch on one rank."""

    split: Split
    indices: Sequence[int]
    seeds: Sequence[int]
    epoch: int
    fills: bool  # Whether there must be a batch, even without samples.
    probe: compare.Probe | None = None  # Asks for checksums in place of a batch.


@dataclass
class Loaded:
    batch: Any
    samples: int
    weights: list[float]  # Empty if the task leaves them to be read from its losses.
    terms: list[str] | None  # The names of the weights, if they have any.
    skipped: dict[int, str]


def _read_stream(dataset: Any, seed: int, epoch: int) -> Iterator[Any]:
    """An IterableDataset's samples, with random numbers that nothing else draws from."""
    private = rng.PrivateRandom(rng.seeded_states(seed, epoch))
    with private:
        samples = iter(dataset)
    while True:
        with private:
            chunk = [*itertools.islice(samples, _CHUNK)]
        if not chunk:
            return
        yield from chunk


def _count(dataset: Any, split: Split, seed: int) -> int:
    if isinstance(dataset, Sized):
        return len(dataset)
    count, warn_at = 0, time.monotonic() + _SECONDS_TO_WARN
    for _ in _read_stream(dataset, seed, 0):
        count += 1
        if time.monotonic() > warn_at:
            warn_at = math.inf
            advice = f"give {type(dataset).__name__} a __len__"
            print(
                f"allstep: warning: still counting the {split} samples; {advice}", file=sys.stderr
            )
    return count


class _IndexedStream:
    """Lets an IterableDataset be read by position, which is quick if positions rise."""

    def __init__(self, dataset: Any, split: Split, seed: int) -> None:
        self._dataset, self._split, self._seed = dataset, split, seed
        self._size = _count(dataset, split, seed)

    def __len__(self) -> int:
        return self._size

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._position = epoch, 0
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        self._samples = _read_stream(self._dataset, self._seed, epoch)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if min(indices) < self._position:
            self.set_epoch(self._epoch)
        positions = range(self._position, max(indices) + 1)
        wanted, self._position = set(indices), positions.stop
        found = {at: it for at, it in zip(positions, self._samples, strict=False) if at in wanted}
        if len(found) < len(wanted):
            raise InputError(f"the {self._split} data ends before its {self._size} samples")
        return [found[index] for index in indices]


def _as_numbers(weights: Any) -> tuple[list[float], list[str] | None]:
    terms = sorted(weights) if isinstance(weights, Mapping) else None
    if terms is not None:
        weights = [weights[name] for name in terms]
    elif not isinstance(weights, Sized) or getattr(weights, "ndim", 1) == 0:
        weights = [weights]
    numbers = [float(weight) for weight in weights]
    if not numbers or not all(0 <= number < math.inf for number in numbers):
        raise InputError(f"the task's weights() must be finite and not negative, not {numbers}")
    return numbers, terms


class SplitReader:
    """A sample's random numbers depend on its seed alone, whichever process reads it."""

    def __init__(self, task: Task, split: Split, dataset: Any, seed: int) -> None:
        self.may_differ = compare.may_differ(dataset)
        self.is_stream = isinstance(dataset, data.IterableDataset)
        if self.is_stream:
            dataset = _IndexedStream(dataset, split, seed)
        elif not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
            raise InputError(
                f"the task's dataset({split!r}) is a {type(dataset).__name__}, but must be "
                "None, an IterableDataset, or something with __len__ and __getitem__"
            )
        self.size = len(dataset)
        self._task, self._split, self._dataset = task, split, dataset
        self._fetcher = Fetcher(data.DataLoader(dataset, collate_fn=self._collate))
        self._epoch: int | None = None
        self._empty: Loaded | None = None

    def read(self, selection: Selection) -> Loaded:
        if selection.epoch != self._epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(selection.epoch)
        self._epoch = selection.epoch
        if selection.probe is not None:
            return Loaded(self._run(selection.probe), 0, [], None, {})
        loaded = self._fetch(selection.indices, selection.seeds)
        if loaded.samples > 0 or not selection.fills:
            return loaded
        return dataclasses.replace(self._without_rows(), skipped=loaded.skipped)

    def _run(self, probe: compare.Probe) -> compare.Checksums:
        if self.is_stream:
            samples = self._dataset.__getitems__(list(range(min(self.size, _CHUNK))))
            return {"the checksum": [compare.stream_checksum(samples)]}
        share, _ = next(self._fetcher.fetch([Request([], [], 0, 0, Share(0), probe)], 0))
        assert share.probed is not None
        return share.probed[1]

    def _fetch(self, indices: Sequence[int], seeds: Sequence[int]) -> Loaded:
        if not indices:
            return self._collate([])
        request = Request(indices, seeds, 0, seeds[0], Share(len(indices)))
        loaded: Loaded = next(self._fetcher.fetch([request], 0))[1]
        loaded.skipped = {
            indices[place]: f"{self._name(indices[place])} is None" for place in loaded.skipped
        }
        return loaded

    def _name(self, index: int) -> str:
        return self._task.name(self._split, index) or f"{self._split} sample {index}"

    def _collate(self, samples: Any) -> Loaded:
        skipped = {}
        if isinstance(samples, list):  # __getitems__ may give a batch that is ready.
            skipped = {place: "" for place, sample in enumerate(samples) if sample is None}
            samples = [sample for sample in samples if sample is not None]
            if not samples:
                return Loaded(None, 0, [], None, skipped)
        count = len(samples) if isinstance(samples, list) else count_rows(samples)
        batch = self._task.collate(samples)
        weights = self._task.weights(batch)
        numbers, terms = ([], None) if weights is None else _as_numbers(weights)
        return Loaded(batch, count, numbers, terms, skipped)

    def _without_rows(self) -> Loaded:
        if self._empty is None:
            tried = (self._fetch([index], [0]) for index in range(self.size))
            one = next((loaded for loaded in tried if loaded.samples > 0), None)
            if one is None:
                raise InputError(f"all of the {self._split} samples are None")
            batch = without_rows(one.batch, 1)
            self._empty = Loaded(batch, 0, [0.0] * len(one.weights), one.terms, {})
        return self._empty
