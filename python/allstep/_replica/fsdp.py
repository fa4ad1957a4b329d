"""A replica's parameters that fully_shard() has spread over the ranks.

FSDP2 moves the tensors. Each of its collectives is first asked for in a meeting of all ranks, so
that a rank can serve it while it is idle or elsewhere in the model.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from allstep import _core
from allstep._replica import fsdp_checks, fsdp_units
from allstep._replica.fsdp_gradients import ShardedGradients
from allstep._replica.fsdp_units import Gradients, Unit
from allstep._util import slabs


class Shard(NamedTuple):
    """The fields of the runtime's ParameterShard."""

    name: str
    local: Tensor
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    begin: int
    is_alias: bool
    is_replica: bool


def has_shards(module: nn.Module) -> bool:
    return bool(fsdp_units.states_in(module))


def _release(units: list[Unit]) -> None:
    for unit in units:
        unit.release()


def _weakly(method: Callable[..., None], *first: object) -> Callable[..., None]:
    """The module holds these, and must not keep a deleted replica alive."""
    weak = weakref.WeakMethod(method)

    def call(*others: object) -> None:
        if (alive := weak()) is not None:
            alive(*first, *others)

    return call


class ShardedModel:
    """The runtime's `ShardedParameters`, but for the calls that go to `gradients`.

    Collective. Once it is collected, FSDP2 works as it did before.
    """

    def __init__(self, group: _core.Group, module: nn.Module) -> None:
        self.states = [*fsdp_units.states_in(module).values()]
        self._group, self._module = group, module
        self._units = [unit for state in self.states for unit in Unit.all_of(state)]
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._request: Callable[[int], None] = lambda _: None
        self._unsummed: dict[int, Gradients] = {}
        self._factor = 1.0
        names = {number: name for name, number in reversed(self._named())}

        def name_of(parameter: Tensor) -> str:
            return names.get(self.find(parameter), "outside the model")  # type: ignore[arg-type]

        fsdp_checks.check_units(group, self._units, name_of)
        self._move_the_rest()
        for state in self.states:
            fsdp_units.start(state)
        self.end_passes()
        self._make_replicas_equal()
        self.gradients = ShardedGradients(group, self._units, [*map(name_of, self.parameters())])

    def attach(self, replica: _core.Replica) -> None:
        self._request = functools.partial(_core.Replica._request_shards, weakref.proxy(replica))
        for number, unit in enumerate(self._units):
            unit.intercept(
                _weakly(self._before_gather, number), _weakly(self._after_backward, number)
            )
        weakref.finalize(self, _release, self._units).atexit = False

    def _move_the_rest(self) -> None:
        """The module's own to() would also move shards that FSDP2 keeps in host memory."""
        numbers, device = self.numbers(), self._group.device
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            if id(tensor) not in numbers and tensor.device != device:
                tensor.data = tensor.data.to(device)

    def _make_replicas_equal(self) -> None:
        """A mesh with two dimensions has each shard several times."""
        for parameter in self.parameters():
            for axis, placement in enumerate(parameter.placements):
                local = parameter._local_tensor.detach()
                if placement.is_replicate() and local.numel() > 0:
                    dist.broadcast(local, group=parameter.device_mesh.get_group(axis), group_src=0)

    # ---- The parameters

    def parameters(self) -> list[Any]:
        return [parameter for unit in self._units for parameter in unit.sharded]

    def numbers(self) -> dict[int, tuple[int, Tensor]]:
        """By the id of either form of a parameter: its place in parameters(), and that form."""
        gathered = [parameter for unit in self._units for parameter in unit.gathered]
        self._numbers = {
            id(tensor): (number, tensor)
            for forms in (self.parameters(), gathered)
            for number, tensor in enumerate(forms)
            if tensor is not None
        }
        return self._numbers

    def find(self, tensor: object) -> int | None:
        found = self._numbers.get(id(tensor)) or self.numbers().get(id(tensor))
        return None if found is None else found[0]

    def _named(self) -> list[tuple[str, int]]:
        numbers, named = self.numbers(), self._module.named_parameters(remove_duplicate=False)
        return [(name, numbers[id(it)][0]) for name, it in named if id(it) in numbers]

    def named_parameters(self) -> list[tuple[str, Any]]:
        """As DTensors, also while the module holds gathered ones in their place."""
        parameters = self.parameters()
        return [(name, parameters[number]) for name, number in self._named()]

    def shards(self) -> list[Shard]:
        """The caller may write to them, so nothing stays gathered."""
        self.end_passes()
        shards, seen = [], set()
        for name, parameter in self.named_parameters():
            shape = parameter.shape
            slab = slabs.slab_of(shape, parameter.device_mesh, parameter.placements)
            assert slab is not None
            dim, start, _ = slab
            local, strides = parameter._local_tensor.detach(), slabs.strides_of(shape, dim)
            is_alias, is_replica = id(parameter) in seen, slabs.is_replica(parameter)
            place = tuple(shape), strides, start * strides[dim]
            shards.append(Shard(name, local.movedim(dim, 0), *place, is_alias, is_replica))
            seen.add(id(parameter))
        return shards

    def whole(self, name: str) -> Tensor:
        tensor: Tensor = dict(self.named_parameters())[name].detach().full_tensor()
        return tensor

    # ---- Requests
    #
    # Of different requests the highest goes first. That is the one of the rank which is furthest
    # behind, so that ranks whose passes differ fall into step again.

    def _before_gather(self, number: int, for_backward: bool) -> None:
        count = len(self._units)
        self._request(count + number if for_backward else 3 * count - 1 - number)

    def _request_sum(self, number: int) -> None:
        self._request(number)
        self.gradients.sum(number, self._unsummed.pop(number))

    @torch.no_grad()
    def serve(self, request: int) -> None:
        kind, number = divmod(request, len(self._units))
        if kind == 0:
            self.gradients.sum(number, {})
        else:
            self._units[number if kind == 1 else -1 - number].serve_gather()

    @torch.no_grad()
    def _after_backward(self, number: int, own: Gradients, *, is_last: bool = False) -> None:
        unit = self._units[number]
        is_due = is_last or unit.sums_after_each_backward or not self.gradients.is_in_step
        if is_due and self._factor == 1 and number not in self._unsummed:
            self._unsummed[number] = own
        else:
            unsummed = self._unsummed.setdefault(number, {})
            for place in [*own]:
                gradient = own.pop(place).to(unit.sum_type)
                if place in unsummed:
                    unsummed[place].add_(gradient, alpha=self._factor)
                else:
                    unsummed[place] = gradient.mul_(self._factor)
        if not self._unsummed[number]:
            del self._unsummed[number]
        elif is_due:
            self._request_sum(number)

    # ---- A step

    def begin_backward(self, factor: float) -> None:
        self._factor = factor

    def end_micro_batch(self, is_last: bool) -> None:
        # FSDP2 misses the gradient of a gathered parameter that is used outside its module.
        for number, unit in reversed([*enumerate(self._units)]):
            if (own := unit.take_gradients()) or number in self._unsummed:
                self._after_backward(number, own, is_last=is_last)
        self._factor = 1.0

    def end_passes(self) -> None:
        fsdp_units.end_passes(self.states, self._units)

    def find_not_finite(self) -> tuple[list[int], str]:
        self.end_passes()
        return self.gradients.find_not_finite()

    def commit_step(self, divisors: list[Tensor], ranks_with_samples: list[int]) -> list[Tensor]:
        self.end_passes()
        return self.gradients.commit_step(divisors, ranks_with_samples)

    def drop_step(self, clears_grad: bool) -> None:
        self._factor = 1.0
        self._unsummed.clear()
        for unit in self._units:
            unit.take_gradients()
        self.end_passes()
        self.gradients.drop_step(clears_grad)

    def open_step(self) -> None:
        self.gradients.open_step()

    def gradient_norm(self) -> Tensor:
        return self.gradients.norm()

    def divide_gradients(self, divisor: Tensor) -> None:
        self.gradients.divide(divisor)

    def before_update(self, updated: Iterable[Tensor]) -> None:
        if any(id(it) in self._numbers and not slabs.is_dtensor(it) for it in updated):
            raise _core.Error(
                "the optimizer has parameters that a forward pass had gathered, and not their "
                "shards, so it would train nothing: make it before running the model"
            )
        if not self.gradients.is_in_step:
            self.gradients.refuse_strays()
            self.end_passes()  # What a forward pass since the step has gathered would go stale.
