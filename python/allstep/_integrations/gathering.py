"""Joins what the ranks have made of their batches, so that it covers each sample once, in order.

Within a step the values are taken to be of its batch. After a loop they are taken to be of its
samples if each rank has one row for each sample that it was given.
"""

import copy
import itertools
import pickle
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from allstep import _core
from allstep._integrations.local_batch import FULL_BATCHES, LocalBatch, Pass

# A step's batch, or the passes that have just ended, the latest last.
Scope = LocalBatch | Sequence[Pass]


def rows_in(passes: Sequence[Pass]) -> int:
    return sum(batch.rows for batch in itertools.chain(*passes))


def has_filler(passes: Sequence[Pass]) -> bool:
    return any(batch.is_filler for batch in itertools.chain(*passes))


def counts_a_filler(what: str, remedy: str) -> _core.Error:
    return _core.Error(
        f"{what} may count samples twice. Each rank has only its own samples, but the loop's last "
        "batch had too few for all ranks, so some ran another's share as a filler, which cannot be "
        f"taken out now. {remedy}. Or: {FULL_BATCHES}"
    )


class Gathering:
    """`unrelated` tells the user how to join values that have nothing to do with the samples."""

    def __init__(self, group: _core.Group, scope: Scope, unrelated: str) -> None:
        self._group, self._scope = group, scope
        self._remedy = (
            "Gather within the step, or keep one row for each sample. For values that do not "
            f"depend on the samples, {unrelated}"
        )
        if isinstance(scope, LocalBatch):
            scope.require_known("a gather")

    def tensor(
        self, tensor: Tensor, *, with_grad: bool = False, full_rows: int | None = None
    ) -> tuple[Tensor, list[int]]:
        """Collective. The rows of all ranks, and how many each rank that counts has given.

        `full_rows` rows on all ranks stand for a full batch, and are cut to a short one.
        """
        rows, scope = tensor if tensor.ndim else tensor[None], self._scope
        samples = scope.samples if isinstance(scope, LocalBatch) else None
        ranks = _core.gather_each(self._group, (tuple(rows.shape), samples), label="gather")
        shapes = [shape for shape, _ in ranks]
        counts = [0 if samples == 0 else shape[0] for shape, samples in ranks]
        if samples is not None and all(shape[0] == full_rows for shape in shapes):
            counts = [samples for _, samples in ranks]
        given = [shape for shape, count in zip(shapes, counts, strict=True) if count]
        if len({shape[1:] for shape in given}) > 1:
            raise _core.Error(
                f"the ranks' tensors have the shapes {', '.join(map(str, shapes))}: pad them to "
                "the same size in all dimensions but the first before gathering them"
            )
        rest, own = (given or shapes)[0][1:], counts[self._group.rank]
        rows = rows[:own].reshape(own, *rest)
        if with_grad:
            joined, _ = _core.gather_with_grad(self._group, rows.to(self._group.device))
        else:
            padded = rows.new_zeros(max(counts), *rest)
            padded[:own] = rows.detach()
            parts = zip(self._group.all_gather(padded, label="gather"), counts, strict=True)
            joined = torch.cat([part[:count] for part, count in parts])
        if not isinstance(scope, LocalBatch):
            order = self._sample_order(scope, counts)
            if order is not None:
                joined = joined[order.to(joined.device)]
            elif any(counts) and self._any_filler(scope) and not _is_one_figure(joined, counts):
                raise counts_a_filler("this gather", self._remedy)
        return joined, [count for count, (_, n) in zip(counts, ranks, strict=True) if n != 0]

    def objects(self, own: Any) -> list[Any]:
        """Collective. The items of all ranks' lists."""
        scope = self._scope
        if isinstance(scope, LocalBatch):
            return self._objects_of_step(list(own), scope)
        parts = gather_pickled(self._group, list(own))
        joined = [*itertools.chain(*parts)]
        order = self._sample_order(scope, [*map(len, parts)])
        if order is None and joined and self._any_filler(scope):
            raise counts_a_filler("this gather", self._remedy)
        return joined if order is None else [joined[at] for at in order.tolist()]

    def _objects_of_step(self, own: list[Any], batch: LocalBatch) -> list[Any]:
        """A filler's items go if there is one for each row, or if they are another rank's too."""
        ranks = gather_pickled(self._group, (own, batch))
        counted = [
            pickle.dumps(items) for items, it in ranks if batch.split_among and not it.is_filler
        ]
        return [
            item
            for items, it in ranks
            if not (it.is_filler and (len(items) == it.rows or pickle.dumps(items) in counted))
            for item in items
        ]

    def sum(self, tensor: Tensor) -> Tensor:
        """Collective."""
        scope = self._scope
        if isinstance(scope, LocalBatch):
            return self._add_up(torch.zeros_like(tensor) if scope.is_filler else tensor.clone())
        if self._group.any(has_filler(scope[-1:]) and bool(tensor.any())):
            raise counts_a_filler("this sum", self._remedy)
        return self._add_up(tensor.clone())

    def mean(self, tensor: Tensor) -> Tensor:
        """Collective. Each rank counts by its samples."""
        scope = self._scope
        if isinstance(scope, LocalBatch):
            weight = scope.samples
        else:
            weight = rows_in(scope[-1:]) if scope else 1
        weights = _core.gather_each(self._group, weight, label="reduce")
        if len(set(weights)) == 1:
            return self._add_up(tensor.clone()) / len(weights)
        own = tensor if weight else torch.zeros_like(tensor)
        return self._add_up(own * (weight / sum(weights)))

    def _add_up(self, own: Tensor) -> Tensor:
        self._group.all_reduce(own.detach(), label="reduce")
        return own

    def _any_filler(self, passes: Sequence[Pass]) -> bool:
        return self._group.any(has_filler(passes[-1:]), label="gather")

    def _sample_order(self, passes: Sequence[Pass], counts: list[int]) -> Tensor | None:
        """Collective. Which of the gathered rows are the samples, if they are those of a loop."""
        loops = [[each] for each in reversed(passes)] + [list(passes)]
        totals = _core.gather_each(self._group, [*map(rows_in, loops)], label="gather")
        found = (
            loop
            for loop, *rows in zip(loops, *totals, strict=False)
            if rows == counts and any(rows)
        )
        if (loop := next(found, None)) is None:
            return None
        own = [
            (number << 32 | at, batch.rows, batch.is_filler)
            for number, batches in enumerate(loop)
            for at, batch in enumerate(batches)
        ]
        table = torch.tensor(own, dtype=torch.int64, device="cpu").view(-1, 3)
        table = torch.cat(_core.gather_each(self._group, table, label="gather"))
        batches, _, is_filler = table.repeat_interleave(table[:, 1], 0).unbind(1)
        order = batches.argsort(stable=True)
        return order[is_filler[order] == 0]


def _is_one_figure(joined: Tensor, counts: list[int]) -> bool:
    """Whether all ranks have the same figures, such as a mean of global losses."""
    first, *others = torch.split(joined, counts)
    return joined.is_floating_point() and all(map(first.equal, others))


def gather_pickled(group: _core.Group, own: Any) -> list[Any]:
    parts = [own] * group.size
    if group.size > 1:
        dist.all_gather_object(parts, own)
    return parts


def concatenate(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    """Makes one batch of several with `rows` samples each. Raises ValueError if that is unclear."""
    first = parts[0]
    if len(parts) == 1 or all(part is None for part in parts):
        return first
    if any(type(part) is not type(first) for part in parts):
        raise ValueError
    if isinstance(first, Tensor | np.ndarray):
        if [part.shape for part in parts] != [(count, *first.shape[1:]) for count in rows]:
            raise ValueError
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
        joined = copy.copy(first)
        for key in first:
            joined[key] = concatenate([part[key] for part in parts], rows)
        return joined
    if not isinstance(first, list | tuple):
        raise ValueError
    # An item for each sample may be as long as a share, so only arrays make a list one of fields.
    has_samples = [*map(len, parts)] == [*rows]
    has_arrays = all(isinstance(item, Tensor | np.ndarray) for item in first)
    if has_samples and isinstance(first, list) and not has_arrays:
        return [*itertools.chain(*parts)]
    try:
        fields = [concatenate(field, rows) for field in zip(*parts, strict=True)]
    except ValueError:
        if not has_samples:
            raise
        return type(first)(itertools.chain(*parts))
    return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
