"""A rank of slow_link.py. Its argument holds those of main(), as JSON.

A contender is DDP, allstep or uncompressed. The settings are any of autocast, half, sharded and
compiled.
"""

import copy
import json
import os
import sys
import time
from collections.abc import Callable

import allstep
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.functional import cross_entropy

WARM_UP_STEPS = 2


def transformer(layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(384, 6, 1536, 0.0, "gelu", batch_first=True, norm_first=True)
    copies = (copy.deepcopy(layer) for _ in range(layers))
    return nn.Sequential(nn.Embedding(256, 384), *copies, nn.Linear(384, 256))


def make_step(
    group: allstep.Group, contender: str, settings: list[str], model: nn.Module, tokens: Tensor
) -> Callable[[], None]:
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], object]
    optimizer: torch.optim.Optimizer
    if contender == "DDP":
        # With its default of 25 MB, DDP would leave the link idle for much of backward.
        ddp = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=4
        )
        if "half" in settings:
            ddp.register_comm_hook(None, fp16_compress_hook)
        forward = torch.compile(ddp) if "compiled" in settings else ddp
        backward = Tensor.backward
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        replica = allstep.Replica(group, model, wire="bfloat16" if "half" in settings else None)
        optimizer = allstep.AdamW(replica, sharding="on" if "sharded" in settings else "auto")
        forward = replica.compile() if "compiled" in settings else model
        backward = replica.backward

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in settings):
            loss = cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten())
        backward(loss)
        optimizer.step()

    return step


def main(master: str, contenders: list[str], settings: list[str], layers: int, turns: int) -> None:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    allstep.tune_allocator()
    groups = {}
    for contender in contenders:
        os.environ["ALLSTEP_COMPRESSION"] = "off" if contender == "uncompressed" else "auto"
        groups[contender] = group = allstep.Group.from_environment()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", f"tcp://{master}:29733", rank=group.rank, world_size=group.size)
    model = transformer(layers)
    tokens = torch.randint(256, (16, 64), generator=torch.Generator().manual_seed(group.rank))
    steps = {
        contender: make_step(groups[contender], contender, settings, copy.deepcopy(model), tokens)
        for contender in contenders
    }
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(WARM_UP_STEPS + turns):
        for contender, step in steps.items():
            group.barrier()
            begin = time.perf_counter()
            step()
            group.barrier()
            times[contender].append((time.perf_counter() - begin) * 1e3)
    if group.rank == 0:
        print(json.dumps({contender: each[WARM_UP_STEPS:] for contender, each in times.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
