"""Turns figures that each rank has computed from its share into those of the global batch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from allstep import _core
from allstep._integrations.formulas import Formula, Term, evaluate, terms_of


@dataclass
class Figure:
    """A number from this rank's share. A mean without a formula counts by its `weight`."""

    value: Tensor
    weight: float
    reduction: str = "mean"
    formula: Formula | None = None
    details: Any = None  # For the ranks that lack this figure.
    samples: float = 0  # They are only added up.


class _Description(NamedTuple):
    """What a rank tells the others of one of its figures."""

    rank: int
    reduction: str
    kinds: list[str]  # The reductions of its formula's terms.
    is_computed: bool  # Whether the formula is more than one term.
    loss: int | None  # Which of the step's losses it is known to equal.
    details: Any
    samples: float


def join_figures(
    group: _core.Group, own: Mapping[str, Figure], losses: Sequence[_core.GlobalLoss] = ()
) -> dict[str, Figure]:
    """Collective. Each figure that any rank has, in float64.

    A mean that equals one of the step's `losses` on all ranks is that loss. The values stay on the
    device, and the host does not wait for them.
    """
    described = {key: [*_describe(group.rank, figure, losses)] for key, figure in own.items()}
    ranks = _core.gather_each(group, described, label="logged values")
    if not any(ranks):
        return {}
    holders = {
        key: [_Description(*it[key]) for it in ranks if key in it]
        for key in itertools.chain(*ranks)
    }
    # The figure that most steps log is their loss, and a CPU can tell that at once.
    values = {
        key: losses[its[0].loss].value
        for key, its in holders.items()
        if its[0].loss is not None and all(it.loss == its[0].loss for it in its)
    }
    if others := {key: its for key, its in holders.items() if key not in values}:
        values |= _join_values(group, own, losses, others)
    return {
        key: Figure(
            values[key], 1, its[0].reduction, None, its[0].details, sum(it.samples for it in its)
        )
        for key, its in holders.items()
    }


def _join_values(
    group: _core.Group,
    own: Mapping[str, Figure],
    losses: Sequence[_core.GlobalLoss],
    holders: Mapping[str, Sequence[_Description]],
) -> dict[str, Tensor]:
    table, computed = _Table(group), list[str]()
    terms: dict[str, list[int]] = {}
    matches: dict[str, list[int]] = {}
    for key, (first, *others) in holders.items():
        figure, reduction, kinds = own.get(key), first.reduction, first.kinds
        is_computed = first.is_computed
        has_formula = bool(kinds) and all(
            (it.kinds, it.is_computed) == (kinds, is_computed) for it in others
        )
        if has_formula and is_computed:
            computed.append(key)
        if figure is None:
            terms[key] = [table.add(0, kind, 0) for kind in (kinds if has_formula else [reduction])]
        else:
            its = terms_of(figure.formula) if has_formula else [Term(figure.value, reduction)]
            weight = figure.weight if reduction == "mean" else 1
            terms[key] = [
                table.add(term.value, term.reduction, weight if term.count is None else term.count)
                for term in its
            ]
        matches[key] = [
            table.add(figure.value == loss.own.to(figure.value), "min", 1)
            if figure
            else table.add(0, "min", 0)
            for loss in (losses if reduction == "mean" else ())
        ]
    joined = table.join()
    values = {key: joined[rows[0]] for key, rows in terms.items()}

    # A rank that lacks a figure lacks its formula too, so one that has it computes it for all.
    if computed:
        results = values[computed[0]].new_zeros(len(computed))
        for at, key in enumerate(computed):
            if group.rank == holders[key][0].rank:
                results[at] = evaluate(own[key].formula, (joined[row] for row in terms[key]))
        group.all_reduce(results, label="logged values")
        values |= zip(computed, results, strict=True)
    for key, rows in matches.items():
        for row, loss in zip(rows, losses, strict=False):
            values[key] = loss.value.where(joined[row] == 1, values[key])
    return values


def _describe(rank: int, figure: Figure, losses: Sequence[_core.GlobalLoss]) -> _Description:
    is_mean = figure.reduction == "mean"
    formula = figure.formula if is_mean else None
    kinds = [term.reduction for term in terms_of(formula)]
    on_host = losses if is_mean and figure.value.is_cpu else ()
    equal = [
        at
        for at, it in enumerate(on_host)
        if it.own.is_cpu and it.own.item() == figure.value.item()
    ]
    is_computed, loss = not isinstance(formula, Term), max(equal, default=None)
    return _Description(
        rank, figure.reduction, kinds, is_computed, loss, figure.details, figure.samples
    )


class _Table:
    """Reduces numbers over the ranks in one collective. One whose count is 0 is left out."""

    def __init__(self, group: _core.Group) -> None:
        self._group = group
        self._numbers: list[Tensor] = []
        self._reductions: list[str] = []

    def add(self, value: Tensor | float, reduction: str, count: Tensor | float) -> int:
        like: dict[str, Any] = {"dtype": torch.float64, "device": self._group.device}
        self._numbers += [
            each.detach().reshape(()).to(**like)
            if isinstance(each, Tensor)
            else torch.full((), each, **like)
            for each in (value, count)
        ]
        self._reductions.append(reduction)
        return len(self._reductions) - 1

    def join(self) -> list[Tensor]:
        own = torch.stack(self._numbers).view(-1, 2)
        values, counts = self._group.all_gather(own, label="logged values").unbind(2)
        counted = counts != 0
        sums = (values * counts).where(counted, 0).sum(0)
        results = {"sum": sums, "mean": sums / counts.sum(0)}
        if not results.keys() >= set(self._reductions):
            results["max"] = most = values.where(counted, -math.inf).amax(0)
            results["min"] = least = values.where(counted, math.inf).amin(0)
            results["sum unless equal"] = most.where(most == least, sums)
        return [results[reduction][at] for at, reduction in enumerate(self._reductions)]
