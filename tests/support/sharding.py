"""A small model that FSDP2 shards unevenly, its data, and the same training in one process."""

import copy
import itertools

import allstep
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

WORDS, WIDTH = 11, 7


def sentence(index):
    """Three to five words, padded with -100."""
    words = torch.randint(WORDS, (5,), generator=torch.Generator().manual_seed(index))
    words[3 + index % 3 :] = -100
    return words


SENTENCES = [sentence(index) for index in range(40)]


class Block(nn.Sequential):
    def __init__(self, *between):
        super().__init__(nn.Linear(WIDTH, 5), *between, nn.Tanh(), nn.Linear(5, WIDTH))

    def forward(self, hidden):
        return hidden + super().forward(hidden)


class Model(nn.Module):
    """Its head is tied to its embedding, and `gain` has too few rows for the ranks."""

    def __init__(self, between=tuple):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(*between()) for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, words, run=lambda block, hidden: block(hidden)):
        hidden = self.embedding(words.flatten().clamp(min=0))
        for block in self.blocks:
            hidden = run(block, hidden)
        return self.head(hidden) * self.gain


def make_model(device, seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options).double().to(device)


def shard(model, mesh, **options):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def pair(mesh, device, **options):
    """A sharded model, and a copy for one process."""
    twin = make_model(device)
    return shard(copy.deepcopy(twin), mesh, **options), twin


def loss_of(model, words, **options):
    """A mean over the words, so that equal numbers of sentences are still uneven shares."""
    return F.cross_entropy(model(words, **options), words.flatten())


def batch(device, step=0, rows=10):
    return torch.stack(SENTENCES[step * rows % len(SENTENCES) :][:rows]).to(device)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def assert_close(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_same_state(model, twin, tolerance=1e-12):
    ours, theirs = ({k: whole(v) for k, v in it.state_dict().items()} for it in (model, twin))
    assert_close(ours, theirs, tolerance)


def assert_same_gradients(model, twin, tolerance=1e-12):
    ours, theirs = (
        [None if it.grad is None else whole(it.grad) for it in each.parameters()]
        for each in (model, twin)
    )
    assert any(it is not None for it in theirs)
    assert_close(ours, theirs, tolerance)


def share_of(group, words, idle=None):
    """Uneven shares, of which rank `idle` gets none unless it is the only one."""
    busy = [rank for rank in range(group.size) if rank != idle] or [0]
    if group.rank not in busy:
        return None
    return words.tensor_split([1, 4, 6, 8, 9][: len(busy) - 1])[busy.index(group.rank)]


def step(replica, words, **options):
    replica.skip() if words is None else replica.backward(loss_of(replica, words, **options))


def train_both(group, model, twin, steps=3, make_optimizer=adamw, **options):
    """Another rank has no samples in each step, and none in the last."""
    replica = allstep.Replica(group, model)
    optimizer, plain = make_optimizer(model), make_optimizer(twin)
    for number in range(steps):
        words = batch(group.device, number)
        optimizer.zero_grad(), plain.zero_grad()
        step(replica, share_of(group, words, number if number < steps - 1 else None), **options)
        (loss := loss_of(twin, words)).backward()
        assert_close(replica.last_step.loss.item(), loss.item())
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        assert norm > 0.5
        assert_close(replica.clip_grad_norm(0.5).item(), norm.item())
        optimizer.step(), plain.step()
    assert_same_state(model, twin)
    return replica


def train_epochs(replica, optimizer, loader, until):
    while replica.steps < until:
        for share in loader:
            optimizer.zero_grad()
            replica.forward_backward(lambda words: loss_of(replica, words), share)
            replica.clip_grad_norm(0.5)
            optimizer.step()
            if replica.steps == until:
                break


def failing_in(place, error):
    """Runs blocks, and fails after the second in forward or in backward."""

    def fail(*_):
        raise error

    calls = itertools.count()

    def run(block, hidden):
        hidden = block(hidden)
        if next(calls) == 1:
            fail() if place == "forward" else hidden.register_hook(fail)
        return hidden

    return run
