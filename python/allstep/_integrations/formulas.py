"""Notes how a step computes its figures from reductions over the samples.

An evaluation has no graph from which to read what a figure is the mean over, and a logged tensor
has been detached from its own.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_COPIES = {"clone", "detach", "squeeze", "float", "double", "to", "cpu", "mean", "sum"}
_TO_AND_FROM_NUMBERS = {"item", "__float__", "tensor", "as_tensor"}
_REDUCTIONS = {"mean", "sum", "max", "min"}
_COUNTING = {"item", "__int__", "__float__", "__len__", "numel", "size"}
_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "truediv", "stack", "sum"}
_MOST_TRACKED = 256


@dataclass(eq=False)
class Term:
    value: Tensor
    # Beside those of a logged value: "sum unless equal", for a sum that may be over parameters.
    reduction: str = "mean"
    count: Tensor | float | None = None  # None stands for the figure's weight.


@dataclass(eq=False)
class _Call:
    function: Callable[..., Any]
    arguments: list[Any]  # Some are formulas.
    structure: pytree.TreeSpec
    size: int  # Its calls, where a part counts as often as it is used.


Formula = Term | _Call


def terms_of(formula: Any) -> Iterator[Term]:
    if isinstance(formula, Term):
        yield formula
    for argument in formula.arguments if isinstance(formula, _Call) else ():
        yield from terms_of(argument)


def evaluate(formula: Any, values: Iterator[Tensor]) -> Any:
    """With other values for its terms_of()."""
    if not isinstance(formula, _Call):
        return next(values).clone() if isinstance(formula, Term) else formula
    arguments = [evaluate(argument, values) for argument in formula.arguments]
    positional, named = pytree.tree_unflatten(arguments, formula.structure)
    return formula.function(*positional, **named)


def _operator(function: Any) -> str:
    """The same for a method and for its reflected and in-place forms, as "mul" for `2 * x`."""
    name: str = getattr(function, "__name__", "")
    return name[3:-2] if name.startswith(("__r", "__i")) else name.strip("_")


def _is_sum(formula: Any) -> bool:
    if not isinstance(formula, _Call):
        return isinstance(formula, Term) and formula.reduction.startswith("sum")
    parts = [each for each in formula.arguments if isinstance(each, Formula)]
    # A factor that is a tensor is a term without a count.
    parts = [it for it in parts if not (isinstance(it, Term) and it.count is None)]
    return _operator(formula.function) in _LINEAR and all(map(_is_sum, parts))


def _count_of_loss(function: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensor | float:
    if function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
        counted = args[1] != kwargs["ignore_index"]
        if kwargs["weight"] is not None:
            counted = kwargs["weight"][args[1] * counted] * counted
        return torch.sum(counted)
    if function is F.ctc_loss:
        return float(args[0].shape[1] if args[0].ndim == 3 else 1)
    return float(len(args[0]) if kwargs["reduction"] == "batchmean" else args[0].numel())


class Formulas(TorchFunctionMode):
    """While it is entered, it notes how single numbers come from reductions."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        # By id. An entry keeps its object alive, so that the id is not used again.
        self._known: dict[int, tuple[Any, Formula]] = {}
        # The plain numbers that the step has counted. Any other is a constant.
        self._counts: set[float] = {rows}

    def of(self, value: Any) -> Formula | None:
        return self._known.get(id(value), (None, None))[1]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling() or not args:
            return result
        if type(result) in (int, float) and getattr(function, "__name__", "") in _COUNTING:
            self._counts.add(result)
        is_number = result.ndim == 0 if type(result) is Tensor else type(result) is float
        if is_number or function is torch.stack:
            has_room = len(self._known) < _MOST_TRACKED
            if has_room and (formula := self._formula(function, args, kwargs, result)):
                self._known[id(result)] = result, formula
            else:
                self._known.pop(id(result), None)  # It may have been changed in place.
        return result

    def _formula(self, function: Any, args: Any, kwargs: Any, result: Any) -> Formula | None:
        name, first = getattr(function, "__name__", ""), args[0]
        known = self.of(first)
        if name in _TO_AND_FROM_NUMBERS or (name in _COPIES and known and first.ndim == 0):
            return known
        if not isinstance(result, Tensor):
            return None
        is_loss = getattr(function, "__module__", "") == F.__name__ and "reduction" in kwargs
        if is_loss or (name in _REDUCTIONS and not known and first.ndim > 0):
            return self._reduced(function, args, kwargs, result.detach().clone(), is_loss)
        is_division = _operator(function) in ("div", "truediv") and not name.startswith("__r")
        has_sum = is_division and len(args) == 2 and any(map(_is_sum, terms_of(known)))
        if has_sum and (isinstance(args[1], Tensor) or args[1] in self._counts):
            return Term(result.detach().clone(), "mean", args[1]) if _is_sum(known) else None
        return self._call(function, args, kwargs)

    def _reduced(self, function: Any, args: Any, kwargs: Any, value: Tensor, is_loss: bool) -> Term:
        first = args[0]
        if is_loss and kwargs["reduction"] != "sum":
            return Term(value, "mean", _count_of_loss(function, args, kwargs))
        if function.__name__ == "mean":
            return Term(value, "mean", float(first.numel()))
        if function.__name__ in ("max", "min"):
            return Term(value, function.__name__, 1.0)
        self._counts.update(itertools.accumulate(first.shape, operator.mul))
        counts_rows = not value.is_floating_point() and len(first) == self._rows
        return Term(value, "sum" if is_loss or counts_rows else "sum unless equal", 1.0)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Formula | None:
        given, structure = pytree.tree_flatten((args, kwargs))
        arguments: list[Any] = [self.of(each) or each for each in given]
        others = [at for at, each in enumerate(arguments) if isinstance(each, Tensor)]
        if all(each is it for each, it in zip(arguments, given, strict=True)):
            return None
        if any(arguments[at].ndim > 0 for at in others) or (
            others[:1] == [0] and function.__name__.endswith("_")  # Its old value is gone.
        ):
            return None
        for at in others:
            arguments[at] = Term(arguments[at].detach().clone())
        # An iteration that uses its result twice would double the formula in each round.
        size = 1 + sum(each.size for each in arguments if isinstance(each, _Call))
        return _Call(function, arguments, structure, size) if size <= _MOST_TRACKED else None
