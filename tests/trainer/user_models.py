"""What test_python_models.py names in model.python."""

import os
import random
from collections import OrderedDict

import numpy as np
import torch
from torch import nn


class Awkward(nn.Module):
    """It has tied weights, a constant, a buffer that forward replaces, and a dict as its output."""

    def __init__(self, classes, width=5):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, width, 3), nn.BatchNorm1d(width), nn.Flatten())
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, classes)
        self.register_buffer("offset", torch.arange(width) / 4, persistent=False)
        self.register_buffer("calls", torch.zeros(()))
        self.eval()  # As from_pretrained() leaves a model.

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        x = self.first(self.stem(x) + self.offset).tanh() * (1 + self.calls / 1e6)
        return OrderedDict(features=x, logits=self.head(self.norm(self.second(x).tanh())))


class Viewing(nn.Sequential):
    """It cannot take a batch of zero rows."""

    def __init__(self):
        super().__init__(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, x):
        return super().forward(x.view(len(x), -1))


class Drawing(nn.Module):
    """Prints what each step draws. Its layer is lazy, and it has state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3))
        self.steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]

    def forward(self, x):
        logits = self.layer(x)
        if self.training:
            self.steps += 1
            print("drew", self.steps, random.random(), np.random.rand(), logits.dtype)
        return logits


class Failing(nn.Linear):
    def __init__(self, phase):
        super().__init__(6, 3)
        self.phase = phase

    def forward(self, x):
        logits = super().forward(x)
        if self.phase == "forward":
            self.fail()
        if os.environ["RANK"] == "1":
            logits.register_hook(self.fail)
        return logits

    def fail(self, *_):
        raise KeyError(f"on rank {os.environ['RANK']}")


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(**options))
