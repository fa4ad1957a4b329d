"""The Python worker of step.py: CASE_FILE MODEL ddp|ddp-tuned|allstep-python STEPS."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from step_models import make_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

WARM_UP_STEPS = 4
LEARNING_RATE = 1e-4


@dataclass
class Training:
    forward: nn.Module
    backward: Callable[[Tensor], object]
    optimizer: torch.optim.Optimizer
    barrier: Callable[[], object]


def with_ddp(model: nn.Module, device: torch.device, tuned: bool) -> Training:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ddp = nn.parallel.DistributedDataParallel(
        model.to(device), gradient_as_bucket_view=tuned, static_graph=tuned
    )
    optimizer = torch.optim.AdamW(ddp.parameters(), LEARNING_RATE, fused=tuned or None)
    return Training(ddp, Tensor.backward, optimizer, dist.barrier)


def with_allstep(model: nn.Module, samples: int) -> Training:
    import allstep

    allstep.tune_allocator()
    group = allstep.Group.from_environment(pin=True)
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica, lr=LEARNING_RATE)
    return Training(model, lambda loss: replica.backward(loss, samples), optimizer, group.barrier)


def pss_megabytes() -> float:
    words = Path("/proc/self/smaps_rollup").read_text().split()
    return int(words[words.index("Pss:") + 1]) * 1024 / 1e6


def main(file: str, name: str, contender: str, steps: int) -> None:
    rank = int(os.environ["RANK"])
    device = torch.device("cpu")
    if os.environ["ALLSTEP_DEVICE"] == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    model = make_model(name)
    with safe_open(file, "pt") as case:
        model.load_state_dict({key: case.get_tensor(key) for key in model.state_dict()})
        inputs = case.get_tensor("inputs")[rank].to(device, copy=True)
        targets = case.get_tensor("targets")[rank].to(device, copy=True)
    if contender == "allstep-python":
        training = with_allstep(model, len(targets))
    else:
        training = with_ddp(model, device, tuned=contender == "ddp-tuned")

    def step(look: Callable[[], None] = lambda: None) -> Tensor:
        training.optimizer.zero_grad()
        loss = cross_entropy(training.forward(inputs), targets)
        look()
        training.backward(loss)
        look()
        training.optimizer.step()
        look()
        return loss

    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        training.barrier()
        return time.perf_counter()

    def report(key: str, *values: float) -> None:
        if rank == 0:
            print(key, *values, flush=True)

    megabytes: list[float] = []
    losses = [step(lambda: megabytes.append(pss_megabytes())).item() for _ in range(WARM_UP_STEPS)]
    report("losses", *losses)
    report("megabytes", *megabytes)
    while os.read(0, 1):
        begin = finish()
        for _ in range(steps):
            step()
        report("step", (finish() - begin) * 1e3 / steps)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
