"""The sampler, for a loop of the user's and for torch's own loader."""

import ctypes
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, Literal, SupportsIndex

import torch
from torch.utils.data import default_collate

from allstep import _core
from allstep._data import torch_loader
from allstep._util.arguments import require_group

_USAGE = "DistributedSampler(group, dataset, batch_size=GLOBAL)"
_LOADER = "DataLoader(dataset, batch_sampler=sampler, collate_fn=allstep.collate)"


def _whole_number(name: str, value: Any) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"the sampler's {name} must be a whole number, not {value!r}")
    return operator.index(value)


def _count_samples(dataset: Any) -> int:
    if isinstance(dataset, Sized) and getattr(dataset, "ndim", None) != 0:
        return len(dataset)
    if isinstance(dataset, SupportsIndex):
        return operator.index(dataset)
    raise TypeError(
        f"write {_USAGE}, with a data set that has a len() or with its number of samples, "
        f"not a {type(dataset).__name__}"
    )


def _numbers(name: str, values: Any, dtype: torch.dtype) -> torch.Tensor:
    try:
        numbers = torch.as_tensor(values, dtype=dtype, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the sampler's {name} must be a sequence of numbers: {error}") from None
    if numbers.ndim != 1:
        raise TypeError(
            f"the sampler's {name} must be a sequence of numbers, not of shape {[*numbers.shape]}"
        )
    return numbers


class DistributedSampler(_core.DistributedSampler):
    """Splits each global batch among the ranks, without padding or repeating a sample.

    It is the `batch_sampler` of torch's DataLoader, and `allstep.DataLoader` has one built in. Each
    pass is the next epoch, unless the one before was dropped early and fed no step. All ranks get
    the same number of batches, so a share may be empty: see `collate()`.

    Args:
        group: The ranks of the job.
        size: The data set, or its number of samples.
        batch_size: The size of the global batch.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order. Without it the order follows rank 0's `torch.manual_seed()`, making
            a sampler that shuffles is collective, and a resumed job takes the seed that was saved.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        min_batch: A last batch with fewer samples than this joins the one before.
        shares: Each rank's part of a batch, in any unit, as for cards of different memory. The
            global batches stay the same however they are split.
        costs: A number for each sample, such as its length. The ranks then split a batch's cost in
            place of its number of samples.
        balance: Whether the shares follow the ranks' measured speeds, up to twice what a rank began
            with.
        read_ahead: False says that the loop takes no batch ahead of its steps. Otherwise a sampler
            whose place is saved refuses a loop that seems to do so.
        **others: For scripts that were written for torch's sampler: `dataset` in place of `size`,
            and `num_replicas` and `rank` if they are the group's.
    """

    def __init__(
        self,
        group: _core.Group,
        size: int | Sized | None = None,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        min_batch: int = 1,
        shares: Sequence[float] | torch.Tensor | None = None,
        costs: Sequence[float] | torch.Tensor | None = None,
        balance: bool = False,
        read_ahead: Literal[False] | None = None,
        _micro_batch_size: int = 0,  # For allstep's loader, which cuts the shares.
        **others: Any,
    ) -> None:
        require_group(group, _USAGE)
        size = others.pop("dataset", None) if size is None else size
        for name, known in {"num_replicas": group.size, "rank": group.rank}.items():
            if others.get(name) in (None, known):
                others.pop(name, None)
        if "micro_batch_size" in others:
            raise TypeError(
                "torch's loader collates a share whole: give micro_batch_size to allstep.DataLoader"
            )
        if others:
            raise TypeError(
                f"write {_USAGE}: it does not take {', '.join(others)}, and the group says which "
                "ranks there are"
            )
        if read_ahead:
            raise TypeError(
                "a sampler cannot count the batches that a prefetcher holds: write "
                "allstep.DataLoader(..., read_ahead=prefetcher), which runs it"
            )
        self.batch_size = _whole_number("batch_size", batch_size)
        self.drop_last = bool(drop_last)
        # A job with --min-ranks compares its joiners by the data.
        is_dataset = hasattr(size, "__getitem__") and getattr(size, "ndim", None) != 0
        self._dataset: Any = size if is_dataset and group._is_elastic else None
        super().__init__(
            group,
            _count_samples(size),
            batch_size=self.batch_size,
            shuffle=bool(shuffle),
            seed=None if seed is None else _whole_number("seed", seed) % 2**64,
            drop_last=self.drop_last,
            min_batch=_whole_number("min_batch", min_batch),
            shares=[] if shares is None else _numbers("shares", shares, torch.float64).tolist(),
            costs=None if costs is None else _numbers("costs", costs, torch.float32),
            balance=bool(balance),
            check_read_ahead=read_ahead is None,
            micro_batch_size=_micro_batch_size,
        )

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return _ShareIterator(self)

    def epoch(self, epoch: int) -> list[list[int]]:
        """Lists the indices in this rank's share of each batch of an epoch that is not yet done.

        The list tells the sampler which shares the loop takes. A slice of it tells nothing.

        Args:
            epoch: The epoch's number, from 0.
        """
        return _Epoch(self, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the place in the data after the latest step. It is the same on all ranks."""
        return self._state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved place. Call it on every rank.

        Args:
            state: What `state_dict()` has returned.
        """
        if "position" in state:  # Release 0.1 saved the options beside it, with an unsigned seed.
            numbers = {name: ctypes.c_int64(value).value for name, value in state.items()}
            state = {"settings": numbers, "place": numbers}
        if "settings" not in state:
            raise _core.Error("this state was saved by a sampler or loader of another kind")
        self._restore(state)


class _Epoch(list[list[int]]):
    def __init__(self, sampler: DistributedSampler, epoch: int) -> None:
        super().__init__(sampler._list(epoch))
        self.sampler, self.start = sampler, sampler._tracker.start_of(epoch)
        self._is_iterated = False
        self._by_index: _core.EpochIterator | None = None

    def __iter__(self) -> Iterator[list[int]]:
        self._is_iterated = True  # From now on an index is a peek.
        return _ShareIterator(self.sampler, self)

    def __getitem__(self, index: Any) -> Any:
        share = super().__getitem__(index)
        if not self._is_iterated and not isinstance(index, slice):
            if self._by_index is None:
                self._by_index = _core.EpochIterator(self.sampler._tracker)
                self._by_index.begin_at(self.start)
            batch = self.start.batch + index % len(self) + 1
            self._by_index.advance_to(batch, batch == len(self.sampler))
        return share

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class _ShareIterator:
    """Begins with its first share, since torch's loader makes iterators that it never uses."""

    def __init__(self, sampler: DistributedSampler, listed: _Epoch | None = None) -> None:
        self._sampler, self._listed = sampler, listed
        self._cursor = _core.EpochIterator(sampler._tracker)
        self._shares: Iterator[list[int]] | None = None
        self._epoch = self._batch = 0  # The next one that is asked for.
        self._has_workers = self._needs_samples = False

    def __iter__(self) -> "_ShareIterator":
        return self

    def __next__(self) -> list[int]:
        if self._shares is None:
            self._shares = self._begin()
        share = next(self._shares, None)
        if share is None:
            if not self._has_workers:
                self._cursor.end()
            raise StopIteration
        if not share and self._needs_samples:
            raise _core.Error(
                "a batch has too few samples for all ranks, and torch's default collation "
                f"fails on this rank's empty share: write {_LOADER}, and call replica.skip() "
                "where it gives None"
            )
        self._batch += 1
        if not self._has_workers:
            self._cursor.advance_to(self._batch, self._batch == len(self._sampler))
        return share

    def _begin(self) -> Iterator[list[int]]:
        loader = torch_loader.AskingLoader.find()
        source = self._sampler if self._listed is None else self._listed
        if loader is not None and loader.batches_again(source):
            raise _core.Error(
                "allstep's DistributedSampler gives whole batches, so it is not a DataLoader's "
                f"sampler= with a batch_size: write {_USAGE} and {_LOADER}"
            )
        if self._listed is None:
            start = self._cursor.begin()
            shares = shares_from(self._sampler, start)
        else:
            start, shares = self._listed.start, iter(self._listed[:])
            self._cursor.begin_at(start)
        self._epoch, self._batch = start.epoch, start.batch
        if loader is not None and loader.reads(source):
            self._needs_samples, self._has_workers = loader.collates_by_default, loader.has_workers
            loader.time_loading(self._cursor)
            if loader.has_workers:
                loader.report_deliveries(self._cursor, start.batch, len(self._sampler))
        return shares

    # torchdata's StatefulDataLoader saves these as it asks for each batch, ahead of the loop.
    def state_dict(self) -> dict[str, Any]:
        state = self._sampler.state_dict()
        if self._shares is not None:
            epoch, batch = divmod(self._batch, max(len(self._sampler), 1))
            state["cursor"] = {"epoch": self._epoch + epoch, "batch": batch}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state)


def shares_from(sampler: DistributedSampler, cursor: _core.Cursor) -> Iterator[list[int]]:
    """This rank's shares of the rest of an epoch. Each is cut only when it is asked for."""
    if not cursor.at_end:
        order = sampler._order(cursor.epoch)
        for batch in range(cursor.batch, len(sampler)):
            yield sampler._share(order, batch)


def collate(samples: list[Any], function: Callable[[list[Any]], Any] = default_collate) -> Any:
    """A `collate_fn` for torch's DataLoader that gives None for an empty share.

    torch's own collation raises an error on one.

    Args:
        samples: The samples of this rank's share.
        function: What collates a share that is not empty. Set it with `functools.partial()`.
    """
    if callable(samples):
        raise TypeError("write collate_fn=functools.partial(allstep.collate, function=yours)")
    return function(samples) if len(samples) > 0 else None
