"""Measures what `allstep run` costs, beside torchrun in the same run.

Both start `true`, so the time is all the launcher's. Memory is the sum of the peak resident sizes
of the launcher's own processes, which counts the pages that they share more than once.
"""

import subprocess
import time
from pathlib import Path

from jobs import TORCHRUN
from results import faster, part_parser, record


def milliseconds(launcher: list[str], workers: int) -> float:
    command = [*launcher, f"--nproc-per-node={workers}", "--no-python", "true"]
    start = time.perf_counter()
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1e3


def status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def megabytes(launcher: list[str], workers: int) -> float:
    # Each worker names its parent, then waits for the end of its input.
    worker = ["--no-python", "sh", "-c", "echo $PPID; exec cat"]
    with subprocess.Popen(
        [*launcher, f"--nproc-per-node={workers}", *worker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout is not None
        own = {process.pid, *(int(process.stdout.readline()) for _ in range(workers))}
        kibibytes = sum(int(status(pid)["VmHWM"].split()[0]) for pid in own)
        process.communicate()
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return kibibytes * 1024 / 1e6


def main() -> None:
    options = part_parser(__doc__).parse_args()
    launchers = {"torchrun": [*TORCHRUN], "allstep": [str(options.build / "bin/allstep"), "run"]}
    for workers in (2,) if options.quick else (2, 256):
        times: dict[str, list[float]] = {name: [] for name in launchers}
        for name in [*launchers] * (1 if options.quick else 2):
            times[name].append(milliseconds(launchers[name], workers))
        record("launch", f"Starting and reaping {workers} workers", times, faster("torchrun", 10))
        sizes = {name: [megabytes(launcher, workers)] for name, launcher in launchers.items()}
        record("launch", f"Memory with {workers} workers", sizes, faster("torchrun", 10), unit="MB")


if __name__ == "__main__":
    main()
