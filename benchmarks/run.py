"""Runs the benchmarks of steps and of all-reduce at 2, 4 and 8 CPU ranks, and prints Markdown.

It needs the build of scripts/test.sh, and exits with 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import all_reduce
import step
from report import BUILD, HERE, print_targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--plot", type=Path, help="an image file for the results at 2 ranks")
    options = parser.parse_args()
    build = options.build.resolve()

    steps = {
        name: step.measure(build, name, ranks=2, turns=step.TURNS if model.over_lock_step else 9)
        for name, model in step.MODELS.items()
    }
    step.print_results(steps, 2)
    sums = all_reduce.measure(build, ranks=2, rounds=9)
    all_reduce.print_results(sums, 2)
    for ranks in (4, 8):
        crowded = {
            name: step.measure(build, name, ranks, turns=9, contenders=("sharded", "ddp-tuned"))
            for name in ("mlp-small", "mlp-large")
        }
        step.print_results(crowded, ranks)
        all_reduce.print_results(all_reduce.measure(build, ranks, rounds=1), ranks)
    if options.plot:
        results = json.dumps({"steps": steps, "sums": sums})
        plot = [sys.executable, str(HERE / "plot.py"), str(options.plot)]
        subprocess.run(plot, input=results, text=True, check=True)
    return 0 if print_targets([*step.targets(steps), *all_reduce.targets(sums)]) else 1


if __name__ == "__main__":
    sys.exit(main())
