import copy
import dataclasses
import gc
import json
import threading
import time
import weakref

import allstep
import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network(*between):
    return nn.Sequential(nn.Linear(4, 9), *between, nn.Tanh(), nn.Linear(9, 4)).double()


def batches(steps, rows, device):
    seeded = torch.Generator().manual_seed(1)
    return torch.randn(steps, rows, 4, dtype=torch.float64, generator=seeded).to(device)


def assert_same(model, reference, tolerance=1e-9):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("sharding", ["on", "off"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_optimizers_equal_pytorchs_with_groups_a_schedule_and_clipping(
    group, rows, uneven, name, options, sharding
):
    def groups(model):
        return [{"params": model[0].parameters(), "eps": 0.1}, {"params": model[2].parameters()}]

    model = network().to(group.device)
    reference = copy.deepcopy(model)
    replica = allstep.Replica(group, model, bucket_mb=1e-4)
    ours = getattr(allstep, name)(replica, groups(model), sharding=sharding, **options)
    theirs = getattr(torch.optim, name)(groups(reference), **options)
    assert ours.sharded == (sharding == "on")
    # This schedule changes the momentum too.
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, [0.1, 0.03], 10) for o in (ours, theirs)]
    for x in batches(8, rows, group.device):
        replica.backward((model(x[uneven]) - 1).square().mean(), len(x[uneven]))
        (reference(x) - 1).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.8)
        assert replica.clip_grad_norm(0.8).item() == pytest.approx(norm.item(), rel=1e-9)
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.optimizer.zero_grad()
            schedule.step()
    assert_same(model, reference)


def test_terms_and_micro_batches_with_a_stock_optimizer(group, rows, uneven):
    model = network().to(group.device)
    reference = copy.deepcopy(model)
    replica = allstep.Replica(group, model)
    x = batches(1, rows, group.device)[0]
    replica.begin_step([len(x[uneven]), (x[uneven] > 0).sum()], micro_batches=len(x[uneven]))
    for row in x[uneven]:
        y = model(row)
        replica.backward([(y.square().mean(), 1), (y[row > 0].mean(), (row > 0).sum())])
    (reference(x).square().mean() + reference(x)[x > 0].mean()).backward()
    for module in (model, reference):
        torch.optim.RMSprop(module.parameters()).step()
    assert replica.last_step.weights == [rows, (x > 0).sum()]
    assert_same(model, reference)


def test_an_exception_in_backward_reaches_all_ranks(group):
    model = network().to(group.device)
    replica = allstep.Replica(group, model)
    output = model(batches(1, 2, group.device)[0])
    last = group.rank == group.size - 1
    if last:
        output.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError if last else allstep.PeerError):
        replica.backward(output.mean(), 2)
    assert model[0].weight.grad is None


def test_loss_scaling_backs_off_until_float16_has_room(group, rows, uneven):
    model = network().to(group.device, torch.float32)
    reference = copy.deepcopy(model)
    replica = allstep.Replica(group, model, loss_scaling=allstep.LossScaling(initial=2.0**24))
    x = batches(1, rows, group.device)[0].float()
    while model[0].weight.grad is None and replica.steps < 20:
        with torch.autocast(group.device.type, torch.float16):
            output = model(x[uneven])
        replica.backward(output.float().square().mean(), len(output))
    reference(x).square().mean().backward()
    assert 1 < replica.loss_scale < 2**24
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad, rtol=0, atol=1e-3)


def test_a_cycle_through_the_model_is_collected(group, folder):
    model = network().to(group.device)
    model.replica = allstep.Replica(group, model)
    model.checkpoints = allstep.Checkpoints(group, folder)
    model.checkpoints.track("model", model.replica)
    model.checkpoints.track("mode", lambda model=model: model.training, model.train)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_sync_batch_norm_with_an_empty_share(group, rows):
    reference = network(nn.BatchNorm1d(9, momentum=None)).to(group.device)
    model = allstep.SyncBatchNorm.convert(group, copy.deepcopy(reference))
    replica = allstep.Replica(group, model)
    optimizers = allstep.SGD(replica, lr=0.1), torch.optim.SGD(reference.parameters(), lr=0.1)
    for step, x in enumerate(batches(3, 7, group.device)):
        share = x.tensor_split([0, 1][: group.size - 1] if step and group.size > 1 else group.size)[
            group.rank
        ]
        replica.backward((model(share) - share).square().mean(), len(share))
        (reference(x) - x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, reference)


def test_even_shares_are_those_of_pytorchs_sampler(group):
    size = 10 * group.size
    ours = allstep.DistributedSampler(group, size, batch_size=2 * group.size, seed=5)
    theirs = torch.utils.data.DistributedSampler(range(size), group.size, group.rank, seed=5)
    for epoch in range(3):
        theirs.set_epoch(epoch)
        assert [index for share in ours for index in share] == list(theirs)
    ours.seek(ours.steps_per_epoch + 1)
    assert list(ours) == ours.epoch(1)
    ours.set_epoch(7)
    assert [list(ours), list(ours)] == [ours.epoch(7), ours.epoch(8)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gives_each_sample_once_and_none_for_an_empty_share(group, workers):
    sampler = allstep.DistributedSampler(group, 11, batch_size=5, seed=3)
    loader = DataLoader(
        TensorDataset(torch.arange(11)),
        batch_sampler=sampler,
        collate_fn=allstep.collate,
        num_workers=workers,
    )
    for epoch in range(2):
        shares = [None if batch is None else batch[0] for batch in loader]
        assert len(shares) == len(loader) == 3
        assert (shares[-1] is None) == (group.rank > 0)
        order = torch.randperm(11, generator=torch.Generator().manual_seed(3 + epoch))
        for share, batch in zip(shares, order.split(5), strict=True):
            assert sorted(allstep.gather(group, share).tolist()) == sorted(batch.tolist())


def test_values_of_every_kind_arrive_as_they_were_sent(group):
    numbers = [0, -(2**63), 2**63 - 1, True, False, None, 0.1, -0.0, float("inf"), float("nan")]
    texts = ["", "nul\0", "ü語😀", "not UTF-8: \udcff", "long " * 1000]
    value = {"numbers": numbers, 7: tuple(texts), "\udcfe": [[], (), {}, [{"a": [1]}]]}
    assert repr(allstep.gather_each(group, value)) == repr([value] * group.size)
    assert repr(allstep.broadcast(group, value)) == repr(value)

    def of_rank(rank):
        """Long lists of plain items travel packed, beside short and mixed ones that do not."""
        plain = [0, -(2**63), 0.1, -0.0, float("nan"), rank, *texts[:4]]
        lists = plain * 20_000, plain, [*plain * 10, True]
        return {"flat": lists[rank % 3], "nested": [lists[0][:99], (lists[0][:98],)]}

    every = [of_rank(rank) for rank in range(group.size)]
    joined = {key: [it for each in every for it in each[key]] for key in every[0]}
    assert repr(allstep.gather(group, every[group.rank])) == repr(joined)
    assert repr(allstep.gather_each(group, every[group.rank])) == repr(every)
    mine = list(range(group.rank, 100 * group.size, group.size))
    assert allstep.gather(group, mine, indices=mine) == list(range(100 * group.size))
    assert allstep.broadcast(group, mine) is not mine
    with pytest.raises(ValueError, match="reserves"):
        allstep.gather(group, [{"\x1f": "text"}])
    with pytest.raises(TypeError, match="value/a/1/0 is a set"):
        allstep.gather(group, {"a": [1, (set(),)]})
    with pytest.raises(OverflowError):
        allstep.gather(group, [2**63] * 100)


def test_gather_takes_pythons_own_values(group):
    @dataclasses.dataclass
    class Output:
        text: list
        by_id: dict

    value = Output([f"é\udcff{group.rank}"], {7: numpy.full((1, 2), group.rank)})
    gathered = allstep.gather(group, value)
    assert gathered["text"] == [f"é\udcff{rank}" for rank in range(group.size)]
    assert gathered["by_id"][7].tolist() == [[rank, rank] for rank in range(group.size)]
    last = group.size - 1
    assert allstep.gather(group, 1.5, to=last) == (
        [1.5] * group.size if group.rank == last else None
    )
    with pytest.raises(TypeError, match="value/a/0 is a set"):
        allstep.gather(group, {"a": [set()]})
    if group.size == 1:
        return
    with pytest.raises(allstep.Error, match=r"(?s)(?=.*logits)(?=.*\[1, 3\]).*test_training.py:\d"):
        allstep.gather(group, {"logits": torch.zeros(1, 2 + group.rank)})


def test_gather_with_grad_gives_a_contrastive_loss_its_gradient(group, rows, uneven):
    model = network().to(group.device)
    reference = copy.deepcopy(model)
    replica = allstep.Replica(group, model)
    x = batches(1, rows, group.device)[0]
    mine = model(x[uneven])
    everyones, offset = allstep.gather_with_grad(group, mine)
    labels = torch.arange(len(mine), device=group.device) + offset
    replica.backward(nn.functional.cross_entropy(mine @ everyones.T, labels), len(mine))
    labels = torch.arange(rows, device=group.device)
    nn.functional.cross_entropy(reference(x) @ reference(x).T, labels).backward()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad, rtol=0, atol=1e-12)


def test_other_threads_run_during_a_wait(group, folder):
    """Rank 0 goes on only when a thread of each waiting rank has made a file."""
    if group.rank == 0:
        deadline = time.monotonic() + 60
        while len(list(folder.iterdir())) < group.size - 1:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    else:
        threading.Timer(0.3, (folder / str(group.rank)).touch).start()
    group.barrier()


def train_and_save(group, directory, steps, stock):
    torch.manual_seed(0)
    model = nn.Sequential(network(nn.Dropout(0.2)), nn.Linear(4, 4), nn.Linear(4, 4)).double()
    model[2].weight = model[1].weight
    replica = allstep.Replica(group, model)
    optimizer = torch.optim.Adagrad(model.parameters()) if stock else allstep.AdamW(replica)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    sampler = allstep.DistributedSampler(group, 24, batch_size=6)
    data, notes = batches(1, 24, group.device)[0], []
    with allstep.Checkpoints(group, directory) as checkpoints:
        checkpoints.track("model", replica)
        checkpoints.track("optimizer", optimizer)
        checkpoints.track("schedule", schedule)
        checkpoints.track("sampler", sampler)
        checkpoints.track("notes", lambda: notes, notes.extend)
        memory = checkpoints.track_per_sample("memory", dim=0)
        checkpoints.resume()
        while replica.steps < steps:
            for share in sampler:
                y = model(data[share] + (0 if memory.value is None else memory.value))
                memory.value = y.detach()
                optimizer.zero_grad()
                replica.backward(y.square().mean(), len(share))
                optimizer.step()
                schedule.step()
                notes.append(replica.steps)
                if replica.steps == steps:
                    break
        checkpoints.save(steps)
    assert notes == list(range(1, steps + 1))
    return model


@pytest.mark.parametrize("sharding", ["on", "off"])
def test_a_resume_leaves_nothing_of_the_optimizers_later_state(group, folder, sharding):
    layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    replica = allstep.Replica(group, layers)
    optimizer = allstep.AdamW(replica, lr=0.1, sharding=sharding)
    inputs = torch.ones(2, 4, device=group.device)

    def train(used):
        for _ in range(2):
            optimizer.zero_grad()
            replica.backward(sum(layer(inputs) for layer in used).square().mean(), 2)
            optimizer.step()
        return [it.detach().clone() for it in layers.parameters()]

    with allstep.Checkpoints(group, folder) as checkpoints:
        checkpoints.track("model", replica)
        checkpoints.track("optimizer", optimizer)
        train(layers[:1])  # The second layer has no moments yet.
        checkpoints.save(replica.steps)
        first = train(layers)
        checkpoints.resume()
        torch.testing.assert_close(train(layers), first, rtol=0, atol=0)


@pytest.mark.parametrize("stock", [False, True])
def test_a_resumed_job_is_bit_identical_and_safetensors_opens_its_files(group, folder, stock):
    undisturbed = train_and_save(group, folder / "a", 10, stock)
    for steps in (5, 7, 10):
        resumed = train_and_save(group, folder / "b", steps, stock)
    assert_same(resumed, undisturbed, tolerance=0)

    last = max((folder / "b").glob("step-*"))
    stored = {k: v for file in last.glob("*.safetensors") for k, v in load_file(file).items()}
    assert json.loads((last / "manifest.json").read_text())["version"] == 1
    assert any(v.shape == (4, 4) and v.equal(resumed[2].weight.cpu()) for v in stored.values())
    state = allstep.read_checkpoint(last, "model")
    torch.testing.assert_close(
        state, dict(resumed.state_dict()), rtol=0, atol=0, check_device=False
    )
