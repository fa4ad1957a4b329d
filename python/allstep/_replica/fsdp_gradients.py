"""The gradients of sharded parameters, from their sum over the ranks to `.grad`."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from allstep import _core
from allstep._replica import fsdp_checks
from allstep._replica.fsdp_units import Gradients, Unit
from allstep._util import slabs


@dataclass
class _Sum:
    """Stands in for a parameter, so that FSDP2 adds a step's gradient up outside `.grad`."""

    grad: Any = None


def _norms(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))


def _remove(hooks: dict[int, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


class ShardedGradients:
    """A parameter's number is its place among those of all `units`, and in `names`."""

    def __init__(self, group: _core.Group, units: list[Unit], names: list[str]) -> None:
        self.checks_finite = True
        self._group, self._units, self._names = group, units, names
        self._firsts = [0, *accumulate(map(len, units))]
        self._sums: list[_Sum] | None = None
        # The norms of this rank's own gradients in the step, with the numbers of their parameters.
        self._own_norms: list[tuple[list[int], Tensor]] = []
        # The parameters whose `.grad` a backward outside the replica's steps has added to.
        self._strays: set[int] = set()
        self._hooks: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._hooks).atexit = False

    @property
    def is_in_step(self) -> bool:
        return self._sums is not None

    def _parameters(self) -> list[Any]:
        return [parameter for unit in self._units for parameter in unit.sharded]

    def open_step(self) -> None:
        self._sums = [_Sum() for _ in self._names]
        self._own_norms = []
        for name, parameter in zip(self._names, self._parameters(), strict=True):
            if parameter.requires_grad and id(parameter) not in self._hooks:
                self._hooks[id(parameter)] = parameter.register_hook(
                    lambda _, name=name: fsdp_checks.refuse_direct_use(f"parameter {name}")
                )

    def sum(self, number: int, own: Gradients) -> None:
        """Collective. Sums the gradients of a unit, for each parameter that any rank has one of."""
        unit, first = self._units[number], self._firsts[number]
        used = torch.tensor(
            [place in own for place in range(len(unit))], dtype=torch.uint8, device="cpu"
        )
        self._group.all_reduce(used, "max", label="used parameters of a sharded module")
        places = [place for place, is_used in enumerate(used.tolist()) if is_used]
        if self._sums is None:
            self._strays.update(first + place for place in places)
            unit.sum_gradients(places, own, unit.sharded)
            return
        if own and self.checks_finite:
            self._own_norms.append(([first + place for place in own], _norms([*own.values()])))
        unit.sum_gradients(places, own, self._sums[first : first + len(unit)])

    def _summed(self) -> dict[int, Tensor]:
        """This rank's shards of the step's gradients."""
        sums = enumerate(self._sums or ())
        return {number: it.grad._local_tensor for number, it in sums if it.grad is not None}

    def find_not_finite(self) -> tuple[list[int], str]:
        """The sums decide. They mix all ranks' gradients, so those say who is to blame."""
        in_sums = self._first_not_finite(self._summed())
        if not self._group.any(in_sums is not None, label="finite gradients"):
            return [], ""
        in_own = next(
            (
                number
                for numbers, norms in self._own_norms
                for number, is_finite in zip(numbers, norms.cpu().isfinite().tolist(), strict=True)
                if not is_finite
            ),
            None,
        )
        # If each rank's own are finite, then only their sum has overflowed.
        for found in zip(*_core.gather_each(self._group, (in_own, in_sums)), strict=True):
            if ranks := [rank for rank, number in enumerate(found) if number is not None]:
                break
        return ranks, self._names[found[ranks[0]]]

    @staticmethod
    def _first_not_finite(shards: dict[int, Tensor]) -> int | None:
        if not shards or _norms([*shards.values()]).sum().isfinite():
            return None
        # A norm can overflow although all elements are finite.
        return next((number for number, it in shards.items() if not it.isfinite().all()), None)

    @torch.no_grad()
    def commit_step(self, divisors: list[Tensor], ranks_with_samples: list[int]) -> list[Tensor]:
        if ranks_with_samples and self._group.size > 1:
            self._follow_zero_grad(ranks_with_samples)
        self.refuse_strays()
        summed = self._summed()
        for divisor in divisors:
            _divide(summed.values(), divisor)
        assert self._sums is not None
        parameters = self._parameters()
        for number, shard in summed.items():
            if (earlier := parameters[number].grad) is not None:
                shard.add_(earlier._local_tensor)
            parameters[number].grad = self._sums[number].grad
        self._sums = None
        return [parameters[number] for number in summed]

    def _follow_zero_grad(self, ranks_with_samples: list[int]) -> None:
        """A rank without samples may well have left out zero_grad() along with forward.

        The others' shards cannot show that by being zero, as they may be so anyway, or be empty.
        What shows it is that they have been written to more often.
        """
        parameters = self._parameters()
        writes = [-1 if it.grad is None else it.grad._version for it in parameters]
        of_ranks = self._group.all_gather(torch.tensor(writes, device="cpu"), label="zero_grad()")
        wanted = of_ranks[ranks_with_samples[0]]
        differing = of_ranks.ne(wanted).any(0).nonzero().flatten().tolist()
        for number in differing if self._group.rank not in ranks_with_samples else ():
            parameter = parameters[number]
            if wanted[number] < 0:
                parameter.grad = None
            elif parameter.grad is not None and writes[number] < wanted[number]:
                parameter.grad._local_tensor.zero_()
        if differing and (name := self._first_with_values(differing)):
            raise _core.Error(
                f"the ranks have changed the gradient of {name} in different ways since the last "
                "step, and each has only a shard of it: all ranks must call zero_grad() or edit it"
            )

    def _first_with_values(self, numbers: Iterable[int]) -> str | None:
        """Collective. The name of the first parameter whose `.grad` is not zero on some rank."""
        grads, none = [it.grad for it in self._parameters()], len(self._names)
        kept = (it for it in numbers if grads[it] is not None and grads[it]._local_tensor.any())
        first = torch.tensor(min(kept, default=none), device="cpu")
        self._group.all_reduce(first, "min", label="gradients of earlier steps")
        return self._names[first] if first < none else None

    def refuse_strays(self) -> None:
        """Collective if another backward has reached the model. Its gradients must be gone."""
        if self._strays and (name := self._first_with_values(self._strays)):
            raise _core.Error(
                f"the gradient of {name} comes from a backward that is not its replica's, so the "
                "ranks' losses were added up without their weights: call the backward() of its own "
                "replica, and zero_grad() after any other"
            )
        self._strays.clear()

    def drop_step(self, clears_grad: bool) -> None:
        self._sums = None
        for parameter in self._parameters() if clears_grad else ():
            parameter.grad = None

    @torch.no_grad()
    def norm(self) -> Tensor:
        self.refuse_strays()
        counted = [it for it in self._parameters() if not slabs.is_replica(it)]
        shards = [it.grad._local_tensor for it in counted if it.grad is not None]
        squares = torch.zeros((), dtype=torch.float64, device=self._group.device)
        if shards:
            squares += _norms(shards, torch.float64).square().sum().to(squares.device)
        self._group.all_reduce(squares, label="gradient norm")
        return squares.sqrt_()

    @torch.no_grad()
    def divide(self, divisor: Tensor) -> None:
        _divide(
            (it.grad._local_tensor for it in self._parameters() if it.grad is not None), divisor
        )


def _divide(shards: Iterable[Tensor], divisor: Tensor) -> None:
    if listed := [*shards]:
        torch._foreach_div_(listed, divisor.to(listed[0].device))
