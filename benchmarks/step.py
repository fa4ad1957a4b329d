"""Times a training step with allstep and with PyTorch DDP, on the same weights and batches.

Each contender has processes of its own, with one thread a rank. It first runs by itself, for its
memory and its first losses, which must agree with DDP's. Then all stay alive and take turns at
short blocks of steps, so that a machine whose speed drifts treats them alike. This program does not
import torch, which would lower the others' PSS.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from report import BUILD, HERE, Target, output, print_table, print_targets, with_spread


@dataclass(frozen=True)
class Model:
    kind: str
    steps_per_block: int
    over_lock_step: float = 0
    under_tuned_ddp: float = 0


MODELS = {
    "mlp-small": Model("mlp", 50, over_lock_step=1.2, under_tuned_ddp=2.3),
    "mlp-large": Model("mlp", 4, over_lock_step=1.2, under_tuned_ddp=1.4),
    "cnn": Model("cnn", 3, over_lock_step=1.05, under_tuned_ddp=1.0),
    "transformer": Model("transformer", 2, over_lock_step=1.05, under_tuned_ddp=1.0),
    "many-tensors": Model("residual", 3),
    "mlp-huge": Model("mlp", 1),
}
PLOTTED = ("sharded", "unsharded", "allstep-python", "ddp", "ddp-tuned")
CONTENDERS = ("unverified", *PLOTTED)
BASELINES = ("alone", "lock-step")
TURNS = 40

# By contender, then by what its worker printed.
Samples = dict[str, dict[str, list[float]]]


class Contender:
    """A running job. Each rank takes a byte from its input as the word to time one block."""

    def __init__(self, command: Sequence[object], ranks: int, env: Mapping[str, str]) -> None:
        self.ranks = ranks
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read_until(self, last: str) -> dict[str, list[float]]:
        assert self.process.stdout is not None
        found = {}
        for key, *values in filter(None, map(str.split, self.process.stdout)):
            if key in ("losses", "megabytes", "alone", "lock-step", "step", "copy", "save"):
                found[key] = [float(value) for value in values]
            if key == last:
                return found
        raise RuntimeError(f"{self.process.args!r} ended early")

    def take_turn(self) -> dict[str, list[float]]:
        assert self.process.stdin is not None
        print("." * self.ranks, end="", file=self.process.stdin, flush=True)
        return self.read_until("step")

    def close(self) -> None:
        self.process.communicate(timeout=300)


def measure(
    build: Path,
    name: str,
    ranks: int,
    turns: int = TURNS,
    device: str = "cpu",
    contenders: Sequence[str] = CONTENDERS,
) -> Samples:
    model = MODELS[name]
    env = {"ALLSTEP_DEVICE": device, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(build / "python")}
    steps = model.steps_per_block * 20 if device == "cuda" else model.steps_per_block * 2 // ranks
    if not any((build / "python" / "allstep").glob("_core*.so")):
        contenders = [contender for contender in contenders if contender != "allstep-python"]
    samples: Samples = {contender: defaultdict(list) for contender in contenders}
    with tempfile.TemporaryDirectory(dir=build) as folder, contextlib.ExitStack() as stack:
        case = Path(folder) / "case.safetensors"
        output(sys.executable, HERE / "step_models.py", name, ranks, case, env=env)

        def start(contender: str, *more: str) -> contextlib.closing[Contender]:
            worker: list[object] = [sys.executable, HERE / "step_torch.py", case, name]
            if contender in ("sharded", "unsharded", "unverified"):
                worker = [build / "bin" / "benchmarks" / "step", case, model.kind]
            launch = (build / "bin" / "allstep", "run", "-n", ranks, "--no-python")
            command = (*launch, *worker, contender, max(steps, 1), *more)
            return contextlib.closing(Contender(command, ranks, env))

        for contender in contenders:
            saves = contender == "sharded" and name == "mlp-large"
            with start(contender, *[f"{folder}/checkpoints"] * saves) as job:
                samples[contender].update(job.read_until("save" if saves else "megabytes"))
        jobs = {contender: stack.enter_context(start(contender)) for contender in contenders}
        for job in jobs.values():
            job.take_turn()  # Waits until it is up.
        for _ in range(turns):
            for contender, job in jobs.items():
                for key, values in job.take_turn().items():
                    samples[contender][key] += values
    expected = samples["ddp-tuned"]["losses"]
    for contender, found in samples.items():
        pairs = zip(found["losses"], expected, strict=True)
        if not expected or not all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs):
            raise RuntimeError(f"{name}: {contender} got losses {found['losses']}, not {expected}")
    return samples


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Each block against the other's of the same turn."""
    return [a / b for a, b in zip(above, below, strict=True)]


def over_lock_step(found: dict[str, list[float]]) -> list[float]:
    """Forward and backward that wait for the slower rank after each step, as training must."""
    return ratios(found["step"], found["lock-step"])


def speed_ups(samples: Samples, contender: str = "sharded") -> list[float]:
    return ratios(samples["ddp-tuned"]["step"], samples[contender]["step"])


def print_results(results: dict[str, Samples], ranks: int) -> None:
    contenders = list(next(iter(results.values())))
    ours = [contender for contender in contenders if contender in ("sharded", "unsharded")]
    print_table(
        f"Milliseconds per step at {ranks} ranks",
        [
            "Model",
            *BASELINES,
            *contenders,
            *(f"{c} / lock-step" for c in ours),
            "ddp-tuned / sharded",
        ],
        [
            [
                name,
                *(with_spread(samples["sharded"][baseline]) for baseline in BASELINES),
                *(with_spread(found["step"]) for found in samples.values()),
                *(with_spread(over_lock_step(samples[contender])) for contender in ours),
                with_spread(speed_ups(samples)),
            ]
            for name, samples in results.items()
        ],
    )
    print_table(
        f"Peak PSS of rank 0 in MB at {ranks} ranks",
        ["Model", *contenders],
        [
            [name, *(f"{max(found['megabytes']):.0f}" for found in samples.values())]
            for name, samples in results.items()
        ],
    )


def targets(results: dict[str, Samples]) -> Iterator[Target]:
    """They are set for two CPU ranks."""
    for name, samples in results.items():
        model, ours = MODELS[name], samples["sharded"]
        if model.over_lock_step:
            yield Target(
                f"{name}: step / lock-step", median(over_lock_step(ours)), most=model.over_lock_step
            )
            speed_up = median(speed_ups(samples))
            yield Target(f"{name}: tuned DDP / step", speed_up, model.under_tuned_ddp)
        if "unverified" in samples:
            cost = median(ratios(ours["step"], samples["unverified"]["step"]))
            yield Target(f"{name}: step / step without verify_replicas", cost, most=1.01)
        if name in ("mlp-large", "transformer"):
            ddp = min(max(found["megabytes"]) for c, found in samples.items() if "ddp" in c)
            yield Target(f"{name}: PSS / DDP's", max(ours["megabytes"]) / ddp, most=1.0)
        if name == "mlp-large":
            stall = median(ours["save"]) / median(ours["copy"])
            yield Target(f"{name}: a save's stall / a copy of the state", stall, most=2.0)
            if "allstep-python" in samples:
                ratio = median(speed_ups(samples, "allstep-python"))
                yield Target(f"{name}: tuned DDP / step in Python", ratio, 1.3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=TURNS)
    options = parser.parse_args()
    results = {
        name: measure(options.build.resolve(), name, options.ranks, options.turns, options.device)
        for name in options.models
    }
    print_results(results, options.ranks)
    applies = (options.device, options.ranks) == ("cpu", 2)
    return 0 if print_targets(list(targets(results)) if applies else []) else 1


if __name__ == "__main__":
    sys.exit(main())
