"""Runs the benchmarks on two CPU ranks, with the build of scripts/test.sh.

Each part keeps its rows in BUILD/benchmark-results as they come, so a part that fails loses nothing
of the others, and can be run again by itself. Exits with 1 if a part fails or a target is missed.
"""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from results import RESULTS_VARIABLE, part_parser, read_rows

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Part:
    file: Path
    ranks: int = 0  # Without ranks, the program starts its own jobs.
    deadline: float = 240


PARTS = {
    **{file.stem: Part(file, ranks=2) for file in sorted(HERE.glob("features/*.py"))},
    "slow_link": Part(HERE / "slow_link.py"),
}


def run_part(part: Part, build: Path, results: Path, flags: list[str]) -> bool:
    """Returns whether the part came to its end."""
    command: list[str | Path] = [sys.executable, part.file, "--build", build, *flags]
    if part.ranks:
        command[:0] = build / "bin" / "allstep", "run", f"-n{part.ranks}", "--no-python"
    environment = os.environ | {
        RESULTS_VARIABLE: str(results),
        "ALLSTEP_DEVICE": "cpu",
        "OMP_NUM_THREADS": "1",
        "PYTHON_EXEC": sys.executable,
        "PYTHONPATH": f"{build / 'python'}:{HERE}",
    }
    results.write_text("")
    bounded = ["timeout", "--kill-after=10", str(part.deadline), *command]
    return subprocess.run(bounded, env=environment).returncode == 0


def main() -> int:
    parser = part_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}; there are {', '.join(PARTS)}")
    build = options.build.resolve()
    folder = build / "benchmark-results"
    folder.mkdir(exist_ok=True)
    flags = ["--quick"] * options.quick + ["--rows", *options.rows] * bool(options.rows)

    faults = []
    for name in options.parts or PARTS:
        start, results = time.monotonic(), folder / f"{name}.jsonl"
        if not run_part(PARTS[name], build, results, flags):
            faults.append(f"Failed: {name}")
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
        if not options.quick:
            rows = read_rows(results)
            faults += [f"Missed: {it}" for it in rows if not all(map(it.meets, it.targets))]
    print("\n".join(faults) or "Nothing failed, and no target was missed.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
