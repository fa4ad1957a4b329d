"""Times the way back from a worker's death, beside torchrun, and follows a long job's memory."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from watched_job import FASHION_MNIST, SOURCE, Command, Job, running, train_command

SAVE_EVERY = 500


def recover(job: Job) -> float:
    """Kills a worker some way past a checkpoint. The step count falls when the job is back."""
    job.wait_until(lambda: job.step() > SAVE_EVERY and 100 <= job.step() % SAVE_EVERY < 300)
    reached = job.step()
    saved = reached - reached % SAVE_EVERY
    victim = job.workers()[-1]
    killed = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    job.wait_until(lambda: saved < job.step() < reached)
    return time.monotonic() - killed


def compare_recovery(build: Path, folder: Path, kills: int) -> None:
    ours, theirs = folder / "allstep", folder / "torchrun"
    theirs.mkdir()
    restarts = f"--max-restarts={kills}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    commands: dict[Path, Command] = {
        ours: [*train_command(build, ours, "train.epochs=1000", "output.log_every=1"), restarts],
        theirs: [*torchrun, restarts, SOURCE / "benchmarks/recovery_ddp.py", FASHION_MNIST, theirs],
    }
    medians = []
    print(f"From SIGKILL of a worker to the next finished step, {kills} times:")
    for out, command in commands.items():
        with running(command, out) as job:
            seconds = [recover(job) for _ in range(kills)]
        medians.append(statistics.median(seconds))
        print(
            f"  {out.name:9} median {medians[-1]:.2f} s, {min(seconds):.2f} to {max(seconds):.2f}"
        )
    print(f"  allstep is back {medians[1] / medians[0]:.1f} times sooner")


def follow_memory(build: Path, folder: Path, steps: int, assignments: list[str]) -> None:
    out = folder / "long"
    print("Memory of both workers (PSS), with evaluations and checkpoints:")
    readings = []
    with running(train_command(build, out, "train.epochs=1000000", *assignments), out) as job:
        for mark in range(steps // 10, steps + 1, steps // 10):
            job.wait_until(lambda: job.step() >= mark)  # noqa: B023
            readings.append(job.megabytes())
            print(f"  step {mark:7,}: {readings[-1]:.1f} MB", flush=True)
    print(f"  the last reading is {readings[-1] / readings[0]:.3f} times the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=SOURCE / "build")
    parser.add_argument("--kills", type=int, default=5, help="0 leaves this part out")
    parser.add_argument("--steps", type=int, default=100_000, help="0 leaves this part out")
    parser.add_argument("--set", action="append", default=[], help="an override for the long job")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.kills:
            compare_recovery(arguments.build, Path(folder), arguments.kills)
        if arguments.steps:
            follow_memory(arguments.build, Path(folder), arguments.steps, arguments.set)


if __name__ == "__main__":
    main()
