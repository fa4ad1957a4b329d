"""Builds allstep against the installed torch, tests and times it in stages, and prints a table.

It installs nothing, and uses neither the network nor MPI. It exits with 0 only if every chosen test
has passed, but for those that need more GPUs than there are.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from gpu_check import machine
from gpu_check.report import StageResult, print_report
from gpu_check.stages import STAGES, Stage
from gpu_check.suites import Outcome, Runner, list_suites

# The stand-in computes on CPUs, and a rehearsal's times mean nothing.
REHEARSAL_SLACK = 10
VARIABLES = """
variables:
  PYTHON                      the Python whose torch is used (default: .venv's, else python3)
  ALLSTEP_BUILD_DIR           where to build (default: build-gpu/); use one for each Python
  ALLSTEP_REQUIRE_GPUS        how many GPUs there must be (default: 1)
  CMAKE_BUILD_PARALLEL_LEVEL  compilers at a time (default: one for each core)
"""


def stage_named(word: str) -> Stage:
    name, has_budget, seconds = word.partition("=")
    if name not in STAGES:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(STAGES)}")
    if has_budget and not (seconds.isdecimal() and int(seconds) > 0):
        raise argparse.ArgumentTypeError(f"the budget of {word} is not a number of seconds")
    return STAGES[name]._replace(budget=int(seconds)) if has_budget else STAGES[name]


def parse_arguments() -> argparse.Namespace:
    listing = "".join(f"  {s.name:11}{s.budget:4} s  {s.what}\n" for s in STAGES.values())
    parser = argparse.ArgumentParser(
        "scripts/gpu-check.sh",
        description=__doc__,
        epilog=f"stages (by default all but long):\n{listing}{VARIABLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", type=stage_named, metavar="STAGE[=SECONDS]")
    add("--rehearse", action="store_true", help="run on the stand-in device, with tiny models")
    add("--build-only", action="store_true", help="stop after the build, which needs no GPU")
    add("--pack", action="store_true", help="copy the Debian packages that it needs to .gpu-deps/")
    add("--logs", type=Path, metavar="FOLDER", help="for the stages' logs (default: the build's)")
    add("-D", action="append", default=[], dest="cmake", metavar="NAME=VALUE", help="for CMake")
    options = parser.parse_intermixed_args()
    options.stages = options.stages or [s for s in STAGES.values() if s.name != "long"]
    return options


def check(options: argparse.Namespace) -> bool:
    begin = time.monotonic()
    build = Path(os.environ.get("ALLSTEP_BUILD_DIR") or machine.ROOT / "build-gpu").resolve()
    found = machine.inspect(needs_gpus=not (options.rehearse or options.build_only))
    heading = found.describe(options.rehearse)
    print(heading)

    targets = {target for stage in options.stages for target in stage.targets}
    if options.rehearse:
        targets = targets - {"conformance_gpu"} | {"allstep_standin"}
    else:
        targets.add("allstep_cuda")
    built = machine.build(build, sorted(targets), options.cmake)
    if options.build_only:
        return built

    # The build is never cut short. What it or a stage leaves of its budget goes to the next.
    building = next((s for s in options.stages if s.name == "build"), STAGES["build"])
    outcome = Outcome("the build", "passed" if built else "FAILED")
    results = [StageResult(building, time.monotonic() - begin, [outcome])]
    deadline = begin + building.budget
    slack = REHEARSAL_SLACK if options.rehearse else 1
    suites = list_suites(build, ["standin"] if options.rehearse else ["gpu", "multi-gpu"])
    logs = options.logs or build / "gpu-check"
    logs.mkdir(parents=True, exist_ok=True)
    for stage in options.stages:
        if stage is building:
            continue
        print(f"\n== [{time.monotonic() - begin:.0f} s] {stage.name}: {stage.what}")
        start = time.monotonic()
        deadline = max(deadline, start) + stage.budget * slack
        runner = Runner(deadline, 0 if options.rehearse else found.gpus)
        outcomes = runner.run([suite for suite in suites if suite.stage == stage.name])
        results.append(StageResult(stage, time.monotonic() - start, outcomes))
        log = "".join(f"==== {each.name}: {each.verdict}\n{each.output}\n" for each in outcomes)
        (logs / f"{stage.name}.log").write_text(log)
    print(f"\nThe whole output is in {logs}.")
    print_report(heading, results)
    return all(result.passed for result in results)


def main() -> int:
    options = parse_arguments()
    try:
        if options.pack:
            machine.pack()
            return 0
        return 0 if check(options) else 1
    except machine.Unfit as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
