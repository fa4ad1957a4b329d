"""Saving a model and its AdamW until they are on disk, and resuming them from the page cache."""

import copy
import itertools
import os
import warnings
from pathlib import Path

import allstep
import torch
from harness import Bench, main
from models import transformer
from results import faster
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save


def race_checkpoints(bench: Bench, folder: Path, width: int, stock: bool) -> None:
    case = transformer(width, layers=4, rows=1)
    model = case.model
    twin = copy.deepcopy(model)
    twins_optimizer = torch.optim.AdamW(twin.parameters(), fused=True)
    torch.autograd.backward(case.loss(twin))
    twins_optimizer.step()
    state = {"model": twin.state_dict(), "optimizer": twins_optimizer.state_dict()}

    replica = allstep.Replica(bench.group, model)
    optimizer = (
        torch.optim.AdamW(model.parameters(), fused=True) if stock else allstep.AdamW(replica)
    )
    replica.backward(case.loss(model), 1)
    optimizer.step()
    # Each contender keeps one checkpoint, and so pays for deleting the one before.
    checkpoints = allstep.Checkpoints(bench.group, folder / "allstep", keep=1)
    checkpoints.track("model", replica)
    checkpoints.track("optimizer", optimizer)
    steps = itertools.count(1)

    def allstep_save() -> None:
        checkpoints.save(next(steps))
        checkpoints.wait()

    def torch_save() -> None:
        if bench.group.rank == 0:
            with open(folder / "whole.pt", "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

    def torch_load() -> None:
        stored = torch.load(folder / "whole.pt")
        twin.load_state_dict(stored["model"])
        twins_optimizer.load_state_dict(stored["optimizer"])

    megabytes = 3 * sum(it.nbytes for it in model.parameters()) / 1e6
    what = f"{megabytes:.0f} MB, `{'torch.optim' if stock else 'allstep'}.AdamW`"
    saves = {
        "torch.save": torch_save,
        "DCP": lambda: save(state, checkpoint_id=folder / "dcp"),
        "allstep": allstep_save,
    }
    bench.race(f"Save {what}", saves, faster("DCP"), turns=5, warm_up=1)
    resumes = {
        "torch.save": torch_load,
        "DCP": lambda: load(state, checkpoint_id=folder / "dcp"),
        "allstep": checkpoints.resume,
    }
    bench.race(f"Resume {what}", resumes, faster("DCP"), turns=5, warm_up=1)


def race_sizes(bench: Bench, stock: bool) -> None:
    for width in (240,) if bench.quick else (240, 768):
        with bench.folder() as folder:
            race_checkpoints(bench, folder, width, stock)


def sharded(bench: Bench) -> None:
    race_sizes(bench, stock=False)


def stock(bench: Bench) -> None:
    race_sizes(bench, stock=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    main(sharded, stock)
