"""Turns figures that each rank has computed from its share into those of the global batch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from allstep import _core
from allstep._integrations.formulas import Formula, Term, evaluate, terms_of
from allstep._integrations.global_loss import GlobalLoss


@dataclass
class Figure:
    """A number from this rank's share. A mean without a formula counts by its `weight`."""

    value: Tensor
    weight: float
    reduction: str = "mean"
    formula: Formula | None = None
    details: Any = None  # For the ranks that lack this figure.
    samples: float = 0  # They are only added up.


def join_figures(
    group: _core.Group, own: Mapping[str, Figure], losses: Sequence[GlobalLoss] = ()
) -> dict[str, Figure]:
    """Collective. Each figure that any rank has, in float64.

    A mean that equals one of the step's `losses` on all ranks is that loss. The values stay on the
    device, and the host does not wait for them.
    """
    described = {key: _describe(figure) for key, figure in own.items()}
    ranks = _core.gather_each(group, described, label="logged values")
    holders = {key: [it[key] for it in ranks if key in it] for key in itertools.chain(*ranks)}
    if not holders:
        return {}
    table, computed = _Table(group), list[str]()
    terms: dict[str, list[int]] = {}
    matches: dict[str, list[int]] = {}
    for key, ((reduction, kinds, is_computed, *_), *others) in holders.items():
        figure = own.get(key)
        has_formula = bool(kinds) and all(it[1:3] == (kinds, is_computed) for it in others)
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
            if group.rank == next(rank for rank, it in enumerate(ranks) if key in it):
                results[at] = evaluate(own[key].formula, (joined[row] for row in terms[key]))
        group.all_reduce(results, label="logged values")
        values |= zip(computed, results, strict=True)
    for key, rows in matches.items():
        for row, loss in zip(rows, losses, strict=False):
            values[key] = loss.value.where(joined[row] == 1, values[key])
    return {
        key: Figure(values[key], 1, its[0][0], None, its[0][3], sum(it[4] for it in its))
        for key, its in holders.items()
    }


def _describe(figure: Figure) -> tuple[Any, ...]:
    formula = figure.formula if figure.reduction == "mean" else None
    kinds = [term.reduction for term in terms_of(formula)]
    return figure.reduction, kinds, not isinstance(formula, Term), figure.details, figure.samples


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
