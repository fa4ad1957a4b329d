"""Times one DDP script on mlp-large, at two ranks, under the backends gloo and allstep.

Both jobs stay alive and take turns at short blocks of steps. They must end with the same weights,
bit for bit. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from report import BUILD, HERE, Target, print_table, print_targets, with_spread
from step import Contender, ratios

RANKS = 2
STEPS_PER_BLOCK = 3
WARM_UP_TURNS = 2


def measure(build: Path, script: str, turns: int) -> dict[str, list[float]]:
    env = {"ALLSTEP_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(build / "python")}
    launch = (build / "bin" / "allstep", "run", "-n", RANKS, "--no-python", sys.executable)
    jobs = {
        backend: Contender(
            (*launch, HERE / "backend_ddp.py", backend, "mlp-large", script, STEPS_PER_BLOCK),
            RANKS,
            env,
        )
        for backend in ("gloo", "allstep")
    }
    times: dict[str, list[float]] = {backend: [] for backend in jobs}
    try:
        for _ in range(WARM_UP_TURNS + turns):
            for backend, job in jobs.items():
                times[backend] += job.take_turn()["step"]
    finally:
        weights = {job.process.communicate(timeout=300)[0] for job in jobs.values()}
    if len(weights) != 1 or not min(weights).startswith("weights"):
        raise RuntimeError(f"{script}: the backends end with different weights: {weights}")
    return {backend: found[WARM_UP_TURNS:] for backend, found in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--script", action="append", choices=("ddp", "ddp-tuned"))
    options = parser.parse_args()
    rows, targets = [], []
    for script in options.script or ("ddp", "ddp-tuned"):
        times = measure(options.build.resolve(), script, options.turns)
        speed_ups = ratios(times["gloo"], times["allstep"])
        rows.append([script, *map(with_spread, (times["gloo"], times["allstep"], speed_ups))])
        targets.append(Target(f"gloo / allstep, {script}", median(speed_ups), least=1.2))
    print_table("Milliseconds per step", ("Script", "gloo", "allstep", "gloo / allstep"), rows)
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
