"""The state of Python objects and functions, as the C++ side asks for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._checkpoint import dtensors, large_tensors, state_dicts
from allstep._checkpoint.module_state import ExtraState, LateBuffers
from allstep._optim.optimizers import Optimizer
from allstep._util import slabs

Restore = Callable[[Any], object]
Regroup = Callable[[list[Any]], Any]


class Taken(NamedTuple):
    """The fields of TrackedValue::Taken."""

    state: Any
    trained: Any
    compared: Any
    shards: list[dtensors.Shard] = []  # noqa: RUF012
    unsharded: list[tuple[str, Tensor]] = []  # noqa: RUF012


@dataclass
class Tracked:
    take: Callable[[], Taken]
    restore: Restore
    regroup: Regroup | None = None
    decode: Callable[[Any], Any] = lambda saved: saved
    # With --min-ranks: gives what can change outside an update, and takes a copy of it back.
    volatile: tuple[Callable[[], Any], Restore] | None = None
    # The state's tensors as they are now, by path, which tell how to shard the saved ones.
    tensors: Callable[[], dict[str, Tensor]] = dict
    # Whether those may be sharded where the saved ones were not.
    may_shard_anew: bool = False
    _joiner: dtensors.Joiner | None = field(default=None, init=False)

    def keep(self) -> Callable[[], object] | None:
        """Copies what is volatile, and returns the function that brings it back."""
        if self.volatile is None:
            return None
        save, restore = self.volatile
        kept = state_dicts.copy_of(save())
        return lambda: restore(state_dicts.copy_of(kept))

    def has_dtensors(self) -> bool:
        return slabs.may_exist() and any(map(slabs.is_dtensor, self.tensors().values()))

    def open_shards(self, read: dtensors.Read, own: dict[str, Tensor]) -> None:
        self._joiner = dtensors.Joiner(self.tensors(), read, own)

    def load(self, saved: Any) -> None:
        self.restore(self._decode_all([saved])[0])

    def load_from_all(self, saved: list[Any]) -> None:
        assert self.regroup is not None
        if self.regroup is first_ranks:
            saved = saved[:1]
        self.restore(self.regroup(self._decode_all(saved)))

    def _decode_all(self, saved: list[Any]) -> list[Any]:
        joiner, self._joiner = self._joiner, None
        if joiner is None and self.may_shard_anew and self.has_dtensors():
            joiner = dtensors.Joiner(self.tensors(), None, {})
        states = [self.decode(state) for state in saved]
        return states if joiner is None else [joiner.join(state) for state in states]


def first_ranks(states: list[Any]) -> Any:
    return states[0]


def _unwrapped(value: Any, _path: str) -> Any:
    if not state_dicts.is_wrapper(value):
        return value
    return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())


def of_functions(save: Callable[[], Any], restore: Restore, regroup: Regroup | None) -> Tracked:
    def take() -> Taken:
        outline, shards, unsharded = dtensors.split(save())
        state = state_dicts.with_leaves(outline, _unwrapped)
        return Taken(state, None, state, shards, unsharded)

    def go_back(state: Any) -> None:
        restore(state_dicts.copy_of(state, "cpu"))

    return Tracked(
        take,
        restore,
        regroup,
        volatile=(save, go_back),
        tensors=lambda: dtensors.tensors_by_path(save()),
    )


def options_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Schedulers keep part of their state in the groups."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def set_options(optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
    if len(saved) != len(optimizer.param_groups):
        raise _core.Error(
            f"the saved optimizer has {len(saved)} groups of parameters, "
            f"not {len(optimizer.param_groups)}"
        )
    for group, options in zip(optimizer.param_groups, saved, strict=True):
        group.update(options)
    if isinstance(optimizer, Optimizer):
        optimizer._core.set_groups(optimizer.param_groups)


def volatile_of(owner: Any) -> tuple[Callable[[], Any], Restore] | None:
    if isinstance(owner, torch.optim.Optimizer):
        return partial(options_of, owner), partial(set_options, owner)
    if isinstance(owner, LateBuffers) or (isinstance(owner, ExtraState) and owner.is_empty()):
        return None
    return owner.state_dict, owner.load_state_dict


def tensors_of(owner: Any) -> dict[str, Tensor]:
    if not isinstance(owner, torch.optim.Optimizer):
        return dtensors.tensors_by_path(owner.state_dict())
    # A new optimizer has no state yet, so its parameters stand in for it.
    return dtensors.tensors_by_path(
        {"state": [it for group in owner.param_groups for it in group["params"]]}
    )


def of_object(name: str, owner: Any, regroup: Regroup | None) -> Tracked:
    if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
        raise TypeError(
            f"cannot track a {type(owner).__name__} as {name!r}: it has no state_dict(), so "
            "give a function that returns it and one that restores it"
        )

    def take() -> Taken:
        state, shards, unsharded = dtensors.split(owner.state_dict())
        compared = state_dicts.leaves(state)
        keys: list[str] = []
        if isinstance(owner, torch.optim.Optimizer):
            keys = list(compared)
        elif isinstance(owner, nn.Module):
            names = {name for name, _ in owner.named_parameters(remove_duplicate=False)}
            keys = [key for key in compared if key.partition("/")[0] in names]
        trained = {key: compared.pop(key) for key in keys}
        return Taken(large_tensors.pack(state), trained, compared, shards, unsharded)

    def restore(saved: Any) -> None:
        is_module = isinstance(owner, nn.Module)
        owner.load_state_dict(state_dicts.renamed_for(owner, saved) if is_module else saved)

    return Tracked(
        take,
        restore,
        regroup,
        large_tensors.unpack,
        volatile_of(owner),
        partial(tensors_of, owner),
        may_shard_anew=isinstance(owner, nn.Module | torch.optim.Optimizer),
    )
