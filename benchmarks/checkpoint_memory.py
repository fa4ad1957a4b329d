"""Measures the memory that saving and resuming add to training.

Each figure is a job's peak: the sum of its ranks' proportional set sizes, sampled from outside, so
that shared memory counts once and mapped files count too. It is given in sizes of the model, above
what the ranks have before they make it. The model is an MLP, and trains with momentum, so a
checkpoint has twice its size. Run it with the built package on PYTHONPATH.
"""

import argparse
import contextlib
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH = 2048
LAYER_BYTES = 4 * WIDTH * WIDTH


def work(optimizer_name: str, layers: int, folder: str) -> None:
    """A rank. It names each phase that it has ended."""
    import allstep
    import torch

    group = allstep.Group.from_environment(device="cpu")

    def announce(phase: str) -> None:
        pids = allstep.gather_each(group, os.getpid())
        if group.rank == 0:
            print(phase, *pids, flush=True)
        time.sleep(0.5)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            replica.backward(model(torch.ones(1, WIDTH)).square().mean(), 1)
            optimizer.step()

    torch.optim.SGD([torch.zeros(1)])  # Its first use imports much.
    announce("start")
    announce("idle")
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    replica = allstep.Replica(group, model)
    optimizer = (
        allstep.SGD(replica, lr=1e-3, momentum=0.9)
        if optimizer_name == "allstep.SGD"
        else torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    )
    with allstep.Checkpoints(group, folder, keep=1) as checkpoints:
        checkpoints.track("model", replica)
        checkpoints.track("optimizer", optimizer)
        resumed = checkpoints.resume() is not None
        if not resumed:
            train(3)
            announce("training")
        for _ in range(2):
            train(1)
            checkpoints.save(replica.steps)
        train(1)
    announce("resuming" if resumed else "saving")


def resident_bytes(pids: list[str]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total += int(rollup.split("\nPss:")[1].split()[0]) * 1024
    return total


def peaks(command: list[str]) -> dict[str, int]:
    """Each phase's, above that of the idle ranks."""
    found: dict[str, int] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout is not None
        pids: list[str] = []
        peak = 0
        while True:
            peak = max(peak, resident_bytes(pids))
            if not select.select([job.stdout], [], [], 0.01)[0]:
                continue
            if not (line := job.stdout.readline()):
                break
            phase, *pids = line.split()
            found[phase], peak = peak, 0
    if job.returncode != 0:
        raise subprocess.CalledProcessError(job.returncode, command)
    return {phase: peak - found["idle"] for phase, peak in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=16, help="of 16.8 MB each")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.work[0], options.layers, options.work[1])
        return 0

    size = options.layers * LAYER_BYTES
    launch = [
        str(options.build / "bin" / "allstep"),
        "run",
        "-n",
        str(options.ranks),
        "--no-python",
    ]
    print(f"A model of {size / 1e9:.2f} GB on {options.ranks} ranks\n")
    print("| Optimizer | Training | With saves | Resumed, with saves |\n|---|---|---|---|")
    for optimizer in ("allstep.SGD", "torch.optim.SGD"):
        with tempfile.TemporaryDirectory() as folder:
            worker = [sys.executable, __file__, f"--layers={options.layers}"]
            command = [*launch, *worker, "--work", optimizer, folder]
            found = peaks(command) | peaks(command)
        figures = (f"{found[phase] / size:.1f}" for phase in ("training", "saving", "resuming"))
        print(f"| {optimizer} | {' | '.join(figures)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
