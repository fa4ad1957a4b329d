"""Lightning's loaders, split among the ranks."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch.utils import data

from allstep import _core
from allstep._data.reader import EpochIterator
from allstep._integrations.adapted_loader import (
    AdaptedLoader,
    AdaptedReader,
    FrameworkReader,
    FrameworkSplit,
    RanksOwnReader,
    for_one_process,
    start_of_epoch,
)
from allstep._integrations.bridge import Bridge
from allstep._integrations.local_batch import LocalBatch, any_of

T = TypeVar("T")


class NoBatch:
    """Stands for a batch where there is no padding batch. For None, Lightning skips the step."""


@dataclass
class _Delivery:
    batch: Any
    local: LocalBatch
    cursor: dict[str, Any]  # The tracker's state after this batch.


class _Split(FrameworkSplit):
    own_indices: list[list[Any]] | None = None  # Of each batch, if a prediction's writer may ask.

    def index_batches(self) -> Iterable[tuple[list[Any], range]]:
        for indices, own in super().index_batches():
            if self.own_indices is not None:
                self.own_indices.append(indices[own.start : own.stop])
            yield indices, own

    # Lightning never asks for a batch beyond len(), at which a sampler may draw once more.
    def mark_last(self, batches: Iterator[T], done: int) -> Iterator[tuple[T, bool]]:
        try:
            length = self.count_batches()
        except (TypeError, NotImplementedError):
            return super().mark_last(batches, done)
        are_last = (number == length for number in itertools.count(done + 1))
        return zip(batches, are_last, strict=False)


class Loader(AdaptedLoader):
    def __init__(self, trainer: Any, reader: AdaptedReader) -> None:
        super().__init__(reader)
        self._progress = trainer.fit_loop.epoch_loop.batch_progress
        self._deliveries: deque[_Delivery] = deque(maxlen=4)  # Lightning may read one ahead.
        self._used_until: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._deliver(self._reader.read())

    def _deliver(self, shares: EpochIterator) -> Iterator[Any]:
        with closing(shares):
            for share, given in shares:
                batch, local = given, self._reader.local_batch(share)
                if given is None:
                    batch, local = NoBatch(), replace(local, is_filler=True)
                self._deliveries.append(_Delivery(batch, local, self._reader.tracker.state()))
                yield batch

    def claim(self, batch: Any) -> LocalBatch | None:
        """What is known of the batch, if it is from this loader. It then counts as used."""
        if not any(delivery.batch is batch for delivery in self._deliveries):
            return None
        while (delivery := self._deliveries.popleft()).batch is not batch:
            pass
        self._used_until = delivery.cursor
        return delivery.local

    def skip_in_next_pass(self, batches: int) -> None:
        self._reader.tracker.load_state({"epoch": 0, "batch": batches})

    def state_dict(self) -> dict[str, Any]:
        state, used = self._reader.state_dict(), self._used_until
        if used is not None:
            is_over = self._progress.is_last_batch
            state["cursor"] = start_of_epoch(used["next_epoch"]) if is_over else used
        return state


def adapt(
    trainer: Any, bridge: Bridge, given: Iterable[Any], splits: bool, split_stream: bool | None
) -> Iterable[Any]:
    """Collective. `splits` is the Trainer's use_distributed_sampler."""
    own = given
    if inner := getattr(getattr(given, "batch_sampler", None), "_batch_sampler", None):
        given = copy.copy(given)  # For predict(), Lightning has wrapped it to note the indices.
        vars(given)["batch_sampler"] = inner
    is_stream = isinstance(getattr(given, "dataset", given), data.IterableDataset)
    loader = for_one_process(given) if isinstance(given, data.DataLoader) else None
    has_torchs_sampler = loader is not None and loader is not given
    if loader is None or not (has_torchs_sampler or (split_stream if is_stream else splits)):
        if trainer.predicting:  # Each rank returns the predictions for its own data.
            return own
        compares = is_stream and split_stream is None and splits
        return Loader(trainer, RanksOwnReader(bridge, given, compare_streams=compares))
    iterates = type(given).__iter__
    if iterates is not data.DataLoader.__iter__ and not iterates.__module__.startswith("torchdata"):
        raise TypeError(
            f"{type(given).__name__} has its own __iter__(), which splitting it would pass over. "
            "Give each rank its part of the data, and the Trainer use_distributed_sampler=False"
        )
    split = _Split(bridge, loader)
    split.own_indices = [] if trainer.predicting else None
    reader = FrameworkReader(split)
    reader.source.announces_epochs = False  # Lightning calls set_epoch() itself.
    return Loader(trainer, reader)


def batch_indices(stock: Callable[[Any], Any], loader: Any) -> Any:
    is_split = isinstance(loader, Loader)
    return loader._reader.split.own_indices if is_split else stock(loader)


def _claim_parts(batch: Any, loaders: Iterable[Loader]) -> list[LocalBatch]:
    """One for each loader's batch: a CombinedLoader nests them."""
    for loader in loaders:
        if (local := loader.claim(batch)) is not None:
            return [local]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        return []
    return [local for part in parts for local in _claim_parts(part, loaders)]


def claim(batch: Any, loaders: Iterable[Loader], ranks: int) -> LocalBatch:
    """Lightning hands on the very objects that its loaders have given."""
    if not (parts := _claim_parts(batch, loaders)):
        raise _core.Error("this batch has not come from one of the Trainer's loaders")
    return any_of(parts[::-1], ranks)
