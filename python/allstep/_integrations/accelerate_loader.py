"""Accelerate's prepared loaders, and what they tell of the user's loop."""

import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import accelerate
import torch
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch import nn
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from allstep import _core
from allstep._data.batch import digest
from allstep._data.compare import may_differ
from allstep._integrations.adapted_loader import AdaptedLoader, FrameworkReader
from allstep._integrations.gathering import Scope, rows_in
from allstep._integrations.local_batch import LocalBatch, Pass, any_of
from allstep._util import rng

_KEPT_PASSES = 8
_END_OF_PASS = "the end of a loop over a prepared DataLoader, which the other ranks must run too"


@dataclass(eq=False)
class _OpenPass:
    batches: Pass = field(default_factory=list)
    kinds: dict[int | None, LocalBatch] = field(default_factory=dict)  # By split_among.
    with_grad: bool = False
    interrupts: tuple[LocalBatch | None, bool] = None, False  # The loop's state before it.
    is_complete: bool = False
    has_unused_batch: bool = False
    # Whether each batch has been followed by a backward() before the next one was drawn.
    is_in_lockstep: bool = True
    # Those of the passes that have ended since its latest batch, for which it may have been left.
    later_kinds: list[LocalBatch] = field(default_factory=list)

    def batches_in_use(self) -> list[LocalBatch]:
        own = self.batches[-1:] if self.is_in_lockstep else [*self.kinds.values()]
        return own if self.has_unused_batch else [*self.later_kinds, *own]


class Loop:
    """Counts the batches that prepared loaders hand to the user's loop, and its backward passes."""

    def __init__(self, group: _core.Group) -> None:
        self.trained: list[nn.Module] = []
        self._group = group
        self._open: list[_OpenPass] = []  # By their latest batch.
        self._ended: deque[Pass] = deque(maxlen=_KEPT_PASSES)
        self._kinds_with_grad: dict[int | None, LocalBatch] = {}
        self._latest: LocalBatch | None = None  # None once its pass has ended.
        self.is_told = False
        self._has_checked: set[str] = set()

    @property
    def scope(self) -> Scope:
        return self._latest or list(self._ended)

    def scope_of(self, rows: int) -> Scope:
        """Collective at a pass's last batch, which a loop may have left without asking for more."""
        last = self._open[-1] if self._open else None
        if not last or not last.is_complete or len(last.batches) == 1 or self.is_told:
            return self.scope
        is_other = self._group.any(rows != rows_in([last.batches]), label="gather")
        return self.scope if is_other else [last.batches]

    def is_evaluating(self) -> bool:
        return not (torch.is_grad_enabled() and any(model.training for model in self.trained))

    def hand_out(self, this: _OpenPass, batch: LocalBatch) -> None:
        if not this.batches:
            this.interrupts = self._latest, self.is_told
        this.batches.append(batch)
        this.later_kinds.clear()
        this.kinds[batch.split_among] = batch
        this.is_in_lockstep &= not this.has_unused_batch
        this.has_unused_batch, this.with_grad = True, torch.is_grad_enabled()
        if this.with_grad:
            self._kinds_with_grad[batch.split_among] = batch
        self._open = [*(other for other in self._open if other is not this), this]
        self._latest, self.is_told = batch, False

    def end(self, this: _OpenPass) -> None:
        if this not in self._open:
            return
        self._open.remove(this)
        if len(this.batches) == 1 and not this.is_complete:  # A peek, perhaps on one rank alone.
            self._latest, self.is_told = this.interrupts
            return
        self._ended.append(this.batches)
        for other in self._open if this.with_grad else ():
            other.later_kinds = [*{*other.later_kinds, *this.kinds.values()}]
        self._latest, self.is_told = None, False

    def tell(self, batch: LocalBatch) -> None:
        """For a loop that knows which batch it has in hand. It holds until the next is drawn."""
        self._latest, self.is_told = batch, True

    def forget(self) -> None:
        """What is gathered from now on has nothing to do with the batches so far."""
        self._ended.clear()
        self._latest, self.is_told = None, False

    def batch_in_training(self) -> LocalBatch:
        """A loop that is not in lockstep may have kept any batch that it was given."""
        if self._latest and (self.is_told or not torch.is_grad_enabled()):
            return self._latest
        batches = [it for each in self._open if each.with_grad for it in each.batches_in_use()]
        batches = batches or [*self._kinds_with_grad.values()] or [LocalBatch(1)]
        return any_of(batches, self._group.size)

    def note_backward(self) -> None:
        for each in self._open:
            each.has_unused_batch = False
        if not self.is_told:
            self._ended.clear()
            self._latest = self._open[-1].batches[-1] if self._open else None

    def refuse_unprepared_loader(self, action: str) -> None:
        """Collective, the first time that `action` comes while no prepared loader is being read."""
        if self._open or self._group.size == 1 or action in self._has_checked:
            return
        self._has_checked.add(action)
        own = [*_whole_data_sets_being_read()]
        ranks = _core.gather_each(self._group, own, label="loaders that are not prepared")
        if set(own).intersection(*ranks):
            raise _core.Error(
                f"{action} comes in a loop over a DataLoader that is not prepared, so every rank "
                "reads all of the same samples: write loader = accelerator.prepare(loader)"
            )


def _whole_data_sets_being_read() -> Iterator[tuple[int, int]]:
    """A length and a checksum for each. Only the garbage collector knows of torch's iterators."""
    for each in gc.get_objects():
        if not issubclass(type(each), _BaseDataLoaderIter) or not hasattr(each, "_num_yielded"):
            continue
        sampler = getattr(each._index_sampler, "sampler", each._index_sampler)
        is_whole = type(sampler) in (data.SequentialSampler, data.RandomSampler)
        is_whole = is_whole and each._num_yielded > 0
        if is_whole and not may_differ(each._dataset):
            with rng.kept_states():
                rng.seed_all(0)
                checksum = digest(each._dataset[0])
            yield len(sampler), checksum


class PreparedLoader(AdaptedLoader):
    _reader: FrameworkReader
    _is_accelerate_prepared = True
    use_stateful_dataloader = False  # Its state is saved with allstep's.
    end_of_dataloader = False
    remainder = -1
    _is_length_known = False

    def __init__(
        self, loop: Loop, reader: FrameworkReader, device: torch.device | None, non_blocking: bool
    ) -> None:
        super().__init__(reader)
        self._loop, self.device, self._non_blocking = loop, device, non_blocking

    @property
    def dataset(self) -> Any:  # type: ignore[override]
        # That function makes a loader of torch's from this one's parts, and offers no hook.
        if sys._getframe(1).f_code is accelerate.data_loader.skip_first_batches.__code__:
            raise _core.Error(
                "the function skip_first_batches() would give every rank all of the samples: call "
                "accelerator.skip_first_batches()"
            )
        return self._reader.loader.dataset

    def __len__(self) -> int:
        # A loop may count on it from now on. A progress bar does not.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self._is_length_known |= not caller.startswith(("tqdm", "rich"))
        return super().__len__()

    @property
    def total_batch_size(self) -> int | None:
        return self._reader.split.global_batch_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self._reader.tracker.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state, this, group = GradientState(), _OpenPass(), self._reader.source.group
        self.end_of_dataloader = False
        calls, is_quiet = None, False  # Whether the loop's earlier steps have made no collective.
        state._add_dataloader(self)
        try:
            with closing(self._reader.read(self._skipped)) as shares:
                for share, batch in shares:
                    calls = group._calls if calls is None else calls
                    local, is_quiet = self._reader.local_batch(share), group._calls == calls
                    # Such an evaluation needs no filler, which its counters would take for samples.
                    may_end = is_quiet and this.batches and not self._is_length_known
                    if local.is_filler and may_end and self._loop.is_evaluating():
                        continue
                    if self.device is not None:
                        batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                    self._loop.hand_out(this, local)
                    self.end_of_dataloader = this.is_complete = share.last
                    yield batch
            this.is_complete = True
            if is_quiet:  # Nothing else would notice that only one rank runs this loop.
                group.barrier(label=_END_OF_PASS)
        finally:
            self._loop.end(this)
            if state.initialized:
                state._remove_dataloader(self)
