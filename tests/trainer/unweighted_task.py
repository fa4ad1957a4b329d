"""A task without weights(), for test_python_tasks.py."""

import allstep
import torch
from torch import nn
from torch.nn import functional as F


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda context, loss: loss.clone())
    backward = staticmethod(lambda context, gradient: gradient)


class Tagging(allstep.Task):
    def __init__(self, context):
        super().__init__(context)
        self.form = context.settings.get("form", "")

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))
        model.register_buffer("forwards", torch.zeros((), dtype=torch.long))
        return model

    def dataset(self, split):
        seeded = torch.Generator().manual_seed(0)
        x = torch.randn(23, 3, generator=seeded, dtype=torch.float64)
        tags = x.argmax(1).masked_fill(torch.rand(23, generator=seeded) < 0.5, -100)
        return [*zip(x, tags, strict=True)] if split == "train" else None

    def compute(self, batch):
        x, tags = batch
        self.model.forwards += 1
        scores, value = self.model(x).split([3, 1], 1)
        error = F.mse_loss(value[:, 0], x.sum(1))
        if self.form == "opaque":
            return Opaque.apply(error)
        if self.form == "root":
            return error.sqrt()
        tagging = {"tags": F.cross_entropy(scores, tags)} if (tags >= 0).any() else {}
        return {"error": error, **tagging}
