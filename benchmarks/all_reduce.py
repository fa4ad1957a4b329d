"""Times a float32 all-reduce with allstep's CPU backends, bare Open MPI and Gloo, in turns.

Every worker checks its sums.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from report import BUILD, HERE, Target, output, print_table, print_targets, with_spread

KIB = 1 << 10
MIB = 1 << 20
SIZES = (4, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 100 * MIB)

# Microseconds by contender, then by size.
Samples = dict[str, dict[int, list[float]]]


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def measure(build: Path, ranks: int, rounds: int, sizes: Sequence[int] = SIZES) -> Samples:
    programs, listed = build / "bin", ",".join(map(str, sizes))
    flags = ("--bytes", listed, "--json")
    shm = (programs / "allstep", "bench", "-n", ranks, "--backend", "shm", *flags, "--memory")
    mpirun = ["mpirun", "--allow-run-as-root", "-n", ranks]
    if ranks > len(os.sched_getaffinity(0)):
        mpirun += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    else:
        mpirun += ["--use-hwthread-cpus"]
    launch = (programs / "allstep", "run", "-n", ranks, "--no-python")
    commands: dict[str, Sequence[object]] = {
        "shm, bucket": (*shm, "bucket"),
        "shm, ordinary": (*shm, "ordinary"),
        "mpi": (*mpirun, programs / "allstep-bench", "--backend", "mpi", *flags),
        "bare Open MPI": (*mpirun, programs / "benchmarks" / "bare_mpi", *flags),
        "Gloo": (*launch, sys.executable, HERE / "all_reduce_gloo.py", listed),
    }
    samples: Samples = {name: defaultdict(list) for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            printed = output(*command, env={"ALLSTEP_DEVICE": "cpu", "OMP_NUM_THREADS": "1"})
            for line in map(json.loads, printed.splitlines()):
                samples[name][line["bytes"]].append(line["microseconds"])
    return samples


def speed_up(samples: Samples, name: str, size: int) -> float:
    return median(samples["bare Open MPI"][size]) / median(samples[name][size])


def print_results(samples: Samples, ranks: int) -> None:
    ours = ("shm, bucket", "shm, ordinary", "mpi")
    print_table(
        f"Microseconds per all-reduce at {ranks} ranks",
        ["Size", *samples, *(f"bare / {name}" for name in ours)],
        [
            [
                size_name(size),
                *(with_spread(found[size]) for found in samples.values()),
                *(f"{speed_up(samples, name, size):.2f}" for name in ours),
            ]
            for size in samples["mpi"]
        ],
    )


def targets(samples: Samples) -> Iterator[Target]:
    """They are set for two ranks."""
    least = {
        "shm, bucket": {size: 3.0 if size >= MIB else 2.0 for size in SIZES if size > 4},
        "shm, ordinary": {4: 1.0} | {size: 1.5 for size in SIZES if size >= 64 * KIB},
        "mpi": {size: 0.91 for size in SIZES if size >= MIB},
    }
    for name, by_size in least.items():
        for size, ratio in by_size.items():
            what = f"{size_name(size)}: bare Open MPI / {name}"
            yield Target(what, speed_up(samples, name, size), ratio)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    samples = measure(options.build, options.ranks, options.rounds)
    print_results(samples, options.ranks)
    return 0 if print_targets(list(targets(samples)) if options.ranks == 2 else []) else 1


if __name__ == "__main__":
    sys.exit(main())
