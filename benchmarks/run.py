"""Runs the benchmarks on two CPU ranks, with the build of scripts/test.sh.

A run of all parts writes their tables and the chart into the docs. Each part keeps its rows in
BUILD/benchmark-results as they come, so a part that fails loses nothing of the others, and can be
run again by itself. Exits with 1 if a part fails or a target is missed.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pages
from jobs import HERE, output
from results import RESULTS_VARIABLE, part_parser, read_rows


@dataclass(frozen=True)
class Part:
    file: Path
    ranks: int = 0  # Without ranks, the program starts its own jobs.
    deadline: float = 240


PARTS = {
    **{file.stem: Part(file, ranks=2) for file in sorted(HERE.glob("features/*.py"))},
    "slow_link": Part(HERE / "slow_link.py", deadline=360),
    "step": Part(HERE / "step.py"),
    "frameworks": Part(HERE / "frameworks.py", deadline=480),
    "all_reduce": Part(HERE / "all_reduce.py"),
    "images": Part(HERE / "images.py"),
    "config_jobs": Part(HERE / "config_jobs.py"),
    "launch": Part(HERE / "launch.py"),
    "tables": Part(HERE / "tables.py"),
    "memory": Part(HERE / "memory.py", ranks=4),
}


def describe_origin() -> str:
    """The commit and the machine. The docs, which a run rewrites, do not count as a change."""
    commit = "an unknown commit"
    with contextlib.suppress(OSError, RuntimeError):  # The sources may have come without git.
        git = "git", "-C", HERE.parent
        commit = "commit " + output(*git, "log", "-1", "--format=%h").strip()
        if output(*git, "status", "--porcelain", "--", ":!docs", ":!*.md"):
            commit += " with changes"
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = f"{len(os.sched_getaffinity(0))} cores ({names[0] if names else os.uname().machine})"
    return f"{commit}, on {cpu}, with torch {version('torch')}"


def run_part(part: Part, options: argparse.Namespace, results: Path) -> bool:
    """Returns whether the part came to its end."""
    build = options.build.resolve()
    command = [sys.executable, part.file, "--build", build, *["--quick"] * options.quick]
    command += ["--rows", *options.rows] * bool(options.rows)
    if part.ranks:
        command[:0] = build / "bin" / "allstep", "run", f"-n{part.ranks}", "--no-python"
    environment = os.environ | {
        RESULTS_VARIABLE: str(results.resolve()),
        "ALLSTEP_DEVICE": "cpu",
        "OMP_NUM_THREADS": "1",
        "PYTHON_EXEC": sys.executable,
        "PYTHONPATH": f"{build / 'python'}:{HERE}",
    }
    # `timeout` passes a signal on to all that the part has started.
    bounded = ["timeout", "--kill-after=10", str(part.deadline), *map(str, command)]
    with subprocess.Popen(bounded, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            return process.wait() == 0
        finally:
            process.terminate()


def parse_arguments() -> argparse.Namespace:
    parser = part_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--docs", action="store_true", help="write the docs after some parts too")
    parser.add_argument("--only-docs", action="store_true", help="write what was measured before")
    parser.add_argument("--docs-folder", type=Path, default=HERE.parent / "docs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}; there are {', '.join(PARTS)}")
    if options.rows and len(options.parts) != 1:
        parser.error("--rows needs one part, named before it")
    options.docs |= options.only_docs or not (options.parts or options.quick)
    return options


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a running part is ended.
    folder = options.build / ("benchmark-trials" if options.quick else "benchmark-results")
    folder.mkdir(exist_ok=True)
    files = {name: folder / f"{name}.jsonl" for name in PARTS}
    chosen = options.parts or [*PARTS]
    origin, faults = describe_origin(), []
    for name in [] if options.only_docs else chosen:
        with open(files[name], "a" if options.rows else "w") as file:
            print(json.dumps(origin), file=file)
        start = time.monotonic()
        if not run_part(PARTS[name], options, files[name]):
            faults.append(f"Failed: {name}")
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)

    stored = {name: read_rows(file) for name, file in files.items() if file.exists()}
    if not options.quick:
        rows = [row for name in chosen for _, row in stored.get(name, [])]
        faults += [f"Missed: {row}" for row in rows if not all(map(row.meets, row.targets))]
    print("\n".join(faults) or "No part has failed, and no target was missed.", flush=True)
    if options.docs and (measured := [it for each in stored.values() for it in each]):
        pages.write_tables(options.docs_folder, measured)
        pages.draw_chart(options.docs_folder / "performance.png", measured)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
