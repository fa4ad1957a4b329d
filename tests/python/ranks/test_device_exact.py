"""What takes other code on a GPU than on CPUs, each against one process."""

import copy
import warnings

import allstep
import pytest
import torch
from support.devices import Stalled, need_cuda, need_streams, on_stream
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

SETTINGS = {
    "SGD": {"lr": 0.02, "momentum": 0.8, "weight_decay": 0.05},
    "Adam": {"lr": 0.01, "eps": 1e-4},
    "AdamW": {"lr": 0.01, "eps": 1e-4},
}
SHARDINGS = pytest.mark.parametrize("sharding", ["off", "on"])


def perceptron():
    return nn.Sequential(nn.Linear(6, 29), nn.Tanh(), nn.Linear(29, 6))


def squared_error(model, x):
    return (model(x) - 0.5).square().mean()


def under_autocast(dtype):
    def loss(model, x):
        with torch.autocast(x.device.type, dtype):
            output = model(x)
        return output.float().square().mean()

    return loss


@pytest.fixture
def follow(group, device):
    """Trains a model on uneven and empty shares, and a copy of it on whole batches."""

    def share_of(x, step):
        idle = step % 2 if group.size > 1 else 0
        if group.rank < idle:
            return x[:0]
        cuts = [(place + 1) ** 2 for place in range(group.size - idle - 1)]
        return x.tensor_split(cuts)[group.rank - idle]

    def train(
        model,
        sample=(6,),
        *,
        loss=squared_error,
        algorithm="SGD",
        sharding="off",
        clip=None,
        prepare=lambda model: None,
        between_steps=lambda model: None,
        dtype=torch.float64,
        tolerance=1e-9,
        **options,
    ):
        for parameter in model.to(device, dtype).parameters():
            group.broadcast(parameter.detach())
        reference = copy.deepcopy(model).to(device)
        prepare(model)
        replica = allstep.Replica(group, model, bucket_mb=5e-4, **options)
        stock, settings = getattr(torch.optim, algorithm), SETTINGS[algorithm]
        theirs = stock(reference.parameters(), **settings)
        if sharding is None:
            ours = stock(model.parameters(), **settings)
        else:
            ours = getattr(allstep, algorithm)(replica, sharding=sharding, **settings)
        for step in range(4):
            x = torch.randn(17, *sample, generator=torch.Generator().manual_seed(step))
            x = x.to(device, dtype)
            mine = share_of(x, step)
            if len(mine) or any(isinstance(m, allstep.SyncBatchNorm) for m in model.modules()):
                replica.backward(loss(model, mine), len(mine))
            else:
                replica.skip()
            loss(reference, x).backward()
            for parameter in reference.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
            if clip:
                replica.clip_grad_norm(clip)
                nn.utils.clip_grad_norm_(reference.parameters(), clip)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            between_steps(model)
        expected = reference.state_dict()
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=tolerance)

    return train


@pytest.mark.parametrize("sharding", [None, "off", "on"])
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_optimizers_with_and_without_clipping(follow, algorithm, sharding):
    for clip in (None, 0.1):
        follow(perceptron(), algorithm=algorithm, sharding=sharding, clip=clip)


@SHARDINGS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_narrower_weights(follow, sharding, dtype, tolerance):
    options = {"dtype": dtype, "tolerance": tolerance}
    follow(perceptron(), algorithm="AdamW", sharding=sharding, clip=0.5, **options)


def test_float16_autocast_with_loss_scaling(follow):
    options = {"dtype": torch.float32, "tolerance": 1e-4}
    scaling = allstep.LossScaling(initial=512)
    follow(perceptron(), loss=under_autocast(torch.float16), loss_scaling=scaling, **options)


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 6, sparse=True)
        self.twice = perceptron()
        self.never = nn.Linear(2, 2)

    def forward(self, x):
        x = x + self.table((x[:, 0].sigmoid() * 8).long())
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True)
        return x


@SHARDINGS
def test_sparse_unused_and_reentrant_parameters(follow, sharding):
    follow(Irregular(), sharding=sharding)


@SHARDINGS
def test_an_lstm_keeps_the_packing_of_its_weights(follow, sharding):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*contiguous chunk")
        follow(
            nn.LSTM(6, 9, num_layers=2, batch_first=True),
            (3, 6),
            loss=lambda lstm, x: lstm(x)[0].square().mean(),
            algorithm="AdamW",
            sharding=sharding,
        )


@SHARDINGS
@pytest.mark.parametrize("autocast", [False, True])
def test_sync_batch_norm_with_channels_last(follow, group, sharding, autocast):
    layers = nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 3, 1), nn.BatchNorm2d(3)
    narrow = {"loss": under_autocast(torch.bfloat16), "dtype": torch.float32, "tolerance": 1e-2}
    follow(
        nn.Sequential(*layers).to(memory_format=torch.channels_last),
        (2, 5, 5),
        prepare=lambda model: allstep.SyncBatchNorm.convert(group, model),
        sharding=sharding,
        **(narrow if autocast else {}),
    )


@SHARDINGS
@pytest.mark.parametrize("from_default_stream", [True, False])
def test_a_late_branch_on_a_side_stream(follow, device, sharding, from_default_stream):
    need_streams(device)
    side = torch.Stream(device)

    def loss(branches, x):
        late = on_stream(side, lambda: Stalled.apply(branches[1](x), 1))
        return (branches[0](x) * late).square().mean()

    def train():
        follow(nn.ModuleList([perceptron(), perceptron()]), loss=loss, sharding=sharding, clip=0.1)

    train() if from_default_stream else on_stream(torch.Stream(device), train)


@SHARDINGS
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(follow, device, sharding, mode):
    need_cuda(device)
    options = {"dtype": torch.float32, "tolerance": 1e-5}
    follow(perceptron(), prepare=lambda m: m.compile(mode=mode), sharding=sharding, **options)


@SHARDINGS
def test_a_model_that_visits_the_host_between_steps(follow, device, sharding):
    follow(perceptron(), between_steps=lambda model: model.cpu().to(device), sharding=sharding)


@SHARDINGS
def test_dropout_resumes_bit_for_bit(group, device, folder, sharding):
    def train(name, steps):
        torch.manual_seed(0)
        model = nn.Sequential(perceptron(), nn.Dropout(), perceptron())
        replica = allstep.Replica(group, model)
        optimizer = allstep.AdamW(replica, sharding=sharding)
        with allstep.Checkpoints(group, folder / name) as checkpoints:
            checkpoints.track("model", replica)
            checkpoints.track("optimizer", optimizer)
            for step in range(checkpoints.resume() or 0, steps):
                optimizer.zero_grad()
                replica.backward(squared_error(model, torch.randn(5, 6, device=device)), 5)
                optimizer.step()
                checkpoints.save(step + 1)
        return model.state_dict()

    train("stopped", 2)
    torch.testing.assert_close(train("stopped", 4), train("whole", 4), rtol=0, atol=0)


def test_a_job_that_never_set_a_seed_goes_on_with_its_streams(group, device, folder):
    def draws(start_of_process, steps):
        torch.manual_seed(start_of_process)  # Each process starts with a seed of its own.
        replica = allstep.Replica(group, perceptron())
        drawn = []
        with allstep.Checkpoints(group, folder) as checkpoints:
            checkpoints.track("model", replica)
            for step in range(checkpoints.resume() or 0, steps):
                drawn.append((torch.rand(1).item(), torch.rand(1, device=device).item()))
                replica.skip()
                if step == 1:
                    checkpoints.save(2)
        return drawn

    unbroken = draws(11, 5)
    assert draws(12, 5) == unbroken[2:]


def test_collectives_take_host_strided_and_boolean_tensors(group, device):
    table = torch.ones(3, 3, device=device)
    for tensor in (torch.ones(3), table[:, 1]):
        group.all_reduce(tensor)
        assert tensor.tolist() == [group.size] * 3
    assert table.sum().item() == 6 + 3 * group.size
    flags = torch.full((2,), group.rank == 0, device=device)
    group.broadcast(flags)
    assert flags.tolist() == [True, True]
    joined = allstep.gather(group, {"rows": table[: group.rank, 0]})
    assert joined["rows"].tolist() == [1] * sum(range(group.size))


def test_loader_workers_feed_through_pinned_memory(group, device):
    loader = DataLoader(
        TensorDataset(torch.arange(40)),
        batch_sampler=allstep.DistributedSampler(group, 40, batch_size=13),
        collate_fn=allstep.collate,
        num_workers=1,
        pin_memory=device.type != "cpu",
    )
    total = sum(batch[0].to(device, non_blocking=True).sum() for batch in loader if batch)
    group.all_reduce(total)
    assert total.item() == sum(range(40))
