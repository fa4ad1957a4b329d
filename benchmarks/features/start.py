"""Making a replica beside wrapping a model in DDP.

Both leave the pages of their buckets to the first step, so a second row includes that step.
"""

import allstep
import torch
from harness import Bench, main
from results import faster
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 1038  # Four such layers have 4.3M parameters.


def race_start(bench: Bench, layers: int) -> None:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    size = f"{sum(it.numel() for it in model.parameters()) / 1e6:.2g}M parameters"
    x = torch.randn(1, WIDTH)

    def ddp_with_step() -> None:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        wrapped(x).square().mean().backward()
        model.zero_grad()

    def replica_with_step() -> None:
        replica = allstep.Replica(bench.group, model)
        replica.backward(model(x).square().mean())
        model.zero_grad()

    making = {
        "DDP": lambda: DistributedDataParallel(model),
        "allstep": lambda: allstep.Replica(bench.group, model),
    }
    stepping = {"DDP": ddp_with_step, "allstep": replica_with_step}
    bench.race(f"Making a replica of {size}", making, faster("DDP"), turns=5, warm_up=1)
    bench.race(f"The same with its first step, {size}", stepping, faster("DDP"), turns=3, warm_up=1)


def replica(bench: Bench) -> None:
    for layers in bench.sizes(4):
        race_start(bench, layers)


if __name__ == "__main__":
    main(replica)
