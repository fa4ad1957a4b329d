"""Times a step of a Python MLP in the trainer, and in a hand-written allstep loop.

It needs the build of scripts/test.sh, and exits with 1 if the target is missed.
"""

import argparse
import atexit
import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from report import BUILD, Target, output, print_table, print_targets, with_spread

RANKS, BATCH, FEATURES, WIDTH, CLASSES = 2, 128, 784, 256, 10
STEPS_AN_EPOCH, EPOCHS, TURNS = 50, 8, 2

CONFIG = f"""
model.python = "python_model:mlp"
data = {{format = "npy", path = "."}}
train = {{epochs = {EPOCHS}, batch_size = {BATCH}, device = "cpu"}}
checkpoint.every_steps = 1000000
"""


def mlp() -> Any:
    """It times the steps itself, so that both loops are measured alike."""
    from torch import Tensor, nn

    times: list[float] = []

    class Timed(nn.Sequential):
        def forward(self, input: Tensor) -> Any:
            times.append(time.perf_counter())
            return super().forward(input)  # type: ignore[no-untyped-call]

    def report() -> None:
        ends = times[STEPS_AN_EPOCH::STEPS_AN_EPOCH]
        print(json.dumps([1e6 * (end - begin) / STEPS_AN_EPOCH for begin, end in pairwise(ends)]))

    if os.environ["RANK"] == "0":
        atexit.register(report)
    layers = [nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return Timed(*layers, nn.Linear(WIDTH, CLASSES))


def by_hand(folder: Path) -> None:
    """The data is in memory, and nothing is logged."""
    import allstep
    import numpy as np
    import torch

    allstep.tune_allocator()
    group = allstep.Group.from_environment(pin=True)
    inputs, labels = (torch.from_numpy(np.load(folder / f"train_{it}.npy")) for it in "xy")
    model = mlp()
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica)
    sampler = allstep.DistributedSampler(group, inputs, BATCH)
    for _ in range(EPOCHS):
        for share in sampler:
            rows = torch.tensor(share)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            replica.backward(loss, len(share))
            optimizer.step()


def main() -> int:
    import numpy as np

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    build = parser.parse_args().build.resolve()
    env = {
        "PYTHONPATH": f"{build / 'python'}:{Path(__file__).resolve().parent}",
        "PYTHON_EXEC": sys.executable,
        "ALLSTEP_DEVICE": "cpu",
    }
    trainer: list[float] = []
    loop: list[float] = []
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        samples = BATCH * STEPS_AN_EPOCH
        np.save(folder / "train_x.npy", random.random((samples, FEATURES), np.float32))
        np.save(folder / "train_y.npy", random.integers(CLASSES, size=samples))
        (folder / "job.toml").write_text(CONFIG)
        train = ("train", folder / "job.toml", "-n", RANKS, "--restart")
        run = ("run", "-n", RANKS, __file__, "--by-hand", folder)
        for times, words in [(trainer, train), (loop, run)] * TURNS:
            times += json.loads(output(build / "bin/allstep", *words, env=env).splitlines()[-1])

    print_table(
        f"Microseconds per step of a Python MLP, on {RANKS} ranks",
        ("allstep train", "a loop by hand"),
        [(with_spread(trainer), with_spread(loop))],
    )
    target = Target("the trainer's step to the loop's", median(trainer) / median(loop), most=1.15)
    return 0 if print_targets([target]) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--by-hand"]:
        by_hand(Path(sys.argv[2]))
    else:
        sys.exit(main())
