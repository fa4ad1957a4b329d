"""Sparse gradients stay sparse, and train as in one process."""

import copy

import allstep
import pytest
import torch
from support import saving
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROWS, BATCH = 40, 9
several_ranks = pytest.mark.several_ranks


class Tables(nn.Module):
    """`bags` is used in every other step, and only `free` does not say that it is sparse."""

    def __init__(self, rows=ROWS):
        super().__init__()
        self.words = nn.Embedding(rows, 3, sparse=True, padding_idx=0)
        self.bags = nn.EmbeddingBag(ROWS, 3, sparse=True)
        self.free = nn.Parameter(torch.randn(ROWS, 3))
        self.head = nn.Linear(3, 2)

    def features(self, ids, step):
        x = self.words(ids).sum(1) + F.embedding(ids[:, 0], self.free, sparse=True)
        return x + self.bags(ids) if step % 2 == 0 else x

    def forward(self, ids, step):
        return self.head(self.features(ids, step).tanh()).square().mean()


class Tied(Tables):
    """In `dense_steps` the table is also an output layer, for the samples whose first id is odd."""

    dense_steps = range(100)

    def forward(self, ids, step):
        x = self.features(ids, step).tanh()
        total, odd = self.head(x).square().sum(), ids[:, 0] % 2 == 1
        if step in self.dense_steps and odd.any():
            total = total + F.linear(x[odd], self.words.weight).square().sum() / 50
        return total / len(ids)


class SometimesTied(Tied):
    dense_steps = (2, 3)


class Reentrant(Tables):
    def forward(self, ids, step):
        x = self.features(ids, step)
        for _ in range(2):
            x = checkpoint(lambda y: y.tanh() + self.words(ids[:, 1]), x, use_reentrant=True)
        return self.head(x).square().mean()


class Gathered(nn.Module):
    """Its gradient is sparse in both dimensions, and it has no bucket at all."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(ROWS, 4))

    def forward(self, ids, step):
        return self.table.gather(0, ids, sparse_grad=True).sin().mean()


def ids_of(step, device):
    seeded = torch.Generator().manual_seed(step)
    return torch.randint(ROWS, (BATCH, 4), generator=seeded).to(device)


def tables_of(model):
    return [it for name, it in model.named_parameters() if not name.startswith("head")]


def stock(kind, **options):
    return lambda model, replica: [kind(model.parameters(), **options)]


def ours(name, sharding, **options):
    def make(model, replica):
        if replica is not None:
            return [getattr(allstep, name)(replica, sharding=sharding, **options)]
        optimizer = getattr(torch.optim, name)(model.parameters(), **options)
        return [optimizer if name == "SGD" else on_dense(optimizer)]

    return make


def on_dense(optimizer):
    def make_dense(*_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()

    optimizer.register_step_pre_hook(make_dense)
    return optimizer


def sparse_adam(model, replica):
    adam = torch.optim.AdamW if replica is None else allstep.AdamW
    return [
        torch.optim.SparseAdam(tables_of(model), lr=0.05, eps=1e-4),
        adam(model.head.parameters(), lr=0.05, eps=1e-4),
    ]


def stock_on_dense(kind, **options):
    def make(model, replica):
        optimizer = kind(model.parameters(), **options)
        return [on_dense(optimizer) if replica is None else optimizer]

    return make


SPARSE = {
    "SparseAdam": sparse_adam,
    "Adagrad": stock(torch.optim.Adagrad, lr=0.1, eps=1e-4),
    "momentum": stock(torch.optim.SGD, lr=0.1, momentum=0.8),
    "allstep.SGD": ours("SGD", "off", lr=0.1),
    "sharded SGD": ours("SGD", "on", lr=0.1),
}
DENSE = {
    "Adam": stock_on_dense(torch.optim.Adam, lr=0.05, eps=1e-4),
    "decay": stock_on_dense(torch.optim.SGD, lr=0.1, weight_decay=0.1),
    "allstep momentum": ours("SGD", "off", lr=0.1, momentum=0.8),
    "sharded AdamW": ours("AdamW", "on", lr=0.05, eps=1e-4),
}
OPTIMIZERS = SPARSE | DENSE


class Pair:
    """A model under a replica, on uneven and empty shares, beside its twin in one process."""

    def __init__(self, group, optimizer, make=Tables, **options):
        torch.manual_seed(0)
        self.group, self.step = group, 0
        self.model = make().to(group.device, torch.float64)
        self.twin = copy.deepcopy(self.model)
        self.replica = allstep.Replica(group, self.model, bucket_mb=2e-4, **options)
        self.ours = OPTIMIZERS[optimizer](self.model, self.replica)
        self.theirs = OPTIMIZERS[optimizer](self.twin, None)

    def share(self):
        """In two steps of three, one rank has nothing."""
        ids, size = ids_of(self.step, self.group.device), self.group.size
        busy = [it for it in range(size) if it != self.step % 3] or [0]
        if self.group.rank not in busy:
            return ids[:0]
        cuts = [(place + 1) ** 2 for place in range(len(busy) - 1)]
        return ids.tensor_split(cuts)[busy.index(self.group.rank)]

    def backward(self, micro_batch_size=BATCH):
        share = self.share()
        parts = share.split(micro_batch_size) if len(share) else []
        self.replica.begin_step(len(parts))
        reused = share.clone()
        for part in parts:
            ids = reused[: len(part)].copy_(part)
            self.replica.backward(self.model(ids, self.step), len(ids))
        self.twin(ids_of(self.step, self.group.device), self.step).backward()
        self.step += 1

    def zero_grad(self, set_to_none=True):
        for model in (self.model, self.twin):
            model.zero_grad(set_to_none)

    def clip(self, limit):
        grads = [it.grad for it in self.twin.parameters() if it.grad is not None]
        norm = torch.cat([it.to_dense().flatten() for it in grads]).norm().item()
        assert self.replica.clip_grad_norm(limit).item() == pytest.approx(norm, rel=1e-12)
        assert norm > limit
        for grad in grads:
            grad.mul_(limit / (norm + 1e-6))

    def update(self):
        for optimizer in (*self.ours, *self.theirs):
            optimizer.step()

    def train(self, steps):
        for _ in range(steps):
            self.zero_grad()
            self.backward()
            self.update()

    def assert_same_tables(self):
        """Their gradients have the same layout, and the same rows, even those of zeros."""
        for mine, theirs in zip(tables_of(self.model), tables_of(self.twin), strict=True):
            assert (mine.grad is None) == (theirs.grad is None)
            if theirs.grad is not None and theirs.grad.is_sparse:
                expected = theirs.grad.cpu().coalesce()
                torch.testing.assert_close(mine.grad.cpu(), expected, rtol=0, atol=1e-12)
            elif theirs.grad is not None:
                assert not mine.grad.is_sparse

    def assert_same(self):
        for mine, theirs in zip(self.model.parameters(), self.twin.parameters(), strict=True):
            torch.testing.assert_close(mine.cpu(), theirs.cpu(), rtol=0, atol=1e-9)
            everyones = self.group.all_gather(mine.detach()).cpu()
            assert everyones.equal(everyones[:1].expand_as(everyones))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_micro_batches_and_clipping(group, optimizer):
    pair = Pair(group, optimizer)
    for step in range(6):
        pair.zero_grad()
        pair.backward(micro_batch_size=2 if step >= 3 else BATCH)
        if step % 2 == 0:
            pair.clip(0.05)
            pair.clip(0.02)
        if optimizer in SPARSE:
            pair.assert_same_tables()
        pair.update()
    pair.assert_same()


@pytest.mark.parametrize("optimizer", ["Adagrad", "allstep.SGD", "sharded SGD", "sharded AdamW"])
@pytest.mark.parametrize("make", [Tied, SometimesTied, Reentrant, Gathered])
def test_other_uses_of_a_table(group, make, optimizer):
    pair = Pair(group, optimizer, make)
    for step in range(6):
        pair.zero_grad()
        pair.backward(micro_batch_size=1 if step == 3 else BATCH)
        pair.clip(0.05)
        if optimizer in SPARSE:
            pair.assert_same_tables()
        pair.update()
    pair.assert_same()


@pytest.mark.parametrize("optimizer", ["SparseAdam", "allstep.SGD", "sharded SGD"])
def test_gradients_that_stay_from_step_to_step_and_edits(group, optimizer):
    pair = Pair(group, optimizer)
    for step in range(8):
        pair.backward()
        pair.assert_same_tables()
        for model in (pair.model, pair.twin):
            model.words.weight.grad.mul_(0.5)
        if step % 2 == 1:
            pair.update()
            pair.zero_grad(set_to_none=step == 3)
    pair.assert_same()


@pytest.mark.parametrize("optimizer", ["Adagrad", "sharded SGD", "sharded AdamW"])
def test_frozen_and_unfrozen_tables(group, optimizer):
    def frozen():
        model = Tables()
        model.words.requires_grad_(False)
        return model

    pair = Pair(group, optimizer, frozen)
    for trains in (False, True, False, True):
        for model in (pair.model, pair.twin):
            model.words.requires_grad_(trains)
        pair.train(2)
        assert (pair.model.words.weight.grad is not None) == trains
    pair.assert_same()


@pytest.mark.parametrize("optimizer", ["allstep.SGD", "sharded SGD"])
def test_momentum_that_is_turned_on_after_backward(group, optimizer):
    pair = Pair(group, optimizer)
    pair.train(2)
    pair.zero_grad()
    pair.backward()
    pair.clip(0.05)
    for each in (*pair.ours, *pair.theirs):
        each.param_groups[0]["momentum"] = 0.9
    pair.update()
    pair.train(3)
    pair.assert_same()


def test_a_table_in_a_repeated_step_stays_sparse(group):
    pair = Pair(group, "SparseAdam")
    pair.train(1)
    pair.zero_grad(set_to_none=False)
    ids = ids_of(1, "cpu")

    def losses(model, ids):
        x = model.words(ids)
        return [x.square().sum(), x.tanh().mean()]

    (batch,) = allstep.DataLoader(group, ids, batch_size=BATCH, micro_batch_size=2)
    pair.replica.forward_backward(lambda part: losses(pair.model, part), batch)
    sum(losses(pair.twin, ids.to(group.device))).backward()
    pair.assert_same_tables()


@pytest.mark.parametrize("optimizer", ["Adagrad", "allstep.SGD", "sharded SGD"])
@pytest.mark.parametrize("make", [Tables, Gathered])
def test_a_row_that_is_not_finite_skips_the_step(group, optimizer, make):
    pair = Pair(group, optimizer, make, non_finite="skip")
    pair.train(2)
    pair.zero_grad()
    table, ids = tables_of(pair.model)[0], ids_of(0, group.device)
    rows = table.gather(0, ids[:, :3], sparse_grad=True)
    last = group.size - 1
    pair.replica.backward((rows * (torch.nan if group.rank == last else 1)).mean(), 1)
    for each in pair.ours:
        each.step()
    assert pair.replica.last_step.non_finite_ranks == [last]
    pair.train(2)
    pair.assert_same()


def test_a_table_that_is_not_finite_is_named(cpu_group):
    model = nn.Embedding(5, 2, sparse=True)
    replica = allstep.Replica(cpu_group, model)
    message = "not finite.*first in weight" if cpu_group.rank == 0 else "not finite on rank 0"
    with pytest.raises(allstep.Error, match=message):
        factor = torch.inf if cpu_group.rank == 0 else 1
        replica.backward((model(torch.tensor([1])) * factor).mean(), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_loss_scaling_leaves_unscaled_rows(group, dtype):
    model = nn.Embedding(ROWS, 2, sparse=True).to(group.device, dtype)
    replica = allstep.Replica(group, model, loss_scaling=allstep.LossScaling(initial=256))
    ids = torch.tensor([group.rank, ROWS - 1], device=group.device)
    replica.backward(model(ids).float().sum())
    expected = torch.zeros(ROWS, 2, dtype=dtype)
    expected[: group.size], expected[-1] = 1, group.size
    assert model.weight.grad.is_sparse and model.weight.grad.cpu().to_dense().equal(expected)


@pytest.mark.parametrize("optimizer", ["SparseAdam", "momentum", "sharded SGD", "sharded AdamW"])
def test_a_resumed_job_has_the_same_bits(group, folder, optimizer):
    def tracked(pair):
        return {"model": pair.replica} | {f"optimizer{n}": it for n, it in enumerate(pair.ours)}

    first, second = Pair(group, optimizer), Pair(group, optimizer)
    first.train(3)
    saving.save(group, folder, **tracked(first))
    saving.resume(group, folder, **tracked(second))
    second.step = first.step
    for pair in (first, second):
        pair.train(3)
    first.assert_same()
    for one, other in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert one.cpu().equal(other.cpu())


@several_ranks
def test_a_table_has_no_bucket(group):
    pair = Pair(group, "Adagrad", lambda: Tables(rows=10_000))
    assert sum(pair.replica._overlapping_bucket_bytes()) < 10_000
    pair.train(1)
    assert sum(pair.replica._overlapping_bucket_bytes()) < pair.model.free.nbytes


@several_ranks
def test_ranks_with_their_own_sparse_gradients_are_refused(group):
    model = nn.Embedding(9, 2, sparse=True)
    replica = allstep.Replica(group, model)
    model(torch.tensor([group.rank], device=group.device)).sum().backward()
    with pytest.raises(allstep.Error, match="gradient of weight differs"):
        replica.backward(model(torch.tensor([1], device=group.device)).mean())


@several_ranks
def test_a_hook_that_is_not_linear_is_refused(group):
    model = nn.Embedding(9, 2, sparse=True)
    replica = allstep.Replica(group, model)
    ids = torch.tensor([1, 1, 4], device=group.device)
    with model.weight.register_hook(lambda grad: grad * 2):
        replica.backward(model(ids).mean())
    with (
        model.weight.register_hook(lambda grad: grad.coalesce().tanh()),
        pytest.raises(allstep.Error, match="hook of weight is not linear"),
    ):
        replica.backward(model(ids).mean())


LARGE = 100_000  # So many rows that the window takes 9 steps to go round them.


def steps_until_found(group, optimizer, change, row):
    pair = Pair(group, optimizer, lambda: Tables(rows=LARGE))
    pair.train(5)
    if group.rank == 1:
        change(pair.model.words.weight)[row].add_(1e-9)
    with pytest.raises(allstep.Error, match=r"words\.weight is not the same on rank 1"):
        pair.train(15)
    return pair.step - 5


@several_ranks
@pytest.mark.parametrize("optimizer", ["Adagrad", "sharded SGD"])
def test_a_table_that_was_changed_on_one_rank_is_found(group, optimizer):
    delay = 0 if group.device.type == "cpu" else 2
    last, following = ({*ids_of(step, "cpu").flatten().tolist()} for step in (4, 5))
    used, unused = max(following - last), LARGE // 3
    assert steps_until_found(group, optimizer, torch.Tensor.detach, unused) == 1 + delay
    assert steps_until_found(group, optimizer, lambda it: it.data, used) == 2 + delay
    assert steps_until_found(group, optimizer, lambda it: it.data, unused) > 2 + delay
