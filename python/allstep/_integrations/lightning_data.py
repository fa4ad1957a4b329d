"""Lightning's loaders, split among the ranks."""

import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch.utils import data

from allstep import _core
from allstep._data.fetch import Share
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

T = TypeVar("T")


class NoBatch:
    """Stands for a batch where there is no padding batch. For None, Lightning skips the step."""


@dataclass
class _Delivery:
    batch: Any
    share: Share
    cursor: dict[str, Any]  # The tracker's state after this batch.


class _Split(FrameworkSplit):
    # Lightning never asks for a batch beyond len(), at which a sampler may draw once more.
    def mark_last(self, batches: Iterator[T], done: int) -> Iterator[tuple[T, bool]]:
        try:
            length = self.count_batches()
        except (TypeError, NotImplementedError):
            return super().mark_last(batches, done)
        are_last = (number == length for number in itertools.count(done + 1))
        return zip(batches, are_last, strict=False)


class Loader(AdaptedLoader):
    def __init__(self, trainer: Trainer, bridge: Bridge, reader: AdaptedReader) -> None:
        super().__init__(bridge, reader)
        self._progress = trainer.fit_loop.epoch_loop.batch_progress
        self._deliveries: deque[_Delivery] = deque(maxlen=4)  # Lightning may read one ahead.
        self._used_until: dict[str, Any] | None = None

    def _deliver(self, share: Share, batch: Any) -> Any:
        if batch is None:
            share, batch = Share(0, share.total), NoBatch()
        self._deliveries.append(_Delivery(batch, share, self._reader.tracker.state()))
        return batch

    def claim(self, batch: Any) -> Share | None:
        """The batch's share, if it is from this loader. It then counts as used."""
        if not any(delivery.batch is batch for delivery in self._deliveries):
            return None
        while (delivery := self._deliveries.popleft()).batch is not batch:
            pass
        self._used_until = delivery.cursor
        return delivery.share

    def skip_in_next_pass(self, batches: int) -> None:
        self._reader.tracker.load_state({"epoch": 0, "batch": batches})

    def state_dict(self) -> dict[str, Any]:
        state, used = self._reader.state_dict(), self._used_until
        if used is not None:
            is_over = self._progress.is_last_batch
            state["cursor"] = start_of_epoch(used["next_epoch"]) if is_over else used
        return state


def adapt(
    trainer: Trainer, bridge: Bridge, given: Iterable[Any], splits: bool, split_stream: bool | None
) -> Loader:
    """Collective. `splits` is the Trainer's use_distributed_sampler."""
    is_stream = isinstance(getattr(given, "dataset", given), data.IterableDataset)
    loader = for_one_process(given) if isinstance(given, data.DataLoader) else None
    has_torchs_sampler = loader is not None and loader is not given
    if loader is None or not (has_torchs_sampler or (split_stream if is_stream else splits)):
        compares = is_stream and split_stream is None and splits
        return Loader(trainer, bridge, RanksOwnReader(bridge, given, compare_streams=compares))
    iterates = type(given).__iter__
    if iterates is not data.DataLoader.__iter__ and not iterates.__module__.startswith("torchdata"):
        raise TypeError(
            f"{type(given).__name__} has its own __iter__(), which splitting it would pass over. "
            "Give each rank its part of the data, and the Trainer use_distributed_sampler=False"
        )
    reader = FrameworkReader(_Split(bridge, loader))
    reader.source.announces_epochs = False  # Lightning calls set_epoch() itself.
    return Loader(trainer, bridge, reader)


def shares_in(batch: Any, loaders: Iterable[Loader]) -> list[Share]:
    """One for each loader's batch: a CombinedLoader nests them."""
    for loader in loaders:
        if (share := loader.claim(batch)) is not None:
            return [share]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        return []
    return [share for part in parts for share in shares_in(part, loaders)]


def size_of(batch: Any, loaders: Iterable[Loader]) -> int:
    """How many samples this rank has in a batch, which is its default weight."""
    shares = shares_in(batch, loaders)
    if not shares:
        raise _core.Error("this batch has not come from one of the Trainer's loaders")
    first = max(shares, key=lambda share: share.size > 0)
    if any(share.size * first.total != first.size * share.total for share in shares):
        warnings.warn(
            "allstep: the batches of the combined loaders split differently among the ranks, and "
            "one weight cannot fit both. Make their sizes multiples of the number of ranks, as "
            "drop_last=True does",
            stacklevel=2,
        )
    return first.size
