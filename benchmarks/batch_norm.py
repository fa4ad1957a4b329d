"""What BatchNorm over the global batch costs: allstep run -n 2 benchmarks/batch_norm.py"""

import copy
import statistics
import time
from typing import Literal

import allstep
import torch
from torch import Tensor, nn
from torchvision.models import resnet18  # type: ignore[import-untyped]

MODES: tuple[Literal["local", "sync"], ...] = ("local", "sync")


def mlp() -> nn.Module:
    hidden = [(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(3)]
    return nn.Sequential(*(layer for block in hidden for layer in block), nn.Linear(256, 10))


def measure(group: allstep.Group, model: nn.Module, x: Tensor, steps: int) -> dict[str, float]:
    """The median CPU time of a rank's forward and backward, in ms. The modes take turns."""
    replicas = {it: allstep.Replica(group, copy.deepcopy(model), batch_norm=it) for it in MODES}
    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    for _ in range(steps):
        for mode, replica in replicas.items():
            replica.module.zero_grad()
            start = time.process_time()
            replica.backward(replica.module(x).square().mean(), len(x))
            times[mode].append(1000 * (time.process_time() - start))
    return {mode: statistics.median(each) for mode, each in times.items()}


def main() -> None:
    group = allstep.Group.from_environment(device="cpu")
    for name, model, x, steps in [
        ("MLP, 3 layers of 256, 32 samples a rank", mlp(), torch.randn(32, 256), 300),
        ("ResNet-18, 16 images of 64x64 a rank", resnet18(), torch.randn(16, 3, 64, 64), 15),
    ]:
        times = measure(group, model, x, steps)
        if group.rank == 0:
            print(f"{name}: " + ", ".join(f"{mode} {ms:.2f} ms" for mode, ms in times.items()))


if __name__ == "__main__":
    main()
