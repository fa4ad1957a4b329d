"""The worker of slow_link.py: MASTER_ADDRESS TURNS ROWS CONTENDER...

A contender is alone, allstep or ddp, followed by any of -4mb, -half, -sharded and -compiled.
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


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(384, 6, 1536, 0.0, "gelu", batch_first=True, norm_first=True)
    layers = (copy.deepcopy(layer) for _ in range(6))
    return nn.Sequential(nn.Embedding(256, 384), *layers, nn.Linear(384, 256))


def make_step(group: allstep.Group, contender: str, tokens: Tensor) -> Callable[[], None]:
    kind, *options = contender.split("-")
    bucket_mb = 4 if "4mb" in options else None
    model = transformer()
    forward: Callable[[Tensor], Tensor] = model
    backward: Callable[[Tensor], object] = Tensor.backward
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if kind == "ddp":
        forward = ddp = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb
        )
        if "half" in options:
            ddp.register_comm_hook(None, fp16_compress_hook)
    if kind == "allstep":
        wire = torch.bfloat16 if "half" in options else None
        replica = allstep.Replica(group, model, bucket_mb=bucket_mb, wire=wire)
        optimizer = allstep.AdamW(replica, sharding="on" if "sharded" in options else "auto")
        backward = lambda loss: replica.backward(loss, tokens.numel())  # noqa: E731
    if "compiled" in options:
        forward = replica.compile() if kind == "allstep" else torch.compile(forward)

    def step() -> None:
        optimizer.zero_grad()
        backward(cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten()))
        if kind != "alone":
            optimizer.step()

    return step


def main(master: str, turns: int, rows: int, contenders: list[str]) -> None:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    allstep.tune_allocator()
    group = allstep.Group.from_environment()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", f"tcp://{master}:29733", rank=group.rank, world_size=group.size)
    tokens = torch.randint(256, (rows, 64))
    steps = {contender: make_step(group, contender, tokens) for contender in contenders}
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
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
