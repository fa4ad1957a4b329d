"""All that allstep needs of the internals of torch's DataLoader."""

import sys
import weakref
from types import FrameType
from typing import Any

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from allstep import _core

_MOST_FRAMES = 8


class AskingLoader:
    """The iterator of a torch DataLoader, at the moment when it asks its sampler for a batch."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.has_workers: bool = iterator._num_workers > 0
        self.collates_by_default: bool = iterator._collate_fn is data.default_collate

    @classmethod
    def find(cls) -> "AskingLoader | None":
        """torch's loader tells a sampler nothing, so only the calling frames show who asks."""
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_MOST_FRAMES):
            if frame is None:
                break
            if frame.f_code.co_name == "_next_index":
                owner = frame.f_locals.get("self")
                return cls(owner) if isinstance(owner, _BaseDataLoaderIter) else None
            frame = frame.f_back
        return None

    def reads(self, sampler: object) -> bool:
        return self._iterator._index_sampler is sampler

    def batches_again(self, sampler: object) -> bool:
        """Whether the loader takes the sampler's batches for single indices."""
        outer = self._iterator._index_sampler
        return isinstance(outer, data.BatchSampler) and outer.sampler is sampler

    def time_loading(self, cursor: _core.EpochIterator) -> None:
        """Tells `cursor` of the loop's waits for batches. Call it before report_deliveries()."""
        next_data = type(self._iterator)._next_data
        iterator = weakref.ref(self._iterator)  # The workers end with the last strong reference.

        def load() -> Any:
            cursor.begin_load()
            batch = next_data(iterator())
            cursor.end_load()
            return batch

        self._iterator._next_data = load

    def report_deliveries(self, cursor: _core.EpochIterator, batch: int, batches: int) -> None:
        """Advances `cursor` from `batch` as batches leave the loader, whose workers read ahead."""
        next_data = self._iterator._next_data
        is_kept = self._iterator._persistent_workers

        def deliver() -> Any:
            nonlocal batch
            try:
                delivered = next_data()
            except StopIteration:
                cursor.end()
                if is_kept:  # The loader keeps the iterator when the loop lets go of it.
                    cursor.close()
                raise
            batch += 1
            cursor.advance_to(batch, batch == batches)
            return delivered

        self._iterator._next_data = deliver


def plain_copy(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    """torch's own DataLoader with the attributes of a subclass's."""
    plain: data.DataLoader[Any] = object.__new__(data.DataLoader)
    vars(plain).update(vars(loader))
    return plain


def show_worker_the_inner_dataset() -> None:
    """Makes get_worker_info() give the user's data set, and not allstep's wrapper of it."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
