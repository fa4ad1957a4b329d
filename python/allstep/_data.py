import operator
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, SupportsIndex

import torch
from torch.utils.data import default_collate

from allstep import _core, _loaders
from allstep._arguments import require_group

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

    `size` is the data set, or its length. The sampler is a DataLoader's `batch_sampler`. Each pass
    is the next epoch, unless the one before was dropped early and fed no step. All ranks get the
    same number of batches, so a share may be empty: see `collate`.

    The batches stay the same however they are split. `shares` gives each rank's part, in any unit.
    With `costs`, one for each sample, these are parts of a batch's cost. `balance` moves them
    towards the ranks' measured speeds, up to twice what a rank began with.
    """

    _reached: "tuple[weakref.ref[_Reading], int, int] | None" = None
    _was_given_an_epoch = False
    _was_loaded = False

    def __init__(
        self,
        group: _core.Group,
        size: int | Sized | None = None,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        min_batch: int = 1,
        shares: Sequence[float] | torch.Tensor | None = None,
        costs: Sequence[float] | torch.Tensor | None = None,
        balance: bool = False,
        **others: Any,
    ) -> None:
        require_group(group, _USAGE)
        size = others.pop("dataset", None) if size is None else size
        for name, known in {"num_replicas": group.size, "rank": group.rank}.items():
            if others.get(name) in (None, known):
                others.pop(name, None)
        if others:
            raise TypeError(
                f"write {_USAGE}: it does not take {', '.join(others)}, and the group says which "
                "ranks there are"
            )
        self.batch_size = _whole_number("batch_size", batch_size)
        self.drop_last = bool(drop_last)
        self._order: dict[str, Any] = {
            "size": _count_samples(size),
            "batch_size": self.batch_size,
            "shuffle": bool(shuffle),
            "seed": _whole_number("seed", seed) % 2**64,
            "drop_last": self.drop_last,
            "min_batch": _whole_number("min_batch", min_batch),
        }
        super().__init__(
            group,
            **self._order,
            shares=[] if shares is None else _numbers("shares", shares, torch.float64).tolist(),
            costs=None if costs is None else _numbers("costs", costs, torch.float32),
            balance=bool(balance),
        )

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self)

    def seek(self, steps: int) -> None:
        """Leaves out the job's first batches."""
        super().seek(steps)
        self._reached = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, from which later ones count on."""
        super().set_epoch(epoch)
        self._reached, self._was_given_an_epoch = None, True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that a loader handed out. It is the same on all ranks."""
        position = self._next_position()
        if self._reached is not None:
            reading, first, taken = self._reached
            was_a_look = taken == 1 and reading() is None and position <= first
            position = position if was_a_look else first + taken
        return {"position": position, **self._order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "position" not in state:
            raise _core.Error("this state was saved by a sampler or loader of another kind")
        for name, value in self._order.items():
            if state[name] != value:
                raise _core.Error(
                    f"the sampler's {name} is {value}, but was {state[name]} when its state was "
                    "saved"
                )
        self.seek(state["position"])
        if self._was_given_an_epoch:
            self.set_epoch(self.first_epoch)
        self._was_loaded = True


class _Reading(_core.Reading):
    """Also lets the sampler know how far the latest pass has come."""

    def begin(self, sampler: Any, restored: bool) -> tuple[int, int]:
        begun = super().begin(sampler, restored)
        self._sampler, self._first, self._taken = sampler, begun[0], 0
        self._interrupted = sampler._reached
        return begun

    def take(self) -> None:
        super().take()
        self._taken += 1
        self._sampler._reached = (weakref.ref(self), self._first, self._taken)

    def end(self) -> None:
        super().end()
        self._taken = 0
        # An evaluation on the training data does not move the place of the training.
        outer = self._interrupted and self._interrupted[0]()
        if outer and outer._taken > 1:
            self._sampler._reached = self._interrupted


class _Pass:
    """It begins with its first batch: a DataLoader makes iterators that it never uses."""

    def __init__(self, sampler: DistributedSampler) -> None:
        self._sampler = sampler
        self._reading = _Reading(sampler)
        self._length: int | None = None
        self._first_position = 0
        self._given = 0
        self._restored = False
        self._reports = True
        self._needs_samples = False

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> list[int]:
        length = self._begin() if self._length is None else self._length
        if self._given == length:
            if self._reports:
                self._reading.end()
            raise StopIteration
        share = self._reading.share(self._given)
        if not share and self._needs_samples:
            raise _core.Error(
                "a batch has too few samples for all ranks, and torch's default collation "
                f"fails on this rank's empty share: write {_LOADER}, and call replica.skip() "
                "where it gives None"
            )
        self._given += 1
        if self._reports:
            self._reading.take()
        return share

    def _begin(self) -> int:
        loader = _loaders.asking_loader()
        if loader is not None and _loaders.batches_again(loader, self._sampler):
            raise _core.Error(
                "allstep's DistributedSampler gives whole batches, so it is not a DataLoader's "
                f"sampler= with a batch_size: write {_USAGE} and {_LOADER}"
            )
        self._first_position, self._length = self._reading.begin(self._sampler, self._restored)
        if loader is not None and loader._index_sampler is self._sampler:
            self._needs_samples = _loaders.collates_by_default(loader)
            if loader._num_workers > 0:
                _loaders.report_deliveries(loader, self._reading)
                self._reports = False
        return self._length

    def hand_over(self) -> tuple[int, _core.Reading]:
        """Begins, for a loader that reports its deliveries itself. Returns the position too."""
        self._begin()
        self._reports = False
        return self._first_position, self._reading

    # With these two a StatefulDataLoader resumes in the right epoch, and skips no batch twice.
    def state_dict(self) -> dict[str, Any]:
        if self._length is None:
            return {"position": self._sampler._next_position(), "finished": False}
        if self._length == 0:
            return {"position": self._sampler._next_position(), "finished": True}
        position = self._first_position + self._given
        return {"position": position, "finished": self._given == self._length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = True
        was_loaded, self._sampler._was_loaded = self._sampler._was_loaded, False
        if state["position"] == self._sampler._next_position() and not was_loaded:
            return  # The sampler is tracked too.
        self._sampler.seek(state["position"])
        if state["finished"]:
            self._length, self._reports = 0, False


def collate(samples: list[Any], function: Callable[[list[Any]], Any] = default_collate) -> Any:
    """A DataLoader's `collate_fn` that gives None for an empty share, on which others raise."""
    if callable(samples):
        raise TypeError("write collate_fn=functools.partial(allstep.collate, function=yours)")
    return function(samples) if len(samples) > 0 else None
