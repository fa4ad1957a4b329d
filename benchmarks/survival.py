"""What a lost rank costs with --min-ranks, beside our restart and torchrun's, on two CPU ranks.

Exits with 1 if the way back takes more than 0.1 s and two steps, or the flag costs more than 3%.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from watched_job import SOURCE, Command, Job, running

SCRIPT = SOURCE / "benchmarks" / "survival_job.py"
BETWEEN_KILLS = 10
WARM_UP_STEPS = 20
TURN_SECONDS = 0.5


@dataclass
class Step:
    step: int
    ranks: int
    entered: float  # When the loop was entered, which it is anew after each loss or join.
    time: float


def steps_of(job: Job) -> list[Step]:
    lines = (job.out / "metrics.jsonl").read_text().split("\n")[:-1]
    return [Step(**json.loads(line)) for line in lines]


def step_seconds(steps: list[Step]) -> list[float]:
    pairs = itertools.pairwise(steps)
    return [after.time - before.time for before, after in pairs if before.entered == after.entered]


@contextlib.contextmanager
def training(launcher: Command, flavour: str) -> Iterator[Job]:
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*launcher, SCRIPT, flavour, folder], Path(folder)) as job,
    ):
        job.wait_until(lambda: job.step() >= WARM_UP_STEPS)
        yield job


def kill_again_and_again(name: str, job: Job, kills: int) -> bool:
    """Kills the older and the younger worker in turn. Returns whether the way back was in time."""
    start, first = time.monotonic(), job.step()
    killed = []
    for turn in range(kills):
        victim = job.workers()[-(turn % 2)]
        killed.append(time.monotonic())
        os.kill(victim, signal.SIGKILL)
        time.sleep(start + (turn + 1) * BETWEEN_KILLS - time.monotonic())
    per_minute = (job.step() - first) * 60 / (time.monotonic() - start)
    job.wait_until(lambda: steps_of(job)[-1].entered > killed[-1])
    steps = steps_of(job)
    firsts = [next(step for step in steps if step.entered > moment) for moment in killed]
    ways_back = [step.time - moment for step, moment in zip(firsts, killed, strict=True)]
    usual = statistics.median(step_seconds([step for step in steps if step.ranks == 2]))
    print(
        f"  {name:18} back in {statistics.median(ways_back):.3f} s (at most {max(ways_back):.3f}),"
        f" {per_minute:5.0f} useful steps a minute; a step takes {usual * 1e3:.1f} ms",
        flush=True,
    )
    return statistics.median(ways_back) <= 0.1 + 2 * usual


def cost_of_the_flag(plain: Job, elastic: Job, turns: int) -> float:
    """The jobs take turns on the cores, so that both meet the same noise."""
    workers = {job: job.workers() for job in (plain, elastic)}

    def send(job: Job, number: int) -> None:
        for pid in workers[job]:
            os.kill(pid, number)

    def take_turn(job: Job) -> float:
        send(job, signal.SIGCONT)
        start = time.monotonic()
        time.sleep(TURN_SECONDS)
        send(job, signal.SIGSTOP)
        return statistics.mean(step_seconds([step for step in steps_of(job) if step.time > start]))

    for job in workers:
        send(job, signal.SIGSTOP)
    return statistics.median(take_turn(elastic) / take_turn(plain) for _ in range(turns))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=SOURCE / "build")
    parser.add_argument("--kills", type=int, default=4, help="0 leaves this part out")
    parser.add_argument("--turns", type=int, default=30, help="without faults; 0 leaves it out")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    os.environ.update(PYTHONPATH=str(build / "python"), PYTHON_EXEC=sys.executable)
    os.environ["OMP_NUM_THREADS"] = "1"
    ours: Command = [build / "bin" / "allstep", "run", "-n", "2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flag, restarts = "--min-ranks=1", f"--max-restarts={arguments.kills}"
    met = True
    if arguments.kills:
        print(f"A worker gets SIGKILL every {BETWEEN_KILLS} s, {arguments.kills} times:")
        with training([*ours, flag, restarts], "allstep") as job:
            met = kill_again_and_again("--min-ranks 1", job, arguments.kills)
        with training([*ours, restarts], "allstep") as job:
            kill_again_and_again("allstep's restart", job, arguments.kills)
        with training([*torchrun, restarts], "ddp") as job:
            kill_again_and_again("torchrun and DDP", job, arguments.kills)
    if arguments.turns:
        with training(ours, "allstep") as plain, training([*ours, flag], "allstep") as elastic:
            ratio = cost_of_the_flag(plain, elastic, arguments.turns)
        print(f"Without faults, a step with the flag takes {ratio:.3f} times as long")
        met = met and ratio <= 1.03
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
