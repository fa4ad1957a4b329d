"""Runs a script as it stands, in float64, and saves what it has trained to trained.pt."""

import argparse
import itertools
import os
import runpy
import signal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("script")
parser.add_argument("--order", type=int, help="shuffle as allstep's sampler does with this seed")
parser.add_argument("--kill-after", type=int, help="die after this many updates")
arguments = parser.parse_args()

torch.set_default_dtype(torch.float64)

if arguments.order is not None:
    seeds = itertools.count(arguments.order)

    def shuffled(sampler):
        generator = torch.Generator().manual_seed(next(seeds))
        return iter(torch.randperm(len(sampler), generator=generator).tolist())

    torch.utils.data.RandomSampler.__iter__ = shuffled

updates = itertools.count(1)


def count_update(*_):
    if next(updates) == arguments.kill_after:
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(count_update)

names = runpy.run_path(arguments.script, run_name="__main__")
if os.environ.get("RANK", "0") == "0":
    trained = {"model": {key: it.cpu() for key, it in names["model"].state_dict().items()}}
    if hasattr(loader := names.get("train_loader"), "state_dict"):
        trained["seed"] = loader.state_dict()["settings"]["seed"]
    torch.save(trained, "trained.pt")
