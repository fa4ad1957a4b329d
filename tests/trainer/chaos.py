"""Draws a job with --min-ranks and some faults from a seed, and checks how it ends.

It must end with code 0 and one undisturbed process's results, or with another code and a folder
from which the same command reaches them. From tests/, `python -m trainer.chaos FIRST COUNT` runs
many draws.
"""

import contextlib
import functools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from trainer.jobs import Job, assert_same_records, largest_difference, save_arrays, wait_for

STEPS, SAVE_EVERY = 200, 30
STOPPED, TOO_FEW = 75, 69
KEYS = {
    **{"train.dtype": "float64", "train.batch_size": 7, "train.max_steps": STEPS},
    **{"optimizer.lr": 1e-4, "optimizer.eps": 1e-3, "checkpoint.every_steps": SAVE_EVERY},
    **{"output.log_every": 4, "distributed.timeout": 3},
}
MODELS = {
    "built-in": {"model.hidden": [8], "model.batch_norm": True},
    "Python": {"model.name": None, "model.python": "net.py:make", "distributed.timeout": 10},
}
NET = """
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 1

def make():
    return Net(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
"""


@dataclass(frozen=True)
class Fault:
    moment: str | int  # "start", a step, or "end".
    delay: float
    kind: str


@dataclass(frozen=True)
class Draw:
    seed: int
    model: str
    ranks: int
    min_ranks: int
    restarts: int
    faults: list[Fault]


def draw(seed):
    chance = random.Random(seed)
    model = "Python" if chance.random() < 0.05 else "built-in"
    ranks = chance.randint(2, 4 if model == "built-in" else 2)
    edits = ["edit config", "edit data"] if model == "built-in" else ["edit code"] * 4
    kinds = ["kill"] * 3 + ["kill all", "freeze", "stop", "stop and kill", "stop and kill"]
    faults = []
    if chance.random() < 0.3:
        faults.append(Fault("start", chance.uniform(0, 1.5), chance.choice(kinds)))
    for step in sorted(chance.sample(range(4, STEPS - 20), chance.randint(0, 2))):
        faults.append(Fault(step, chance.uniform(0, 0.01), chance.choice(kinds + edits * 2)))
    if not faults or chance.random() < 0.4:
        faults.append(Fault("end", chance.expovariate(50), chance.choice(kinds)))
    # A job whose ranks are all stopped counts as suspended, and would wait for good.
    faults = [
        fault
        for index, fault in enumerate(faults)
        if fault.kind != "freeze" or all(other.kind != "freeze" for other in faults[:index])
    ]
    min_ranks = chance.choice([1, ranks - 1, ranks])
    return Draw(seed, model, ranks, min_ranks, chance.choice([0, 1, 4, 4]), faults)


def write_job(folder, model):
    """Returns the job, whose files are as they were before any edit."""
    save_arrays(folder / "data", shape=(2,), train=346)
    (folder / "net.py").write_text(NET)
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    return Job(folder, KEYS | MODELS[model])


@functools.cache
def reference(model):
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), model)
        job.train(ranks=1)
        return job.weights(), job.records()


def edit(job, what):
    """As an editor does, it puts a new file in the place of the old."""
    folder = job.config.parent
    if what == "data":
        save_arrays(folder / "other", shape=(2,), train=346, seed=1)
        return os.replace(folder / "other/train_x.npy", folder / "data/train_x.npy")
    file = job.config if what == "config" else folder / "net.py"
    text = file.read_text().replace("lr = 0.0001", "lr = 0.01").replace("* 1\n", "* 1.5\n")
    (folder / "edited").write_text(text)
    os.replace(folder / "edited", file)


def inflict(fault, job, launcher, chance):
    has_come = {"start": job.workers, "end": lambda: job.logged_step() >= STEPS - 4}.get(
        fault.moment, lambda: job.logged_step() >= fault.moment
    )
    wait_for(lambda: launcher.poll() is not None or has_come(), f"the moment of {fault}")
    time.sleep(fault.delay)
    workers = job.workers()
    if fault.kind.startswith("edit"):
        edit(job, fault.kind.removeprefix("edit "))
    if fault.kind.startswith("stop"):
        launcher.terminate()
        time.sleep(chance.uniform(0, 0.005))
    if fault.kind == "stop" or not workers:
        return
    for pid in workers if fault.kind == "kill all" else [chance.choice(workers)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP if fault.kind == "freeze" else signal.SIGKILL)


def check(drawn, folder):
    """Returns the exit code, and what the job has printed."""
    job, log = write_job(folder, drawn.model), folder / "output.txt"
    flags = "--min-ranks", drawn.min_ranks, "--max-restarts", drawn.restarts
    chance = random.Random(drawn.seed)
    try:
        with (
            log.open("w") as file,
            job.start(*flags, ranks=drawn.ranks, stdout=file, stderr=file) as launcher,
        ):
            for fault in drawn.faults:
                inflict(fault, job, launcher, chance)
            code = launcher.wait(timeout=120)
        if code != 0:
            saved = max(job.saved_steps(), default=0)
            # A save may be under way, or lost with a rank. One that ends the job has every step.
            behind = 0 if code in (STOPPED, TOO_FEW) else 2 * SAVE_EVERY
            assert saved >= job.logged_step() - behind
            again = write_job(folder, drawn.model).train(*flags, ranks=drawn.ranks).stdout
            assert not saved or f"from step {saved} " in again or "already finished" in again
        weights, records = reference(drawn.model)
        assert largest_difference(job.weights(), weights) < 1e-9
        assert_same_records(job.records(), records)
    except Exception as error:
        raise AssertionError(f"{drawn}\n{log.read_text()[-6000:]}") from error
    return code, log.read_text()


def main(first, count):
    endings, faults, events = Counter(), Counter(), Counter()
    for seed in range(first, first + count):
        drawn = draw(seed)
        faults.update(fault.kind for fault in drawn.faults)
        with tempfile.TemporaryDirectory() as folder:
            try:
                code, text = check(drawn, Path(folder))
            except AssertionError:
                traceback.print_exc()
                code, text = "wrong", ""
        endings[code] += 1
        events.update(it for it in ("; new: ", "turned away", "allstep: restart") if it in text)
        print(f"{drawn}: {code}", flush=True)
    for title, counts in {"faults": faults, "draws that said": events, "endings": endings}.items():
        print(f"{title}: {dict(counts)}")
    return endings["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
