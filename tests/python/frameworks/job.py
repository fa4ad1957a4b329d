"""Runs the cases of all three frameworks, since importing them takes longer than any case.

Usage: job.py FOLDER [PART OF A NAME...]. Without a launcher it runs the stock frameworks.
"""

import logging
import os
import sys
import warnings
from pathlib import Path

import accelerate_cases
import accelerate_loop_cases
import datasets
import lightning_cases
import lightning_output_cases
import placement
import random_cases
import torch
import transformers
import transformers_cases
import transformers_subclass_cases

from common import Job

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
transformers.utils.logging.disable_progress_bar()
datasets.disable_progress_bars()
root, wanted = Path(sys.argv[1]), sys.argv[2:] or [""]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device, is_stock = placement.device_of(rank), "RANK" not in os.environ
for module in (
    *(transformers_cases, transformers_subclass_cases, accelerate_cases, accelerate_loop_cases),
    *(lightning_cases, lightning_output_cases, random_cases),
):
    for function, case in list(vars(module).items()):
        name = f"{module.__name__.removesuffix('_cases')}.{function.removeprefix('case_')}"
        if function.startswith("case_") and any(part in name for part in wanted):
            print(name, file=sys.stderr)
            folder = root / ("stock" if is_stock else str(ranks)) / name
            folder.mkdir(parents=True, exist_ok=True)
            result = case(Job(is_stock, rank, ranks, device, folder, root / "stock" / name))
            torch.save(result, folder / f"result-{rank}.pt")
assert not is_stock or "allstep" not in sys.modules
