"""A float32 all-reduce with allstep's CPU backends, beside bare Open MPI and Gloo.

Every worker is pinned to a core, and checks its sums.
"""

import json
import sys
from collections import defaultdict

from jobs import HERE, output
from results import faster, part_parser, record

KIB, MIB = 1 << 10, 1 << 20
# By bytes: the row's name, and the least speed-up over Open MPI on buckets and on other memory.
SIZES = {
    4: ("4 B", 0, 0),
    4 * KIB: ("4 KiB", 2, 1),
    64 * KIB: ("64 KiB", 2, 1.5),
    MIB: ("1 MiB", 3, 1.5),
    25 * MIB: ("25 MiB", 3, 1.5),
    100 * MIB: ("100 MiB", 3, 1.5),
}


def main() -> None:
    options = part_parser(__doc__).parse_args()
    programs = options.build / "bin"
    sizes = ",".join(str(size) for size in SIZES if size < MIB or not options.quick)
    flags = "--bytes", sizes, "--json"
    shm = programs / "allstep", "bench", "-n2", "--backend", "shm", *flags, "--memory"
    mpirun = "mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", 2
    launch = programs / "allstep", "run", "-n2", "--no-python"
    commands: dict[str, tuple[object, ...]] = {
        "Gloo": (*launch, sys.executable, HERE / "all_reduce_gloo.py", sizes),
        "Open MPI": (*mpirun, programs / "benchmarks" / "bare_mpi", *flags),
        "allstep on MPI": (*mpirun, programs / "allstep-bench", "--backend", "mpi", *flags),
        "Ordinary": (*shm, "ordinary"),
        "Bucket": (*shm, "bucket"),
    }
    times: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for contender in [*commands] * (1 if options.quick else 3):
        for line in map(json.loads, output(*commands[contender]).splitlines()):
            times[line["bytes"]][contender].append(line["microseconds"])
    for size, figures in times.items():
        name, bucket, ordinary = SIZES[size]
        targets = faster("Open MPI", bucket, "Bucket"), faster("Open MPI", ordinary, "Ordinary")
        record("all-reduce", name, figures, *targets, unit="µs")


if __name__ == "__main__":
    main()
