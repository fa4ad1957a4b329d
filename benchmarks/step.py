"""Times a training step with allstep and with PyTorch DDP, on the same weights and batches.

The contenders take turns, each in processes of its own with one thread a rank. Their first losses
must agree. This program does not import torch, which would lower the others' PSS.
"""

import argparse
import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from report import BUILD, HERE, Target, output, print_table, print_targets, with_spread


@dataclass(frozen=True)
class Model:
    kind: str
    steps_per_block: int
    over_alone: float = 0
    under_tuned_ddp: float = 0


MODELS = {
    "mlp-small": Model("mlp", 100, over_alone=1.2, under_tuned_ddp=2.3),
    "mlp-large": Model("mlp", 8, over_alone=1.2, under_tuned_ddp=1.4),
    "cnn": Model("cnn", 6, over_alone=1.05, under_tuned_ddp=1.0),
    "transformer": Model("transformer", 2, over_alone=1.05, under_tuned_ddp=1.0),
    "many-tensors": Model("residual", 5),
    "mlp-huge": Model("mlp", 1),
}
CONTENDERS = ("sharded", "unsharded", "allstep-python", "ddp", "ddp-tuned")
BLOCKS = 7

# By contender, then by what its worker printed.
Samples = dict[str, dict[str, list[float]]]


def measure(
    build: Path,
    name: str,
    ranks: int,
    rounds: int,
    device: str = "cpu",
    contenders: Sequence[str] = CONTENDERS,
) -> Samples:
    model = MODELS[name]
    env = {"ALLSTEP_DEVICE": device, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(build / "python")}
    launch = (build / "bin" / "allstep", "run", "-n", ranks, "--no-python")
    steps = model.steps_per_block * 20 if device == "cuda" else model.steps_per_block * 2 // ranks
    length = (BLOCKS, max(steps, 1))
    if not any((build / "python" / "allstep").glob("_core*.so")):
        contenders = [contender for contender in contenders if contender != "allstep-python"]
    samples: Samples = {contender: defaultdict(list) for contender in contenders}
    with tempfile.TemporaryDirectory(dir=build) as folder:
        case = Path(folder) / "case.safetensors"
        output(sys.executable, HERE / "step_models.py", name, ranks, case, env=env)
        for turn in range(rounds):
            for contender in contenders:
                worker: list[object] = [sys.executable, HERE / "step_torch.py", case, name]
                if contender in ("sharded", "unsharded"):
                    worker = [build / "bin" / "benchmarks" / "step", case, model.kind]
                saves = [f"{folder}/{turn}"] * (contender == "sharded" and name == "mlp-large")
                printed = output(*launch, *worker, contender, *length, *saves, env=env)
                for key, *values in map(str.split, printed.splitlines()):
                    if key in ("losses", "megabytes", "step", "alone", "copy", "save"):
                        samples[contender][key] += map(float, values)
    expected = samples["ddp-tuned"]["losses"]
    for contender, found in samples.items():
        pairs = zip(found["losses"], expected, strict=True)
        if not expected or not all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs):
            raise RuntimeError(f"{name}: {contender} got losses {found['losses']}, not {expected}")
    return samples


def over_alone(found: dict[str, list[float]]) -> list[float]:
    """Each block of steps against the block of forward and backward just before it."""
    return [step / alone for step, alone in zip(found["step"], found["alone"], strict=True)]


def speed_up(samples: Samples, contender: str = "sharded") -> float:
    return median(samples["ddp-tuned"]["step"]) / median(samples[contender]["step"])


def print_results(results: dict[str, Samples], ranks: int) -> None:
    contenders = list(next(iter(results.values())))
    ours = [contender for contender in contenders if contender in ("sharded", "unsharded")]
    print_table(
        f"Milliseconds per step at {ranks} ranks",
        ["Model", "alone", *contenders, *(f"{c} / alone" for c in ours), "ddp-tuned / sharded"],
        [
            [
                name,
                with_spread(samples["sharded"]["alone"]),
                *(with_spread(found["step"]) for found in samples.values()),
                *(with_spread(over_alone(samples[contender])) for contender in ours),
                f"{speed_up(samples):.2f}",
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
        if model.over_alone:
            yield Target(f"{name}: step / alone", median(over_alone(ours)), most=model.over_alone)
            yield Target(f"{name}: tuned DDP / step", speed_up(samples), model.under_tuned_ddp)
        if name in ("mlp-large", "transformer"):
            ddp = min(max(found["megabytes"]) for c, found in samples.items() if "ddp" in c)
            yield Target(f"{name}: PSS / DDP's", max(ours["megabytes"]) / ddp, most=1.0)
        if name == "mlp-large":
            stall = median(ours["save"]) / median(ours["copy"])
            yield Target(f"{name}: a save's stall / a copy of the state", stall, most=2.0)
            if "allstep-python" in samples:
                ratio = speed_up(samples, "allstep-python")
                yield Target(f"{name}: tuned DDP / step in Python", ratio, 1.3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    results = {
        name: measure(options.build.resolve(), name, options.ranks, options.rounds, options.device)
        for name in options.models
    }
    print_results(results, options.ranks)
    applies = (options.device, options.ranks) == ("cpu", 2)
    return 0 if print_targets(list(targets(results)) if applies else []) else 1


if __name__ == "__main__":
    sys.exit(main())
