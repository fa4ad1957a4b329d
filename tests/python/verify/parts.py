"""What the scripts of the corpus have in common."""

import allstep
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

BATCH = 24


def start(seed=0):
    torch.manual_seed(seed)
    return allstep.Group.from_environment()


def vectors():
    return TensorDataset(torch.randn(240, 12), torch.randint(5, (240,)))


def images():
    return TensorDataset(torch.randn(240, 3, 8, 8), torch.randint(5, (240,)))


def sentences():
    return [torch.randint(1, 30, (int(length),)) for length in torch.randint(3, 40, (240,))]


def pad(batch):
    return (nn.utils.rnn.pad_sequence(batch, batch_first=True),)


def mlp(*middle, outputs=5):
    return nn.Sequential(nn.Linear(12, 32), *middle, nn.ReLU(), nn.Linear(32, outputs))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def batches(group, data=None, batch_size=BATCH, **options):
    loader = allstep.DataLoader(group, data or vectors(), batch_size, shuffle=True, **options)
    for _ in range(1000):  # verify has to stop it.
        for batch in loader:
            yield [part.to(group.device) for part in batch]


def train(group, model, loss=classify, data=None, *, lr=1e-2, after=None, loader=None, **options):
    """`loss` returns what backward() takes, and `after` gets the replica and the optimizer."""
    replica = allstep.Replica(group, model, **options)
    optimizer = allstep.AdamW(replica, lr=lr)
    for batch in loader or batches(group, data):
        optimizer.zero_grad()
        result = loss(model, *batch)
        replica.backward(*result if isinstance(result, tuple) else [result])
        if after:
            after(replica, optimizer)
        optimizer.step()
