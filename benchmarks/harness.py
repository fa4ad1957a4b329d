"""What the files in features/ share. Each runs on every rank of one job, which run.py starts.

The contenders take turns in the same processes. So they have the same allocator settings, the same
pinning and one thread each, and they meet the same noise.
"""

import contextlib
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import allstep
import torch
import torch.distributed as dist
from results import Target, part_parser, record


@dataclass(frozen=True)
class Bench:
    group: allstep.Group
    table: str
    quick: bool

    def sizes(self, small: int) -> tuple[int, ...]:
        return (small,) if self.quick else (small, 10 * small)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """A temporary folder that all ranks share."""
        with contextlib.ExitStack() as stack:
            mine = self.group.rank == 0 and stack.enter_context(tempfile.TemporaryDirectory())
            yield Path(allstep.broadcast(self.group, mine))
            self.group.barrier()

    def race(
        self,
        name: str,
        contenders: Mapping[str, Callable[[], object]],
        *targets: Target,
        turns: int = 7,
        calls: int = 1,
        warm_up: int = 2,
        table: str | None = None,
    ) -> None:
        """Records the milliseconds that a call of each contender takes on the slower rank.

        In a turn, each contender is called `calls` times. The first `warm_up` turns do not count.
        """
        if self.quick:
            turns, calls, warm_up = 1, 1, 0
        times: dict[str, list[float]] = {contender: [] for contender in contenders}
        # A full collection would charge one contender for walking all that torch has imported.
        gc.collect()
        gc.freeze()
        for _ in range(warm_up + turns):
            for contender, call in contenders.items():
                self.group.barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    call()
                self.group.barrier()
                times[contender].append((time.perf_counter() - start) * 1e3 / calls)
        gc.unfreeze()
        # Training gives each rank its own random numbers, but the next row's data must be alike.
        torch.manual_seed(0)
        if self.group.rank == 0:
            figures = {contender: each[warm_up:] for contender, each in times.items()}
            record(table or self.table, name, figures, *targets)


def main(*rows: Callable[[Bench], None]) -> None:
    """Runs the functions that --rows names, or all. torch.distributed's group is Gloo."""
    parser = part_parser(sys.modules["__main__"].__doc__)
    options = parser.parse_args()
    by_name = {row.__name__: row for row in rows}
    if unknown := set(options.rows) - set(by_name):
        parser.error(f"no row is named {min(unknown)}; there are {', '.join(by_name)}")
    torch.set_num_threads(1)
    allstep.tune_allocator()
    group = allstep.Group.from_environment(device="cpu", pin=True)
    dist.init_process_group("gloo")
    bench = Bench(group, Path(sys.argv[0]).stem, options.quick)
    for name in options.rows or by_name:
        torch.manual_seed(0)
        by_name[name](bench)
    dist.destroy_process_group()
