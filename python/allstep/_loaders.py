"""All that allstep needs of the internals of torch's DataLoader, which tells a sampler nothing."""

import sys
import weakref
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from allstep import _core

_DEEPEST = 8


def asking_loader() -> Any:
    """The iterator of the DataLoader that is asking for a batch's indices, or None."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_code.co_name == "_next_index":
            owner = frame.f_locals.get("self")
            return owner if isinstance(owner, _BaseDataLoaderIter) else None
        frame = frame.f_back
    return None


def batches_again(loader: Any, sampler: object) -> bool:
    """Whether the loader takes the sampler's batches for single indices."""
    outer = loader._index_sampler
    return isinstance(outer, BatchSampler) and outer.sampler is sampler


def collates_by_default(loader: Any) -> bool:
    return loader._collate_fn is default_collate


def report_deliveries(loader: Any, reading: _core.Reading) -> None:
    """Tells `reading` of each batch as it leaves a loader whose workers read ahead."""
    next_data = type(loader)._next_data
    reference = weakref.ref(loader)  # The workers end when the last strong one goes.

    def deliver() -> Any:
        try:
            batch = next_data(reference())
        except StopIteration:
            reading.end()
            raise
        reading.take()
        return batch

    loader._next_data = deliver
