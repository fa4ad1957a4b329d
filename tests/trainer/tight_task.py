"""A task whose last rank has little memory, for test_micro_batches.py."""

import allstep
import torch
from torch import nn
from torch.nn import functional as F


def run_out(gradient=None):
    raise torch.OutOfMemoryError("injected")


class Tight(allstep.Task):
    def __init__(self, context):
        super().__init__(context)
        room = context.settings.get("room", 100)
        self.room = room if context.group.rank == context.group.size - 1 else 100

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))

    def dataset(self, split):
        x = torch.randn(47, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        return None if split == "validation" else [*zip(x, x.argmax(1), strict=True)]

    def compute(self, batch):
        """Forward has room for twice as many samples as backward."""
        x, labels = batch
        if len(x) > 2 * self.room:
            run_out()
        scores = self.model(x.mul_(2))
        if scores.requires_grad and len(x) > self.room:
            scores.register_hook(run_out)
        return F.cross_entropy(scores, labels)
