"""Times a transformer's step between two hosts, beside DDP on Gloo and beside no compression.

The hosts are network namespaces, so this needs root. The contenders take turns at single steps in
the same two processes, so they have the same cores, threads and allocator. It exits with 1 if a
target is missed.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from results import RESULTS_VARIABLE, Row, Target, faster, part_parser, record, within

HERE = Path(__file__).resolve().parent
# The worker's contenders in each table.
TABLES = {"slow_link": ["DDP", "allstep"], "fast_link": ["uncompressed", "allstep"]}


@dataclass(frozen=True)
class Race:
    title: str
    rate: str | None  # As tc takes it. None leaves the link as fast as the kernel is.
    settings: list[str]  # The worker's, for all contenders.
    target: Target
    turns: int = 5
    by_default: bool = True

    @property
    def table(self) -> str:
        return "slow_link" if self.rate else "fast_link"


LOSES_LITTLE = within(1.02, of="uncompressed")
RACES = {
    "autocast": Race("250 Mbit/s, bfloat16 autocast", "250mbit", ["autocast"], faster("DDP", by=2)),
    "float32": Race("500 Mbit/s, float32", "500mbit", [], faster("DDP", by=1.1), turns=15),
    "half": Race(
        "250 Mbit/s, float32 sent as 16 bits", "250mbit", ["half"], faster("DDP"), by_default=False
    ),
    "fast-autocast": Race("bfloat16 autocast", None, ["autocast"], LOSES_LITTLE, turns=21),
    "fast-float32": Race("float32", None, [], LOSES_LITTLE, turns=11),
    "sharded": Race(
        "250 Mbit/s, bfloat16 autocast, sharded optimizer",
        "250mbit",
        ["autocast", "sharded"],
        faster("DDP"),
        by_default=False,
    ),
    "compiled": Race(
        "500 Mbit/s, float32, compiled", "500mbit", ["compiled"], faster("DDP"), by_default=False
    ),
}


def run_race(race: Race, build: Path, quick: bool) -> dict[str, list[float]]:
    namespaces = import_module("support.namespaces")
    with namespaces.cluster() as hosts:
        for host in hosts if race.rate else ():
            host.limit_sending(race.rate)
        job = {
            "master": hosts[0].address,
            "contenders": TABLES[race.table],
            "settings": race.settings,
            "layers": 1 if quick else 6,
            "turns": 1 if quick else race.turns,
        }
        python = ("-x", f"PYTHONPATH={build / 'python'}", sys.executable)
        worker = (HERE / "slow_link_worker.py", json.dumps(job))
        command = namespaces.mpirun_across(hosts, (1, 1), *python, *worker)
        printed = subprocess.check_output([str(word) for word in command], text=True, timeout=600)
    times: dict[str, list[float]] = json.loads(printed.splitlines()[-1])
    return times


def main() -> int:
    parser = part_parser(f"{__doc__} The rows are {', '.join(RACES)}.")
    options = parser.parse_args()
    is_part = RESULTS_VARIABLE in os.environ  # Then run.py judges, and rows may be another part's.
    if not is_part and (unknown := set(options.rows) - set(RACES)):
        parser.error(f"no row is named {min(unknown)}; there are {', '.join(RACES)}")
    sys.path.append(str(HERE.parent / "tests"))
    missed = False
    for name, race in RACES.items():
        if not (name in options.rows if options.rows else race.by_default):
            continue
        times = run_race(race, options.build.resolve(), options.quick)
        record(race.table, race.title, times, race.target)
        missed |= not Row(race.table, race.title, "ms", times, []).meets(race.target)
    return int(missed and not is_part and not options.quick)


if __name__ == "__main__":
    sys.exit(main())
