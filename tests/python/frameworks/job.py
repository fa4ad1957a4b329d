"""Runs the cases of all three frameworks, since importing them takes longer than any case.

Usage: job.py FOLDER [PART OF A NAME...]. A lone process runs the stock frameworks.
"""

import logging
import os
import sys
import warnings
from pathlib import Path

import accelerate_cases
import lightning_cases
import placement
import torch
import transformers
import transformers_cases

from common import Job

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
transformers.utils.logging.disable_progress_bar()
root, wanted = Path(sys.argv[1]), sys.argv[2:] or [""]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = placement.device_of(rank)
for module in (transformers_cases, accelerate_cases, lightning_cases):
    for function, case in list(vars(module).items()):
        name = f"{module.__name__.removesuffix('_cases')}.{function.removeprefix('case_')}"
        if function.startswith("case_") and any(part in name for part in wanted):
            print(name, file=sys.stderr)
            folder = root / str(ranks) / name
            folder.mkdir(parents=True, exist_ok=True)
            result = case(Job(ranks == 1, rank, ranks, device, folder, root / "1" / name))
            torch.save(result, folder / f"result-{rank}.pt")
assert ranks > 1 or "allstep" not in sys.modules
