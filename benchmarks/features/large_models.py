"""A Replica with FSDP2 and with ZeroRedundancyOptimizer, beside PyTorch alone on Gloo."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import allstep
import torch
import torch.distributed as dist
from harness import Bench, main
from models import Case, transformer
from results import faster
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer


def transformers(bench: Bench) -> Iterator[tuple[str, Case]]:
    for _, width in zip(bench.sizes(1), (120, 384), strict=False):
        case = transformer(width)
        yield f"{sum(it.numel() for it in case.model.parameters()) / 1e6:.0f}M parameters", case


def backend_of_allstep(bench: Bench) -> Any:
    return dist.new_group(backend="allstep", pg_options=bench.group)


def step_of(case: Case, model: Any, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """A clipped step. `model` is a Replica, or what takes its place in PyTorch."""

    def step() -> None:
        optimizer.zero_grad()
        if isinstance(model, allstep.Replica):
            model.backward(case.loss(model.module))
            model.clip_grad_norm(1)
        else:
            torch.autograd.backward(case.loss(model))
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return step


def muon(bench: Bench) -> None:
    ours = backend_of_allstep(bench)

    def contender(case: Case, with_replica: bool, shared_out: bool) -> Callable[[], None]:
        model: Any = copy.deepcopy(case.model)
        matrices = [it for it in model.parameters() if it.requires_grad_(it.ndim == 2).ndim == 2]
        if with_replica:
            model = allstep.Replica(bench.group, model)
        else:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if not shared_out:
            return step_of(case, model, torch.optim.Muon(matrices))
        optimizer = ZeroRedundancyOptimizer(
            matrices,
            torch.optim.Muon,
            ours if with_replica else None,
            parameters_as_bucket_view=True,
        )
        return step_of(case, model, optimizer)

    for name, case in transformers(bench):
        contenders = {
            "DDP": contender(case, with_replica=False, shared_out=False),
            "DDP with ZeRO": contender(case, with_replica=False, shared_out=True),
            "allstep": contender(case, with_replica=True, shared_out=False),
            "allstep with ZeRO": contender(case, with_replica=True, shared_out=True),
        }
        best = "allstep with ZeRO"
        targets = [faster(peer, ours=best) for peer in ("DDP", "DDP with ZeRO")]
        targets.append(faster("allstep", by=0, ours=best))
        bench.race(f"Muon, {name}", contenders, *targets, turns=5, table="muon")


def fsdp(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # Nothing writes to the output.
    # DTensor's caches tell meshes of the same ranks apart only by their names.
    gloo = DeviceMesh("cpu", [*range(bench.group.size)], mesh_dim_names=("gloo",))
    ours = DeviceMesh.from_group(backend_of_allstep(bench), "cpu", mesh_dim_names=("allstep",))

    def contender(case: Case, mesh: DeviceMesh, with_replica: bool) -> Callable[[], None]:
        model = copy.deepcopy(case.model)
        blocks = [it for it in model.children() if isinstance(it, nn.TransformerEncoderLayer)]
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)
        trained = allstep.Replica(bench.group, model) if with_replica else model
        return step_of(case, trained, torch.optim.AdamW(model.parameters(), fused=True))

    for name, case in transformers(bench):
        contenders = {
            "FSDP2 on Gloo": contender(case, gloo, with_replica=False),
            "FSDP2 on the backend": contender(case, ours, with_replica=False),
            "allstep": contender(case, ours, with_replica=True),
        }
        targets = faster("FSDP2 on Gloo"), faster("FSDP2 on the backend", by=0)
        bench.race(f"FSDP2, {name}", contenders, *targets, calls=2, table="fsdp")


if __name__ == "__main__":
    main(muon, fsdp)
