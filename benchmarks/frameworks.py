"""Times a step in Lightning, Accelerate and transformers: with the adapter, DDP, and neither.

A framework keeps its process group in globals, so each contender has two processes of its own.
They wait in the optimizer's hook while the others take their turn.
"""

import logging
import multiprocessing
import os
import socket
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import allstep
import torch
from framework_loops import LOOPS, make_job
from results import OURS, Target, faster, part_parser, record, within

ALONE, LOCK_STEP, DDP = "No communication", "Lock step", "DDP"
RANKS = 2


@dataclass(frozen=True)
class Race:
    loop: str
    width: int
    turns: int
    steps_per_turn: int
    # Each rank's steps so far, for the contender whose ranks only wait for each other.
    progress: Any = field(default_factory=lambda: multiprocessing.RawArray("q", RANKS))


def work(race: Race, contender: str, rank: int, port: int, referee: Connection) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    allstep.tune_allocator()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    ranks = 1 if contender in (ALONE, LOCK_STEP) else RANKS
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"GROUP_RANK": 0, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": port}
        os.environ.update({name: str(it) for name, it in place.items()}, MASTER_ADDR="127.0.0.1")
    job = make_job(race.width, (race.turns + 3) * race.steps_per_turn, ranks, contender == OURS)
    steps, start = 0, time.perf_counter()

    def after_step(*_: object) -> None:
        nonlocal steps, start
        steps += 1
        if contender == LOCK_STEP:
            race.progress[rank] = steps
            while min(race.progress) < steps:
                os.sched_yield()
        if steps % race.steps_per_turn == 0:
            referee.send((time.perf_counter() - start) * 1e3 / race.steps_per_turn)
            referee.recv()
            start = time.perf_counter()

    job.optimizer.register_step_post_hook(after_step)
    LOOPS[race.loop](job)


def run(race: Race) -> dict[str, list[float]]:
    """Each contender's milliseconds per step in each turn, on its slower rank."""
    forks = multiprocessing.get_context("fork")  # Importing the frameworks takes seconds.
    with ExitStack() as stack:
        teams: dict[str, list[Connection]] = {ALONE: [], LOCK_STEP: [], DDP: [], OURS: []}
        for contender, team in teams.items():
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            for rank in range(RANKS):
                ours, theirs = forks.Pipe()
                process = forks.Process(target=work, args=(race, contender, rank, port, theirs))
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                theirs.close()
                team.append(ours)
            for worker in team:
                worker.recv()

        def take_turn(team: list[Connection]) -> float:
            for worker in team:
                worker.send(None)
            return max(float(worker.recv()) for worker in team)

        turns = [[*map(take_turn, teams.values())] for _ in range(race.turns + 1)]
    return {name: [turn[at] for turn in turns[1:]] for at, name in enumerate(teams)}


def main() -> None:
    options = part_parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # The wider model has eleven times the parameters.
    sizes = [(16, 1, 1)] if options.quick else [(64, 41, 4), (256, 21, 2)]
    for loop in options.rows or LOOPS:
        for width, turns, steps in sizes:
            figures = run(Race(loop, width, turns, steps))
            targets = faster(DDP), within(1.05, of=ALONE), Target(OURS, LOCK_STEP)
            record("frameworks", f"{loop}, width {width}", figures, *targets)


if __name__ == "__main__":
    main()
