"""torch's ZeroRedundancyOptimizer, whose own state_dict() needs all state sent to one rank.

It is saved as the optimizer that it shares out would be. Each rank writes and reads only the
tensors of its own parameters.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from allstep import _core
from allstep._checkpoint import dtensors, large_tensors, state_dicts
from allstep._checkpoint.tracked import Taken, Tracked, options_of, set_options, tensors_of


def of_zero_optimizer(group: _core.Group, optimizer: Any) -> Tracked:
    if group._is_elastic:
        raise _core.Error(
            "a ZeroRedundancyOptimizer cannot be used with --min-ranks, since a lost rank would "
            "take its part of the state along: use --max-restarts"
        )
    return Tracked(
        partial(_take, group, optimizer),
        partial(_restore, optimizer),
        decode=partial(_own_part, optimizer),
        tensors=partial(tensors_of, optimizer),
    )


def _parameters(optimizer: Any) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _own_indices(optimizer: Any) -> dict[int, int]:
    """From a parameter's index among all to that in this rank's own optimizer."""
    among_all = {parameter: index for index, parameter in enumerate(_parameters(optimizer))}
    return {among_all[it]: index for index, it in enumerate(_parameters(optimizer.optim))}


def _groups(options: list[dict[str, Any]], optimizer: Any) -> list[dict[str, Any]]:
    """The `options` as a state dict of the `optimizer` has them."""
    indices = {parameter: index for index, parameter in enumerate(_parameters(optimizer))}
    return [
        {**of_group, "params": [indices[parameter] for parameter in group["params"]]}
        for of_group, group in zip(options, optimizer.param_groups, strict=True)
    ]


def _take(group: _core.Group, optimizer: Any) -> Taken:
    """Collective."""
    local = optimizer.optim.state_dict()["state"]
    own = {index: local[it] for index, it in _own_indices(optimizer).items() if it in local}
    outline, shards = dtensors.split_own({"state": own})
    state_dicts.leaves(outline)  # Raises if it could not be read back.
    state: dict[int, Any] = {}
    for of_rank in _core.gather_each(group, state_dicts.to_bytes(outline), label="ZeRO's state"):
        state |= state_dicts.from_bytes(of_rank)["state"]
    # The shared optimizer's defaults reach the outer groups only in its first step.
    pairs = zip(options_of(optimizer.optim), options_of(optimizer), strict=True)
    options = [inner | outer for inner, outer in pairs]
    whole = {"state": dict(sorted(state.items())), "param_groups": _groups(options, optimizer)}
    numbers = [(path[1:], it) for path, it in dtensors.tensors_by_path(whole).items()]
    return Taken(large_tensors.pack(whole), state_dicts.leaves(whole), None, shards, numbers)


def _own_part(optimizer: Any, packed: Any) -> dict[str, Any]:
    saved, own = large_tensors.unpack(packed), _own_indices(optimizer)
    return {**saved, "state": {index: it for index, it in saved["state"].items() if index in own}}


def _restore(optimizer: Any, saved: dict[str, Any]) -> None:
    options = [dict(group) for group in saved["param_groups"]]
    sizes = [len(group.pop("params")) for group in options]
    if sizes != (now := [len(group["params"]) for group in optimizer.param_groups]):
        raise _core.Error(f"the saved optimizer has groups of {sizes} parameters, not of {now}")
    own = _own_indices(optimizer)
    state = {own[index]: it for index, it in saved["state"].items()}
    optimizer.optim.load_state_dict(
        {"state": state, "param_groups": _groups(options, optimizer.optim)}
    )
    set_options(optimizer, options)
