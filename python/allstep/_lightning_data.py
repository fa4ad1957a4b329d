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
from allstep._adapted_loader import AdaptedLoader, FrameworkReader, RanksOwnReader, for_one_process
from allstep._bridge import Bridge
from allstep._fetching import Share
from allstep._reader import Place

T = TypeVar("T")


class NoBatch:
    """Stands for a batch where there is no filler. Lightning would leave the step out for None."""


@dataclass
class _Delivery:
    batch: Any
    share: Share
    place: Place


class _Reader(FrameworkReader):
    def _announce(self, epoch: int) -> None:
        """Lightning does."""

    # Lightning never asks for a batch beyond len(), at which a sampler may draw once more.
    def _with_last(self, items: Iterator[T], done: int) -> Iterator[tuple[T, bool]]:
        try:
            length = len(self)
        except (TypeError, NotImplementedError):
            return super()._with_last(items, done)
        return zip(items, (number == length for number in itertools.count(done + 1)), strict=False)


class Loader(AdaptedLoader):
    def __init__(
        self, trainer: Trainer, bridge: Bridge, reader: FrameworkReader | RanksOwnReader
    ) -> None:
        super().__init__(bridge, reader)
        self._progress = trainer.fit_loop.epoch_loop.batch_progress
        self._deliveries: deque[_Delivery] = deque(maxlen=4)  # Lightning may read one ahead.
        self._used_until: Place | None = None

    def _deliver(self, share: Share, batch: Any) -> Any:
        if batch is None:
            share, batch = Share(0, share.total), NoBatch()
        self._deliveries.append(_Delivery(batch, share, self._reader.place))
        return batch

    def claim(self, batch: Any) -> Share | None:
        """The batch's share, if it is from this loader. It then counts as used."""
        if not any(delivery.batch is batch for delivery in self._deliveries):
            return None
        while (delivery := self._deliveries.popleft()).batch is not batch:
            pass
        self._used_until = delivery.place
        return delivery.share

    def skip_in_next_pass(self, batches: int) -> None:
        ranks = {"key": 0, "generators": {}, "ranks": self._bridge.group.size}
        start = ranks if isinstance(self._reader, RanksOwnReader) else None
        self._reader.resumed = Place(self._reader.epoch, batches, start=start)

    def state_dict(self) -> dict[str, Any]:
        is_over = self._progress.is_last_batch and self._used_until is not None
        return self._reader.state_dict(Place(self._reader.epoch) if is_over else self._used_until)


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
    return Loader(trainer, bridge, _Reader(bridge, loader))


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
    """The default weight."""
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
