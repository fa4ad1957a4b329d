"""Refuses the ways of sharding a model with which a replica's steps would not be exact."""

import sys
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from allstep import _core
from allstep._replica import fsdp_units
from allstep._replica.fsdp_units import Unit
from allstep._util import slabs, verification

_TENSOR_PARALLELISM = "tensor parallelism, since it takes each rank to have samples of its own"


def _refuse(what: str, advice: str) -> NoReturn:
    raise _core.Error(f"a Replica cannot work with {what}: {advice}")


def check_unknown_sharding(
    module: nn.Module, known_states: Iterable[Any], unsharded: Iterable[tuple[str, Tensor]]
) -> None:
    """`unsharded` are the parameters that the replica would take to be whole on each rank."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package and any(isinstance(it, package.FullyShardedDataParallel) for it in module.modules()):
        _refuse("FullyShardedDataParallel", "shard the model with fully_shard() instead")
    known = set(known_states)
    for path, state in fsdp_units.states_in(module).items():
        if state not in known:
            _refuse(
                f"a later fully_shard() of {path or 'its model'}",
                "shard the model first, and then make the Replica and the optimizer",
            )
    for name, parameter in unsharded:
        if slabs.is_dtensor(parameter):
            _refuse(
                _TENSOR_PARALLELISM,
                f"parameter {name} is a DTensor that no fully_shard() within the model has made",
            )


def refuse_direct_use(what: str) -> NoReturn:
    raise _core.Error(
        f"the loss uses {what} outside the forward pass of its sharded module, where each rank has "
        "only a shard of it. Compute such a term within that forward pass, or use the optimizer's "
        "weight_decay"
    )


def check_job(group: _core.Group, wire: object) -> None:
    verification.give_up("its model is sharded by fully_shard(): verify it without those calls")
    if group._is_elastic:
        _refuse(
            "fully_shard() under --min-ranks, since a lost rank would take its shards along",
            "use --max-restarts",
        )
    if wire is not None:
        _refuse(
            "`wire` after fully_shard(), since FSDP2 sends the gradients",
            "give fully_shard() a MixedPrecisionPolicy with a reduce_dtype",
        )


def check_units(group: _core.Group, units: list[Unit], name_of: Callable[[Tensor], str]) -> None:
    """Collective."""
    lines = [
        f"parameter {name_of(it)}: {it.dtype} {list(it.shape)} {list(it.placements)}"
        + f" in unit {number}"
        + ("" if it.requires_grad else ", frozen")
        + (", on the meta device" if it.is_meta else "")
        for number, unit in enumerate(units)
        for it in unit.sharded
    ]
    world_rank = dist.get_rank() if dist.is_initialized() else None
    ranks, models = zip(
        *_core.gather_each(group, (world_rank, lines), label="make a Replica"), strict=True
    )
    for rank, theirs in enumerate(models):
        for first, other in zip_longest(models[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise _core.Error(
                    "the sharded model of the Replica differs between ranks:\n"
                    f"  rank 0 has {first}\n  rank {rank} has {other}"
                )
    for unit in units:
        name = name_of(unit.sharded[0])
        if unit.is_tensor_parallel:
            _refuse(_TENSOR_PARALLELISM, f"give fully_shard() whole parameters, unlike {name}")
        if unit.reshards_to_fewer_ranks:
            _refuse("a number as reshard_after_forward", "give fully_shard() True or False")
        _check_mesh(group, ranks, unit.mesh, name)
        if on_meta := [name_of(it) for it in unit.sharded if it.is_meta]:
            _refuse(
                f"parameter {on_meta[0]} on the meta device",
                "call model.to_empty(device=group.device) after fully_shard(), and then initialise "
                "or load the weights",
            )


def _check_mesh(group: _core.Group, ranks: Iterable[int], mesh: Any, name: str) -> None:
    if (members := sorted(mesh.mesh.flatten().tolist())) != sorted(ranks):
        _refuse(
            f"the mesh of parameter {name}, whose ranks {members} are not those of its group",
            "shard the model over all ranks of the group",
        )
    if mesh.device_type != group.device.type:
        _refuse(
            f"parameter {name} on a {mesh.device_type} mesh, as its group is on {group.device}",
            "give fully_shard() mesh=init_device_mesh(group.device.type, (group.size,))",
        )
    for backend in map(dist.get_backend, mesh.get_all_groups()):
        if backend != "allstep":
            _refuse(
                f"fully_shard() on the backend {backend}",
                "call group.init_process_group() before it",
            )
