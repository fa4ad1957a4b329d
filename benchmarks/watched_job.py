"""Starts a training job and watches it from outside, for recovery.py and data_scaling.py."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
DEMO = SOURCE / "configs" / "fashion-mnist.toml"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Command = Sequence[str | Path]


def train_command(build: Path, out: Path, *assignments: str) -> Command:
    """The demo job on two CPU ranks, with overrides."""
    overrides = [
        f"--set={text}" for text in ("train.device=cpu", f"output.dir={out}", *assignments)
    ]
    return [build / "bin" / "allstep", "train", DEMO, "-n", "2", *overrides]


class Job:
    def __init__(self, process: "subprocess.Popen[bytes]", out: Path) -> None:
        self.process = process
        self.out = out

    def step(self) -> int:
        """The step of the last line of metrics.jsonl, or 0."""
        with contextlib.suppress(FileNotFoundError), open(self.out / "metrics.jsonl", "rb") as log:
            start = log.seek(max(log.seek(0, 2) - 1000, 0))
            lines = log.read().split(b"\n")[1 if start else 0 : -1]
            if lines:
                return int(json.loads(lines[-1])["step"])
        return 0

    def wait_until(self, condition: Callable[[], bool], deadline: float = 600) -> None:
        end = time.monotonic() + deadline
        while not condition():
            if self.process.poll() is not None or time.monotonic() > end:
                raise RuntimeError(f"the job ended or stalled: {self.process.args!r}")
            time.sleep(0.005)

    def workers(self) -> list[int]:
        """The launcher's descendants that have no children."""
        leaves, pending = [], [self.process.pid]
        while pending:
            pid = pending.pop()
            with contextlib.suppress(OSError):
                lists = Path(f"/proc/{pid}/task").glob("*/children")
                children = [int(child) for file in lists for child in file.read_text().split()]
                pending += children
                leaves += [] if children else [pid]
        return sorted(leaves)

    def megabytes(self, field: str = "Pss") -> float:
        """A field of smaps_rollup, summed over the workers."""
        kilobytes = 0
        for pid in self.workers():
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                kilobytes += sum(
                    int(line.split()[1]) for line in lines if line.startswith(f"{field}:")
                )
        return kilobytes * 1024 / 1e6


@contextlib.contextmanager
def running(command: Command, out: Path) -> Iterator[Job]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield Job(process, out)
        finally:
            process.terminate()
