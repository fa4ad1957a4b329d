"""Scripts of which verify cannot tell. Each docstring is a pattern of the right report."""

import random

import numpy as np
import torch
from parts import Apply, batches, classify, mlp, start, train


def without_a_replica():
    """optimizer steps without a Replica"""
    group, model = start(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches(group):
        classify(model.to(group.device), *batch).backward()
        optimizer.step()


def fails_on_one_rank():
    """fails on one rank .* ZeroDivisionError"""
    train(start(), mlp(Apply(lambda _: 1 / 0)))


def not_repeatable():
    """two runs on one rank are about as far apart"""
    scale = random.SystemRandom()
    train(start(), mlp(Apply(lambda x: x * x.new_tensor([scale.random() for _ in range(32)]))))


def noise_from_numpy():
    """so may a right program, because of the random numbers of numpy.random"""
    train(start(), mlp(Apply(lambda x: x + x.new_tensor(np.random.normal(size=x.shape)))))
