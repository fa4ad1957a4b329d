"""Times a transformer's step between two hosts on a slow link, beside DDP on Gloo.

The hosts are network namespaces, so this needs root. The contenders take turns at single steps, in
the same two processes. It exits with 1 if a ratio is outside its bound.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from report import BUILD, HERE, Target, output, print_table, print_targets, with_spread

PLAIN = ["alone", "allstep", "allstep-sharded", "ddp", "ddp-4mb"]
COMPILED = ["alone-compiled", "allstep-compiled", "ddp-compiled"]
HALVED = ["alone", "allstep", "allstep-half", "ddp-4mb-half", "ddp-half"]
LINKS = {"1000mbit": PLAIN, "500mbit": PLAIN + COMPILED, "250mbit": HALVED}

Times = dict[str, list[float]]


def over(times: Times, above: str, below: str) -> float:
    return median(a / b for a, b in zip(times[above], times[below], strict=True))


def targets(rate: str, times: Times) -> Iterator[Target]:
    bounds = [("allstep-half", "ddp-half", 1.0), ("allstep-compiled", "alone-compiled", 1.15)]
    if rate != "250mbit":
        bounds += [("allstep", "alone", 1.12), ("allstep", "ddp-4mb", 1.0)]
    for above, below, most in bounds:
        if above in times and below in times:
            yield Target(f"{rate}: {above} / {below}", over(times, above, below), most=most)


class Network:
    def __init__(self, build: Path, namespaces: Any, hosts: list[Any], rows: int) -> None:
        self._build, self._namespaces, self._hosts, self._rows = build, namespaces, hosts, rows

    def run(self, slots: tuple[int, int], turns: int, contenders: list[str]) -> Times:
        python = ("-x", f"PYTHONPATH={self._build / 'python'}", sys.executable)
        worker = (
            HERE / "slow_link_worker.py",
            self._hosts[0].address,
            turns,
            self._rows,
            *contenders,
        )
        command = self._namespaces.mpirun_across(self._hosts, slots, *python, *worker)
        times: Times = json.loads(output(*command, env={}).splitlines()[-1])
        return times

    def time(self, rate: str, turns: int, contenders: list[str]) -> Times:
        for host in self._hosts:
            host.limit_sending(rate)
        return self.run((1, 1), turns, contenders)

    def bytes_sent(self, slots: tuple[int, int]) -> int:
        before = sum(host.bytes_sent() for host in self._hosts)
        self.run(slots, 0, ["allstep"])
        return int(sum(host.bytes_sent() for host in self._hosts) - before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--rates", nargs="*", choices=LINKS, default=list(LINKS))
    parser.add_argument("--contenders", nargs="+", help="these alone, and no count of bytes")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--rows", type=int, default=16, help="of 64 tokens, for each rank")
    options = parser.parse_args()
    sys.path.append(str(HERE.parent / "tests"))
    namespaces = import_module("support.namespaces")
    found: list[Target] = []
    with namespaces.cluster() as hosts:
        network = Network(options.build.resolve(), namespaces, hosts, options.rows)
        if not options.contenders:
            ratio = network.bytes_sent((2, 2)) / network.bytes_sent((1, 1))
            found.append(Target("bytes with two ranks a host / with one", ratio, most=1.1))
        for rate in options.rates:
            times = network.time(rate, options.turns, options.contenders or LINKS[rate])
            row = [with_spread(each) for each in times.values()]
            print_table(f"Milliseconds per step at {rate}", list(times), [row])
            found += targets(rate, times)
    return 0 if print_targets(found) else 1


if __name__ == "__main__":
    sys.exit(main())
