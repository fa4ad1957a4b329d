"""The loaders that the frameworks' adapters put in place of the user's."""

import copy
import functools
import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils import data

from allstep import _batches, _core, _data_loader, _random
from allstep._bridge import Bridge
from allstep._fetching import Fetched, Share, with_sizes
from allstep._reader import OwnBatchesReader, Place, Reader


class _Undistributed(data.Sampler[int]):
    """What torch's DistributedSampler gives one process: all samples, and none twice."""

    def __init__(self, sampler: data.DistributedSampler[int]) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._sampler.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        alone = copy.copy(self._sampler)
        alone.num_replicas, alone.rank = 1, 0
        alone.num_samples = alone.total_size = len(self)
        return iter(alone)


def sampler_of(loader: data.DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def with_sampler(loader: data.DataLoader[Any], sampler: Any) -> data.DataLoader[Any]:
    changed = copy.copy(loader)
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    if batch_sampler is not None:
        batch_sampler.sampler = sampler
    vars(changed).update(sampler=sampler, batch_sampler=batch_sampler)
    return changed


def for_one_process(loader: data.DataLoader[Any]) -> data.DataLoader[Any] | None:
    """The loader as one process would have it. None if only the user knows how it is split."""
    ours = (_data_loader.DataLoader, _core.DistributedSampler)
    if isinstance(loader, ours) or isinstance(loader.batch_sampler, ours):
        raise TypeError(
            "the adapter splits the batches by itself: give it a plain torch DataLoader, with the "
            "batch size of one rank"
        )
    if type(sampler_of(loader)) is data.DistributedSampler:
        return with_sampler(loader, _Undistributed(sampler_of(loader)))
    is_split = map(_data_loader.is_split_already, (loader.sampler, loader.batch_sampler))
    return None if any(is_split) else loader


class FrameworkReader(Reader):
    """Reads in the order of one process whose batches are N times the loader's.

    A rank's share is a contiguous part, so gathered results are in that order too. With a batch
    sampler of the user's, it is one of N batches in a row. If `is_global` the loader's batches
    are split as they are.
    """

    def __init__(
        self, bridge: Bridge, loader: data.DataLoader[Any], is_global: bool = False
    ) -> None:
        super().__init__(bridge.group, loader, seed=0, fills=True)
        self._bridge = bridge
        self._is_global = is_global and loader.batch_sampler is not None
        self._is_plain = type(loader.batch_sampler) is data.BatchSampler
        self._base_seed = 0
        self.is_repeatable = self._is_plain and type(sampler_of(loader)) is data.SequentialSampler

    @property
    def global_batch_size(self) -> int | None:
        size = getattr(self.loader.batch_sampler, "batch_size", None)
        return size and size * (1 if self._is_global else self.group.size)

    def __len__(self) -> int:
        if self._is_plain:
            samples = len(self.loader.dataset if self.is_stream else sampler_of(self.loader))
            whole, rest = divmod(samples, self.global_batch_size or 1)
            return whole + (rest > 0 and not self.loader.batch_sampler.drop_last)
        return -(-len(self.loader) // (1 if self._is_global else self.group.size))

    def read(self, skip: int = 0) -> Generator[Fetched, None, None]:
        # Making an iterator draws the workers' seed, and so moves the order of later passes.
        has_workers_already = self.loader.persistent_workers and self.epoch > 0
        if self.resumed is None and not has_workers_already:
            self._base_seed = self._bridge.random.draw_seed(self.loader.generator)
        return super().read(skip)

    def _start(self, epoch: int) -> dict[str, Any]:
        start = {
            "key": hash((self._base_seed, epoch)),
            "globals": _random.encode(self._bridge.random.states()),
            "generators": self._generators().save(),
        }
        if self.is_repeatable and not self.is_stream:
            return start
        return dict(_core.broadcast(self.group, start, label="the order of a DataLoader"))

    def _drawn(self, states: _random.States) -> None:
        if not self.is_repeatable:
            self._bridge.random.go_on_from(states)

    def _undo_draws(self, start: dict[str, Any]) -> None:
        """A look changes one process's order too."""

    def _deal(self, size: int) -> range:
        each, extra = divmod(size, self.group.size)
        first = self.group.rank * each + min(self.group.rank, extra)
        return range(first, first + each + (self.group.rank < extra))

    def _stream_batch_size(self) -> int:
        return self.global_batch_size or self.group.size

    def _global_batches(self) -> Iterable[tuple[list[Any], range]]:
        given = self.loader.batch_sampler
        if self._is_plain or self._is_global:
            if not self._is_global:
                given = data.BatchSampler(given.sampler, self._stream_batch_size(), given.drop_last)
            yield from ((list(batch), self._deal(len(batch))) for batch in given)
            return
        batches = ([item] for item in self.loader.sampler) if given is None else map(list, given)
        while parts := list(itertools.islice(batches, self.group.size)):
            first = sum(map(len, parts[: self.group.rank]))
            end = sum(map(len, parts[: self.group.rank + 1]))
            yield list(itertools.chain.from_iterable(parts)), range(first, end)

    def _refuse_other_order(self, place: Place) -> None:
        warnings.warn(
            f"allstep: the loader resumes after batch {place.batches}, which is not the one that "
            "was saved: the data or the global batch size has changed. The rest of this epoch "
            "repeats some samples and misses others",
            stacklevel=2,
        )


class RanksOwnReader(OwnBatchesReader):
    """For any iterable of batches that the user has split among the ranks."""

    def __init__(self, bridge: Bridge, batches: Iterable[Any], compare_streams: bool) -> None:
        super().__init__(bridge.group, batches, seed=0, fills=True, compare_streams=compare_streams)
        self._sized = functools.partial(with_sizes, batches)
        if getattr(batches, "persistent_workers", False):
            self._sized = functools.partial(iter, with_sizes(batches))
        try:
            own = len(batches)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            own = None
        lengths = _core.gather_each(self.group, own, label="the length of a DataLoader")
        self._length: int | None = None if None in lengths else max(lengths)
        self.check_after = min(self.check_after, self._length or self.check_after)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the loader has no len()")
        return self._length

    def _announce(self, epoch: int) -> None:
        """The framework does."""

    def _own_batches(self, key: int) -> Iterable[Fetched]:
        return self._sized()


class AdaptedLoader(data.DataLoader[Any]):
    """Has the attributes of the user's loader, and gives every rank a batch at every step."""

    def __init__(self, bridge: Bridge, reader: FrameworkReader | RanksOwnReader) -> None:
        self._bridge, self._reader = bridge, reader
        self._skipped = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_reader":
            raise AttributeError(name)
        return getattr(self._reader.loader, name)

    def __len__(self) -> int:
        return max(len(self._reader) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._batches(self._reader.read(self._skipped))

    def _batches(self, shares: Generator[Fetched, None, None]) -> Generator[Any, None, None]:
        with closing(shares):
            for share, batch in shares:
                if share.size == 0 and self._bridge.shares_statistics:
                    batch = _batches.without_rows(batch, share.filler_rows)
                yield self._deliver(share, batch)

    def _deliver(self, share: Share, batch: Any) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self._reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.load_state_dict(state)
