"""The loaders that the frameworks' adapters put in place of the user's."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from allstep import _core
from allstep._data import sources
from allstep._data.compare import StreamRecorder
from allstep._data.fetch import Fetched, Share, with_sizes
from allstep._data.loader import DataLoader, is_split_already
from allstep._data.reader import EpochIterator, Finish, Reader, cursor_in
from allstep._integrations.bridge import Bridge
from allstep._integrations.local_batch import LocalBatch
from allstep._util import rng, verification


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
    ours = (DataLoader, _core.DistributedSampler)
    if isinstance(loader, ours) or isinstance(loader.batch_sampler, ours):
        raise TypeError(
            "the adapter splits the batches by itself: give it a plain torch DataLoader, with the "
            "batch size of one rank"
        )
    if type(sampler_of(loader)) is data.DistributedSampler:
        return with_sampler(loader, _Undistributed(sampler_of(loader)))
    is_split = map(is_split_already, (loader.sampler, loader.batch_sampler))
    return None if any(is_split) else loader


class FrameworkSplit(sources.Split):
    """Global batches are those of one process whose batches are N times the loader's.

    A rank's share is a contiguous part, so gathered results are in that order too. With a batch
    sampler of the user's, it is one of N batches in a row. If `is_global` the loader's batches
    are split as they are. A rank for which a batch has no samples gets another's share.
    """

    def __init__(
        self, bridge: Bridge, loader: data.DataLoader[Any], is_global: bool = False
    ) -> None:
        super().__init__(bridge.group, loader)
        self.bridge = bridge
        self._is_global = is_global and loader.batch_sampler is not None
        # How many of the loader's batches make a global one.
        self._factor = 1 if self._is_global else self.group.size * verification.batch_factor()
        if loader.batch_sampler is None:
            self._factor = self.group.size
            verification.doubt("a loader without a batch size cannot give one rank a larger batch")
        self._is_plain = type(loader.batch_sampler) is data.BatchSampler
        # Whether the order takes nothing from the global generators.
        self.is_repeatable = self._is_plain and type(sampler_of(loader)) is data.SequentialSampler
        # Whether the pass draws its order for the first time, and not again after a resume.
        self.draws_anew = False
        self._latest_parts: int | None = None  # If global batches are joined from the user's.

    @property
    def global_batch_size(self) -> int | None:
        size = getattr(self.loader.batch_sampler, "batch_size", None)
        return size and size * self._factor

    def count_batches(self) -> int:
        if self._is_plain:
            loader = self.loader
            samples = len(loader.dataset if sources.is_stream(loader) else sampler_of(loader))
            whole, rest = divmod(samples, self.global_batch_size or 1)
            return whole + (rest > 0 and not loader.batch_sampler.drop_last)
        return -(-len(self.loader) // self._factor)

    def _ranks_for(self, parts: int) -> int:
        """How many ranks split a global batch.

        For a short one a divisor of all ranks is preferred, so that each share is repeated equally
        often. But no share may outgrow those of a full batch, for which memory is known to suffice.
        """
        ranks = self.group.size
        if not 0 < parts < ranks:
            return ranks
        most = -(-self.stream_batch_size() // ranks) if self._latest_parts is None else 1
        return next((n for n in range(1, parts) if ranks % n == 0 and parts <= n * most), parts)

    def positions(self, size: int) -> range:
        ranks = self._ranks_for(size)
        may_move = ranks == self.group.size and self.loader.batch_sampler is not None
        if may_move and (chosen := verification.positions(self.group, size)) is not None:
            return range(chosen[0], chosen[-1] + 1) if chosen else range(0)
        rank, (each, extra) = self.group.rank % ranks, divmod(size, ranks)
        first = rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))

    def local_batch(self, share: Share) -> LocalBatch:
        if self._latest_parts is None:
            ranks = self._ranks_for(share.total)
        else:
            ranks = self._latest_parts if share.last else self.group.size
        is_filler = self.group.rank >= ranks or share.size == 0
        among = ranks if ranks < self.group.size else None
        return LocalBatch(share.size or share.padding_rows, is_filler, among)

    def draws_only_at_start(self) -> bool:
        return self.is_repeatable or super().draws_only_at_start()

    def stream_batch_size(self) -> int:
        return self.global_batch_size or self.group.size

    def index_batches(self) -> Iterable[tuple[list[Any], range]]:
        given = self.loader.batch_sampler
        if self._is_plain or self._is_global:
            if not self._is_global:
                given = data.BatchSampler(given.sampler, self.stream_batch_size(), given.drop_last)
            yield from ((list(batch), self.positions(len(batch))) for batch in given)
            return
        batches = ([item] for item in self.loader.sampler) if given is None else map(list, given)
        while parts := list(itertools.islice(batches, self._factor)):
            self._latest_parts, own = len(parts), self.group.rank % len(parts)
            first = sum(map(len, parts[:own]))
            indices = list(itertools.chain.from_iterable(parts))
            end = len(indices) if self.group.size == 1 else first + len(parts[own])
            yield indices, range(first, end)

    def note_first_draw(self, states: rng.States) -> None:
        if self.draws_anew and not self.is_repeatable:
            self.bridge.random.go_on_from(states)
        self.draws_anew = False

    def refuse_other_order(self, cursor: _core.Cursor) -> None:
        warnings.warn(
            f"allstep: the loader resumes after batch {cursor.batch}, which is not the one that "
            "was saved: the data or the global batch size has changed. The rest of this epoch "
            "repeats some samples and misses others",
            stacklevel=2,
        )


class AdaptedReader(Reader):
    """A framework says which batches are done, and counts the epochs by itself."""

    def __init__(self, source: sources.Source) -> None:
        tracker = _core.CursorTracker(
            source.group, follows_steps=False, checks_read_ahead=False, has_seed=True
        )
        super().__init__(tracker, source, seed=0)
        self.loader = source.loader

    def __len__(self) -> int:
        raise NotImplementedError

    def local_batch(self, share: Share) -> LocalBatch:
        return LocalBatch(share.size or share.padding_rows, is_filler=share.size == 0)

    def load_state_dict(self, state: dict[str, Any], from_first_batch: bool = False) -> None:
        """With `from_first_batch` the next pass is the whole epoch, in the order that it had."""
        cursor = cursor_in(state)
        if cursor.get("at_end"):
            cursor = start_of_epoch(cursor["next_epoch"])
        elif from_first_batch or cursor["batch"] == 0:
            epoch = cursor["epoch" if cursor["batch"] else "next_epoch"]
            cursor = start_of_epoch(epoch) | {"random_state": cursor.get("random_state")}
        super().load_state_dict({"cursor": cursor, "generators": state["generators"]})


def start_of_epoch(epoch: int) -> dict[str, Any]:
    """A tracker's state whose next pass is `epoch`, and in which no earlier epoch is empty."""
    return {"epoch": 0, "batch": 0, "next_epoch": epoch}


class FrameworkReader(AdaptedReader):
    """Draws each epoch's order from the global generators, as one process of the framework does."""

    def __init__(self, split: FrameworkSplit) -> None:
        super().__init__(sources.shared_order(split, pads=True))
        self.split = split
        self._has_workers_already = False

    def __len__(self) -> int:
        return self.split.count_batches()

    def local_batch(self, share: Share) -> LocalBatch:
        return self.split.local_batch(share)

    def read(self, skip: int = 0, finish: Finish = iter) -> EpochIterator:
        # Making an iterator draws the workers' seed, and so moves the order of later passes.
        if not self.tracker.repeats_an_order() and not self._has_workers_already:
            self._seed = self.split.bridge.random.draw_seed(self.loader.generator)
        return super().read(skip, finish)

    def load_state_dict(self, state: dict[str, Any], from_first_batch: bool = False) -> None:
        super().load_state_dict(state, from_first_batch)
        has_read = self.tracker.state()["next_epoch"] > 0 or self.tracker.repeats_an_order()
        self._has_workers_already = self.loader.persistent_workers and has_read

    def draw_random_state(self, epoch: int) -> sources.RandomState:
        self.split.draws_anew, self._has_workers_already = True, self.loader.persistent_workers
        random = {
            "key": hash((self.seed, epoch)),
            "globals": rng.encode(self.split.bridge.random.states()),
            "generators": self.source.generators().save(),
        }
        if self.split.is_repeatable and not sources.is_stream(self.loader):
            return random
        return dict(_core.broadcast(self.source.group, random, label="the order of a DataLoader"))

    def undo_peek(self, generators: dict[str, Any]) -> None:
        """Does nothing: a peek changes one process's order too."""


class _RanksOwnBatches(sources.OwnStream):
    def __init__(self, group: _core.Group, batches: Iterable[Any], compares: bool) -> None:
        super().__init__(group, batches, pads=True, compares=compares)
        self.announces_epochs = False  # The framework calls set_epoch() itself.
        self._kept: Iterable[Fetched] | None = None

    def own_batches(self, key: int, record: StreamRecorder | None) -> Iterable[Fetched]:
        # Persistent workers belong to one copy of the loader.
        if self._kept is None or not getattr(self.loader, "persistent_workers", False):
            self._kept = with_sizes(self.loader, record)
        return self._kept


class RanksOwnReader(AdaptedReader):
    """For any iterable of batches that the user has split among the ranks."""

    def __init__(self, bridge: Bridge, batches: Iterable[Any], compare_streams: bool) -> None:
        source = _RanksOwnBatches(bridge.group, batches, compare_streams)
        super().__init__(source)
        try:
            own = len(batches)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            own = None
        lengths = _core.gather_each(bridge.group, own, label="the length of a DataLoader")
        self._length: int | None = None if None in lengths else max(lengths)
        source.length = self._length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the loader has no len()")
        return self._length


class AdaptedLoader(data.DataLoader[Any]):
    """Has the attributes of the user's loader, and gives every rank a batch at every step."""

    def __init__(self, reader: AdaptedReader) -> None:
        self._reader, self._skipped = reader, 0

    def __setattr__(self, name: str, value: Any) -> None:
        is_for_reading = name in ("collate_fn", "worker_init_fn", "num_workers", "pin_memory")
        object.__setattr__(self._reader.loader if is_for_reading else self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_reader":
            raise AttributeError(name)
        return getattr(self._reader.loader, name)

    def __len__(self) -> int:
        return max(len(self._reader) - self._skipped, 0)

    def state_dict(self) -> dict[str, Any]:
        return self._reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.load_state_dict(state)
