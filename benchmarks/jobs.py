"""For the parts that start their own jobs: running a program, and watching a job from outside."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone")


def output(*command: object, env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, env={**os.environ, **(env or {})}, capture_output=True, text=True
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def tune_like_allstep() -> None:
    """Gives a PyTorch worker the allocator settings and the pinning that the trainer has."""
    import allstep

    allstep.tune_allocator()
    cores = sorted(os.sched_getaffinity(0))
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if share := len(cores) // ranks:
        os.sched_setaffinity(0, cores[rank * share :][:share])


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

    def wait_until(self, condition: Callable[[], bool], deadline: float = 60) -> None:
        end = time.monotonic() + deadline
        while not condition():
            if self.process.poll() is not None or time.monotonic() > end:
                printed = (self.out / "output.txt").read_text()
                raise RuntimeError(f"the job ended or stalled: {self.process.args!r}\n{printed}")
            time.sleep(0.002)

    def next_step(self) -> tuple[int, float]:
        """Waits for a step to finish, and gives its number and the time. A restart counts down."""
        steps = [self.step()]

        def has_risen() -> bool:
            steps.append(self.step())
            return steps[-1] > steps[-2]

        self.wait_until(has_risen)
        return steps[-1], time.monotonic()

    def milliseconds_a_step(self, seconds: float) -> float:
        first, start = self.next_step()
        time.sleep(seconds)
        last, end = self.next_step()
        return (end - start) * 1e3 / (last - first)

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


@contextlib.contextmanager
def running(*command: object, out: Path) -> Iterator[Job]:
    """Starts a job that logs each step to metrics.jsonl in the new folder `out`."""
    out.mkdir()
    words = [str(word) for word in command]
    with (
        open(out / "output.txt", "w") as printed,
        subprocess.Popen(words, stdout=printed, stderr=printed) as process,
    ):
        try:
            yield Job(process, out)
        finally:
            process.terminate()
