"""Measures what `allstep run` costs, beside torchrun in the same run.

Both start `true`, so the time is all the launcher's. Memory is the sum of the peak resident sizes
of the launcher's own processes, which counts the pages that they share more than once.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

TARGET_MILLISECONDS = 20
TARGET_MEGABYTES = 10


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--rounds", type=int, default=5, help="times of torchrun for each size")
    options = parser.parse_args()
    allstep = [str(options.build / "bin" / "allstep"), "run"]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]

    print("| Workers | allstep run | torchrun | Ratio | allstep run | torchrun | Ratio |")
    print("|---|---|---|---|---|---|---|")
    met = True
    for workers in (2, 256):
        ours: list[float] = []
        theirs: list[float] = []
        for _ in range(options.rounds):
            theirs.append(milliseconds(torchrun, workers))
            ours.extend(milliseconds(allstep, workers) for _ in range(10))
        our_time, their_time = statistics.median(ours), statistics.median(theirs)
        our_size, their_size = megabytes(allstep, workers), megabytes(torchrun, workers)
        print(
            f"| {workers} | {our_time:.1f} ms | {their_time:.0f} ms | {their_time / our_time:.0f} "
            f"| {our_size:.1f} MB | {their_size:.0f} MB | {their_size / our_size:.0f} |"
        )
        if workers == 2:
            met = our_time < TARGET_MILLISECONDS and our_size < TARGET_MEGABYTES
    verdict = "met" if met else "MISSED"
    print(f"\nTwo workers in under {TARGET_MILLISECONDS} ms and {TARGET_MEGABYTES} MB: {verdict}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
