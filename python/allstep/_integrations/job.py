"""Makes the ranks of a framework's job one Group, which also serves torch.distributed."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch.distributed as dist

from allstep import _core
from allstep._dist import process_group, torchmetrics_sync

_DDP_NAMES = {
    "bucket_cap_mb": "bucket_mb",
    "broadcast_buffers": "sync_buffers",
    "forward_sync_buffers": "sync_buffers",
}
_NEEDLESS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")


def join(device: Literal["auto", "cpu", "cuda"], timeout: float | None = None) -> _core.Group:
    """Collective. A process group that the framework has started gives way to allstep's."""
    if not dist.is_initialized():
        group = _core.Group.from_environment(device=device, timeout=timeout)
    else:
        group = _core.Group.from_process_group(device=device, timeout=timeout)
        # A script that has made further groups holds on to them, so they must stay.
        if dist.get_backend() != process_group.NAME and dist.get_pg_count() == 1:
            dist.destroy_process_group()
    if group._is_elastic:
        raise _core.Error(
            "a framework's loop cannot go on after the loss of a rank, so --min-ranks does not "
            "work with it: use --max-restarts, and resume from the framework's checkpoint"
        )
    if group.size > 1:
        group.init_process_group()
        torchmetrics_sync.serve(group)
    return group


def export_ranks(group: _core.Group) -> None:
    """Accelerate knows only these variables, which srun and mpirun do not set."""
    if group.size > 1 and "LOCAL_RANK" not in os.environ:
        ranks = {"RANK": group.rank, "WORLD_SIZE": group.size, "LOCAL_RANK": group.local_rank}
        ranks["LOCAL_WORLD_SIZE"] = group.local_size
        os.environ.update({name: str(number) for name, number in ranks.items()})


def check_backend(name: str | None, group: _core.Group, option: str) -> None:
    """The device's usual backend means no choice, and allstep takes its place."""
    if name not in (None, process_group.NAME, "gloo" if group.device.type == "cpu" else "nccl"):
        raise ValueError(f"allstep runs all of the job's collectives: leave out {option}={name!r}")


def replica_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """From a mix of a Replica's options and DistributedDataParallel's."""
    kept = {name: value for name, value in options.items() if name not in _NEEDLESS}
    return {_DDP_NAMES.get(name, name): value for name, value in kept.items() if value is not None}
