"""Checks by content that the ranks have the same data, or that their own streams differ."""

import dataclasses
import itertools
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allstep import _core
from allstep._data.batch import digest, leaves

# For each field of the samples, a checksum of each sample's.
Checksums = dict[str, list[int]]

_SAMPLES_TO_COMPARE = 7
# A field that is the same in so many readings is taken to be free of augmentation.
_READINGS = 21
_MOST_STREAM_SAMPLES = 16384
_FEWEST_SHARED_SAMPLES = 16
_ELEMENTS_OF_A_ROW = 256

_REMEDY = (
    "The ranks have different data, so they do not train what one process would. Make the data set "
    "alike on all ranks, and do not split it among them: look for a shuffle without a seed, labels "
    "numbered from a set(), or files in the order of os.listdir(). If it is meant to differ, give "
    "the data set the attribute differs_between_ranks = True."
)


def may_differ(dataset: object) -> bool:
    return bool(getattr(dataset, "differs_between_ranks", False))


def spread_indices(size: int) -> list[int]:
    return sorted(random.Random(size).sample(range(size), min(size, _SAMPLES_TO_COMPARE)))


def _fields(sample: Any, path: str = "sample") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if not isinstance(sample, Mapping | tuple):
        yield path, sample
        return
    for key, part in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
        yield from _fields(part, f"{path}[{key!r}]")


@dataclasses.dataclass(frozen=True)
class Probe:
    """A few samples to read for the comparison. `known` is what the last probe of them found."""

    indices: Sequence[Any]
    known: Checksums | None = None

    def run(self, read: Callable[[Any], Any]) -> Checksums:
        """`read` seeds the global generators alike on all ranks.

        Augmentation may draw from other generators. So the samples are read several times, and
        fields that change are left out.
        """
        if self.known == {}:
            return {}
        steady = self._checksums(read)
        if self.known is not None:
            steady = {name: steady[name] for name in self.known if name in steady}
        for _ in range(1, 0 if steady == self.known else _READINGS // len(self.indices)):
            again = self._checksums(read) if steady else {}
            steady = {name: sums for name, sums in steady.items() if again.get(name) == sums}
        return steady

    def _checksums(self, read: Callable[[Any], Any]) -> Checksums:
        found: Checksums = {}
        for place, index in enumerate(self.indices):
            try:
                sample = read(index)
            except Exception:  # The rank whose share has this sample will report it.
                continue
            for name, field in _fields(sample):
                found.setdefault(name, [0] * len(self.indices))[place] = digest(field)
        return found


def describe_samples(group: _core.Group, subject: str, found: Checksums) -> None:
    """Has a job with --min-ranks compare its joiners by what a probe has found."""
    group._describe({f"{field} in {subject}": sums for field, sums in found.items()})


class Comparison:
    """Has the ranks compare what their probes found, at their next step, gather or save."""

    def __init__(self, group: _core.Group) -> None:
        self._group = group
        self._last = Probe([])
        self._topic = ""

    def probe(self, indices: Sequence[Any]) -> Probe:
        indices = list(indices[:_SAMPLES_TO_COMPARE])
        return self._last if repr(indices) == repr(self._last.indices) else Probe(indices)

    def declare(self, probe: Probe, found: Checksums, name: str = "") -> None:
        """Only what has the same name on two ranks is compared."""
        self._last = Probe(probe.indices, found)
        name = name or f"the samples {', '.join(map(str, probe.indices))}"
        _core.forget_checksums(self._group, self._topic)
        # The topic outlives this object, since the ranks collect their garbage at different times,
        # and would then pair one loader's with another's. Loaders of the same data share one.
        self._topic = f"{name.replace('#', '')}#{zlib.crc32(repr(found).encode())}"
        _core.declare_checksums(self._group, self._topic, found, _REMEDY)


def stream_checksum(samples: Sequence[Any]) -> int:
    """Identifies some samples of a stream, which cannot be read twice to find its augmentation.

    Labels, numbers and names are seldom augmented, so they stand for the samples if they vary.
    """
    names = [[leaf for _, leaf in _fields(sample) if _is_name(leaf)] for sample in samples]
    return digest(names if any(other != names[0] for other in names) else samples[0])


def _is_name(field: Any) -> bool:
    if isinstance(field, Tensor):
        return field.ndim == 0 and not field.is_floating_point()
    return isinstance(field, int | str | np.integer)


def _has_rows_on_the_host(leaf: Any) -> bool:
    is_dense = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
    return is_dense and leaf.is_cpu and leaf.ndim > 0


def additive_checksum(batch: Any) -> int:
    """A checksum of a batch that is the sum of those of its rows, however they are split."""
    total = 0
    for leaf in leaves(batch):
        if isinstance(leaf, str):
            total += digest(leaf)
        elif _has_rows_on_the_host(leaf):
            rows = leaf.detach().unsqueeze(-1).flatten(1)
            some = rows[:, :: max(1, rows.shape[1] // _ELEMENTS_OF_A_ROW)].real
            total += int(some.float().view(torch.int32).sum())
    return total


class StreamRecorder:
    """Takes the checksums of a stream's first samples, wherever they are collated."""

    def __init__(self) -> None:
        self._room = _MOST_STREAM_SAMPLES

    def __call__(self, samples: Iterable[Any]) -> tuple[int, ...]:
        taken = [digest(each, rounded=False) for each in itertools.islice(samples, self._room)]
        self._room -= len(taken)
        return tuple(taken)


class StreamOverlap:
    """Collects what a rank's own stream gives in one pass, to see whether others read it too."""

    def __init__(self, group: _core.Group) -> None:
        self._group = group
        self._seen: list[int] = []
        self._next_check = 20

    def add(self, checksums: Sequence[int]) -> None:
        self._seen += checksums[: _MOST_STREAM_SAMPLES - len(self._seen)]

    def check(self, batches: int, has_ended: bool) -> None:
        """Collective, at the stream's end and ever more seldom before it."""
        if not has_ended and (batches < self._next_check or batches > 4 * _MOST_STREAM_SAMPLES):
            return
        self._next_check = 4 * batches
        seen = np.array(self._seen, dtype=np.int64)
        streams = _core.gather_each(self._group, seen, label="the ranks' streams")
        if any(_overlap(a.tolist(), b.tolist(), has_ended) for a, b in itertools.pairwise(streams)):
            raise _core.Error(
                "the ranks seem to read the same IterableDataset, so each sample would count "
                "several times. Pass split_stream=True to have it split among them, or "
                "split_stream=False if each rank's stream is its own after all"
            )


def _overlap(one: list[int], other: list[int], have_ended: bool) -> bool:
    if not any(one) or not any(other):  # Nothing in the samples has a checksum.
        return False
    if one == other or (not have_ended and one[: len(other)] == other[: len(one)]):
        return True
    if sorted(one) == sorted(other) and 2 * len(set(one)) > len(one):
        return True
    # Data with duplicates has about as many within the streams as between them.
    counts = Counter(one), Counter(other)
    repeated = sum(count > 1 for counter in counts for count in counter.values())
    shared = sum(count == counts[1][checksum] == 1 for checksum, count in counts[0].items())
    return shared >= _FEWEST_SHARED_SAMPLES + 4 * repeated
