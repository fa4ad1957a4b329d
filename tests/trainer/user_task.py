"""What test_python_tasks.py names in task.program."""

import os
import random
from collections import namedtuple

import allstep
import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

Rows = namedtuple("Rows", "first flat")


class Ragged(Dataset):
    """Samples of 1 to 3 rows, with noise from each generator. Sample 5 is missing."""

    def __init__(self, fault):
        self.fault, self.rank_process = fault, os.getpid()

    def __len__(self):
        return 23

    def __getitem__(self, index):
        if self.fault == "raise" and os.getpid() != self.rank_process:
            raise OSError(f"cannot read sample {index}")
        if self.fault == "exit":
            os._exit(3)
        noise = random.random() + np.random.rand() + torch.rand(1 + index % 3, 2).double()
        return None if index == 5 else index / 10 + noise


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((2, 2), index + random.random()).double() for index in range(10))


class Fitting(allstep.Task):
    """Has one loss over the samples and one over their rows."""

    def __init__(self, context):
        super().__init__(context)
        self.fault = context.settings.get("fault", "")
        self.sizes = context.settings.get("sizes")

    def build_model(self):
        hidden = self.sizes["hidden"]
        layers = nn.Linear(2, hidden), nn.Tanh(), nn.BatchNorm1d(hidden), nn.Linear(hidden, 2)
        return allstep.SyncBatchNorm.convert(self.context.group, nn.Sequential(*layers))

    def dataset(self, split):
        return {"train": Ragged(self.fault), "test": Stream()}.get(split)

    def collate(self, samples):
        return Rows(torch.stack([rows[0] for rows in samples]), torch.cat(samples))

    def weights(self, batch):
        return {"rows": len(batch.flat), "first": len(batch.first)}

    def compute(self, batch):
        outputs = self.model(torch.cat(batch))
        first, flat = outputs.split([len(batch.first), len(batch.flat)])
        losses = {"rows": (flat - batch.flat).square().mean(), "first": first.square().mean()}
        # One logit for each row. Those whose target is negative do not count.
        classes = (batch.flat[:, 1] * 10).long() % 3 - 1
        return allstep.Outcome(losses, {"size": batch.first.mean()}, flat[:, 0], classes)

    def predict(self, batch):
        return {"sum": batch.first.sum(1), "parts": [{"row": row} for row in batch.first.long()]}

    def name(self, split, index):
        return f"{split}-{index}"

    def save_with_model(self, folder):
        (folder / "note.txt").write_text("saved")
