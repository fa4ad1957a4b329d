"""A training step in C++, beside tuned DDP in Python, on the same weights and batches.

The two jobs stay alive and take turns at short blocks of steps. Their first losses must agree.
"""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jobs import HERE
from results import faster, part_parser, record

# By model: the steps of a block on CPUs, and the least speed-up there.
MODELS = {"MLP 256": (50, 3.0), "MLP 2048": (4, 1.4), "Transformer": (1, 1.1)}


class Worker:
    """A running job. Each rank takes a byte from its input as the word to time one block."""

    def __init__(self, process: "subprocess.Popen[str]", ranks: int) -> None:
        self.process, self.ranks = process, ranks

    def read(self, key: str) -> list[float]:
        assert self.process.stdout is not None
        for first, *figures in filter(None, map(str.split, self.process.stdout)):
            if first == key:
                return [float(figure) for figure in figures]
        raise RuntimeError(f"{self.process.args!r} ended early")

    def take_turn(self) -> float:
        assert self.process.stdin is not None
        print("." * self.ranks, end="", file=self.process.stdin, flush=True)
        return self.read("step")[0]


@contextlib.contextmanager
def started(build: Path, ranks: int, *command: object) -> Iterator[Worker]:
    launch = build / "bin" / "allstep", "run", "-n", ranks, "--no-python"
    words = [str(word) for word in (*launch, *command)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        yield Worker(job, ranks)


def measure(build: Path, model: str, ranks: int, steps: int, turns: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        case = Path(folder) / "case.safetensors"
        script = sys.executable, HERE / "step_ddp.py", case, steps, model
        ddp = stack.enter_context(started(build, ranks, *script))
        expected = ddp.read("losses")
        ours = stack.enter_context(
            started(build, ranks, build / "bin/benchmarks/step", case, steps)
        )
        losses = ours.read("losses")
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(losses, expected, strict=True)):
            raise RuntimeError(f"{model}: the losses are {losses}, but DDP's are {expected}")
        times = [(ddp.take_turn(), ours.take_turn()) for _ in range(1 + turns)][1:]
    return {"DDP": [it for it, _ in times], "allstep": [it for _, it in times]}


def main() -> None:
    parser = part_parser(__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ |= {"ALLSTEP_DEVICE": options.device, "PYTHONPATH": str(options.build / "python")}
    on_gpus = options.device == "cuda"
    for model in options.rows or ([*MODELS][:1] if options.quick else MODELS):
        steps, least = MODELS[model]
        turns = 1 if options.quick else 9
        times = measure(options.build, model, options.ranks, steps * (20 if on_gpus else 1), turns)
        record("cpp-steps", model, times, faster("DDP", 1 if on_gpus else least))


if __name__ == "__main__":
    main()
