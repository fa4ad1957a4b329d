"""What allstep adds to a step on a device, beside plain PyTorch and tuned DDP.

All contenders take turns in each rank's process, with bfloat16 autocast on a device, clipping and
AdamW. Plain PyTorch does not communicate. It needs the Python package and torchvision, and exits
with 1 if a target is missed on GPUs.
"""

import argparse
import copy
import gc
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import allstep
import torch
import torch.distributed as dist
from results import Row, Target, within
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.nn import functional
from torch.nn.modules._functions import SyncBatchNorm as TorchSyncFunction

WARM_UP_STEPS = 5
BLOCK_SECONDS = 0.25
LEARNING_RATE = 1e-5

Step = Callable[[], None]


@dataclass
class Workload:
    model: nn.Module
    inputs: Tensor
    labels: Tensor


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.feed(x)
        return result


class Transformer(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, width))
        self.places = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(functional.embedding(tokens, self.words) + self.places)
        return functional.linear(hidden, self.words).flatten(0, 1)


def gpt2(tiny: bool) -> Workload:
    words, length, width, layers = (100, 8, 64, 1) if tiny else (50304, 1024, 768, 12)
    tokens = torch.randint(words, (8, length))
    return Workload(Transformer(words, length, width, layers), tokens, tokens.roll(-1, 1).flatten())


def resnet(batch: int, tiny: bool) -> Workload:
    if tiny:
        batch, side = 2, 3
        model = nn.Sequential(nn.Conv2d(3, 1000, 3), nn.BatchNorm2d(1000), nn.Flatten())
    else:
        from torchvision.models import resnet50  # type: ignore[import-untyped]

        side, model = 224, resnet50()
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    return Workload(model, images, torch.randint(1000, (batch,)))


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "resnet50-32": partial(resnet, 32),
    "resnet50-256": partial(resnet, 256),
    "gpt2": gpt2,
}


# allstep's contenders, and their optimizers' sharding.
SHARDING: dict[str, Literal["auto", "on", "off"]] = {
    "allstep": "auto",
    "sharded": "on",
    "unsharded": "off",
    "allstep-sync": "auto",
}


class TorchSyncBatchNorm(nn.BatchNorm2d):
    """nn.SyncBatchNorm without the short cut that it takes in a group of one."""

    def forward(self, x: Tensor) -> Any:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        state = self.weight, self.bias, self.running_mean, self.running_var
        function: Any = TorchSyncFunction
        peers = dist.group.WORLD, dist.get_world_size()
        return function.apply(x, *state, self.eps, self.momentum, *peers)


def make_step(contender: str, workload: Workload, group: allstep.Group) -> Step:
    device = group.device
    forward = model = copy.deepcopy(workload.model).to(device)
    inputs, labels = workload.inputs.to(device), workload.labels.to(device)
    if contender == "allstep-sync":
        allstep.SyncBatchNorm.convert(group, model)
    if contender == "torch-sync":
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.__class__ = TorchSyncBatchNorm
    if contender == "ddp":
        forward = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    # DDP's stock layers see one rank's share, so these do too.
    replica = allstep.Replica(group, model, batch_norm="local") if contender in SHARDING else None
    optimizer = (
        torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        if replica is None
        else allstep.AdamW(replica, lr=LEARNING_RATE, sharding=SHARDING[contender])
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = functional.cross_entropy(forward(inputs), labels)
        if replica is None:
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            replica.backward(loss, len(labels))
            replica.clip_grad_norm(1.0)
        optimizer.step()

    return step


def milliseconds(step: Step, count: int, device: torch.device) -> float:
    finish = torch.get_device_module(device).synchronize
    finish()
    begin = time.perf_counter()
    for _ in range(count):
        step()
    finish()
    return (time.perf_counter() - begin) * 1e3 / count


def measure(name: str, group: allstep.Group, turns: int, tiny: bool) -> dict[str, list[float]]:
    contenders = ["plain", "ddp", "allstep"]
    if name == "gpt2":  # Its update is the largest part of a step.
        contenders += ["sharded", "unsharded"]
    if name == "resnet50-32":  # torch's has no form for CPUs.
        contenders += ["allstep-sync"] + ["torch-sync"] * (group.device.type != "cpu")
    workload = WORKLOADS[name](tiny)
    steps = {contender: make_step(contender, workload, group) for contender in contenders}
    for step in steps.values():
        milliseconds(step, WARM_UP_STEPS, group.device)
    block = max(3, round(BLOCK_SECONDS * 1e3 / milliseconds(steps["plain"], 1, group.device)))
    block = allstep.broadcast(group, 1 if tiny else block)
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(turns):
        for contender, step in steps.items():
            group.barrier()
            times[contender].append(milliseconds(step, block, group.device))
    return times


def targets_for(times: dict[str, list[float]], ranks: int) -> list[Target]:
    """One rank has nothing to send, and nobody to share an update with."""
    targets = [within(1, "ddp"), within(1, "torch-sync", ours="allstep-sync")]
    targets.append(within(1.01, "plain") if ranks == 1 else within(1, "unsharded", ours="sharded"))
    return [target for target in targets if target.below in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that it runs")
    options = parser.parse_args()
    group = allstep.Group.from_environment()
    on_gpu = group.device.type == "cuda"
    if backend := {"cpu": "gloo", "cuda": "nccl"}.get(group.device.type):
        store = HashStore() if group.size == 1 else None
        dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size)
    else:
        group.init_process_group()
    torch.backends.cudnn.benchmark = True

    met = True
    for name in options.models:
        times = measure(name, group, options.turns, options.tiny)
        gc.collect()
        if group.rank == 0:
            where = f"{group.size} × {group.device.type}"
            row = Row(where, name, "ms", times, targets_for(times, group.size))
            print(row, flush=True)
            met = met and all(map(row.meets, row.targets))
    dist.destroy_process_group()
    return 0 if options.tiny or not on_gpu or met else 1


if __name__ == "__main__":
    sys.exit(main())
