"""Trains on two ranks, of which one shares its core with a busy process, with and without balance.

It needs the build of scripts/test.sh, and exits with 1 if a target is missed.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median

from report import BUILD, Target, output, print_table, print_targets, with_spread

BATCH, WIDTH, LAYERS = 1024, 384, 4
STEPS_A_TURN, TURNS, TURNS_TO_SETTLE = 8, 12, 4


@contextmanager
def half_of_the_core() -> Iterator[None]:
    """The child inherits the rank's core, and ends with the rank even if that is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as rival:
        try:
            yield
        finally:
            rival.kill()


def work() -> None:
    import allstep
    import torch
    from torch import nn

    allstep.tune_allocator()
    group = allstep.Group.from_environment(pin=True)
    torch.manual_seed(0)
    data = torch.randn(BATCH * STEPS_A_TURN, WIDTH, dtype=torch.float64)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    alone = nn.Sequential(*layers).double()

    def loss_of(model: nn.Module, indices: list[int] | torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(data[indices]), data[indices])

    jobs = {}
    for name in ("even", "balance"):
        model = copy.deepcopy(alone)
        own = group.split(0)
        assert own is not None
        replica = allstep.Replica(own, model)
        sampler = allstep.DistributedSampler(own, data, BATCH, seed=0, balance=name == "balance")
        jobs[name] = (model, replica, allstep.SGD(replica, lr=0.5), sampler)

    speeds: dict[str, list[float]] = {name: [] for name in jobs}
    with half_of_the_core() if group.rank == 1 else nullcontext():
        for _ in range(TURNS):
            for name, (model, replica, optimizer, sampler) in jobs.items():
                group.barrier()
                begin = time.perf_counter()
                for share in sampler:
                    optimizer.zero_grad()
                    replica.backward(loss_of(model, share), len(share))
                    optimizer.step()
                speeds[name].append(len(data) / (time.perf_counter() - begin))
    if group.rank != 0:
        return

    plain = torch.optim.SGD(alone.parameters(), lr=0.5)
    for epoch in range(TURNS):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
        for batch in torch.split(order, BATCH):
            plain.zero_grad()
            torch.autograd.backward(loss_of(alone, batch))
            plain.step()
    model, _, _, sampler = jobs["balance"]
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    error = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    print(json.dumps({"speeds": speeds, "shares": sampler.shares, "error": error}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    build = parser.parse_args().build.resolve()
    command = (build / "bin/allstep", "run", "-n", 2, "--no-python", sys.executable, __file__)
    env = {"PYTHONPATH": str(build / "python"), "ALLSTEP_DEVICE": "cpu"}
    result = json.loads(output(*command, "--work", env=env).splitlines()[-1])

    even, balanced = (result["speeds"][name][TURNS_TO_SETTLE:] for name in ("even", "balance"))
    ratios = [ours / theirs for ours, theirs in zip(balanced, even, strict=True)]
    print_table(
        "Samples per second, with rank 1 at half speed",
        ("even", "balance", "balance / even", "rank 1's share", "weights' error"),
        [
            (
                *map(with_spread, (even, balanced, ratios)),
                f"{result['shares'][1]:.0%}",
                f"{result['error']:.0e}",
            )
        ],
    )
    targets = [
        Target("throughput with balance to that without", median(ratios), least=1.35),
        Target("the weights' error to 1e-9", result["error"] / 1e-9, most=1),
    ]
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    if sys.argv[1:] == ["--work"]:
        work()
    else:
        sys.exit(main())
