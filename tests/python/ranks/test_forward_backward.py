"""forward_backward() and evaluate(), with and without a micro_batch_size, beside plain PyTorch."""

import copy
import pickle
import random

import allstep
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

SAMPLES, BATCH = 23, 11  # The last batch has one sample.
SIZES = [None, 2, "auto"]


def table():
    """Tags for four tokens of each sample, of which about half are ignored."""
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(SAMPLES, 4, 3, generator=seeded, dtype=torch.float64)
    ignored = torch.rand(SAMPLES, 4, generator=seeded) < 0.5
    ignored[:, 0] = False
    return data.TensorDataset(x, x.argmax(2).masked_fill(ignored, -100))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(table())


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def tokens(model, x, tags):
    return F.cross_entropy(model(x).flatten(0, 1), tags.flatten())


def samples(model, x, tags):
    return F.mse_loss(model(x), x)


LOSSES = {
    "tokens": tokens,
    "two counts": lambda *given: {"tokens": tokens(*given), "samples": samples(*given)},
    "mean and sum": lambda model, x, tags: [tokens(model, x, tags), model(x).square().sum()],
    "weight": lambda model, x, tags: (tokens(model, x, tags), (tags >= 0).sum()),
}


def total(loss):
    if isinstance(loss, tuple):
        return loss[0]
    return (
        sum(loss.values() if isinstance(loss, dict) else loss)
        if not torch.is_tensor(loss)
        else loss
    )


def assert_same_gradients(model, twin):
    ours, theirs = ([it.grad.cpu() for it in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


def check_epoch(group, loader, loss, zero_grad=nn.Module.zero_grad):
    """Returns the samples in each of this rank's calls of the loss."""
    model, sizes = network(), []
    twin, replica = copy.deepcopy(model), allstep.Replica(group, model)

    def compute_loss(batch):
        sizes.append(len(batch[0]))
        return loss(model, *batch)

    for batch, rows in zip(loader, torch.arange(SAMPLES).split(BATCH), strict=True):
        zero_grad(model), zero_grad(twin)
        global_loss = replica.forward_backward(compute_loss, batch)
        (expected := total(loss(twin, *table()[rows]))).backward()
        assert global_loss.item() == pytest.approx(expected.item(), abs=1e-9)
        assert_same_gradients(model, twin)
    return sizes


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_equals_one_process(group, loss, size):
    loader = allstep.DataLoader(group, table(), BATCH, micro_batch_size=size)
    sizes = check_epoch(group, loader, LOSSES[loss])
    if size != 2 or loss in ("tokens", "weight"):  # These need no forward pass for their totals.
        assert sum(allstep.gather_each(group, sum(sizes))) == SAMPLES


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("keep", [lambda model: None, lambda model: model.zero_grad(False)])
def test_a_step_adds_to_earlier_gradients(group, keep, size):
    check_epoch(
        group, allstep.DataLoader(group, table(), BATCH, micro_batch_size=size), tokens, keep
    )


def test_a_micro_batch_that_was_changed_in_place_comes_fresh_the_second_time(group):
    def halving(model, x, tags):
        return LOSSES["two counts"](model, x.div_(2), tags)

    check_epoch(group, allstep.DataLoader(group, table(), BATCH, micro_batch_size=2), halving)


SOURCES = {
    "shares": lambda group: {"dataset": table(), "shares": range(group.size, 0, -1)},
    "costs": lambda group: {"dataset": table(), "costs": range(SAMPLES)},
    "sampler": lambda group: {"dataset": table(), "sampler": range(SAMPLES)},
    "stream": lambda group: {"dataset": Stream(), "split_stream": True},
    "workers": lambda group: {"dataset": table(), "num_workers": 1},
    "prefetcher": lambda group: {"dataset": table(), "read_ahead": lambda it: iter([*it])},
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_is_cut_as_one_process_would_cut_it(group, source):
    loader = allstep.DataLoader(
        group, batch_size=BATCH, micro_batch_size=3, **SOURCES[source](group)
    )
    mine = [[part[0] for part in batch.parts] for batch in loader]
    for step, rows in enumerate(table().tensors[0].split(BATCH)):
        parts = [it.tolist() for its in allstep.gather_each(group, mine[step]) for it in its]
        assert sorted(parts) == sorted(part.tolist() for part in rows.split(3))


def test_what_cuts_a_stream_can_be_sent_to_a_spawned_worker(group):
    loader = allstep.DataLoader(group, Stream(), BATCH, split_stream=True, micro_batch_size=3)
    positions = loader._reader.source._split.positions_up_to(BATCH)
    assert pickle.loads(pickle.dumps(positions))(BATCH) == positions(BATCH)


def draws_of(group, source):
    """Whatever is drawn for each micro-batch, by its first number, and between the steps."""
    torch.manual_seed(0)
    replica, drawn, between = allstep.Replica(group, network()), {}, []

    def collate(rows):
        return data.default_collate(rows)[0], random.random()

    def compute_loss(batch):
        on_device = torch.rand((), device=group.device).item()
        numbers = [batch[1], on_device, torch.rand(()).item(), random.random(), np.random.rand()]
        drawn[repr(batch[0].flatten()[0].item())] = numbers
        torch.manual_seed(len(drawn))  # It must not outlast the micro-batch.
        return replica(batch[0]).mean()

    options = SOURCES[source](group) | {"collate_fn": collate}
    for batch in allstep.DataLoader(group, batch_size=BATCH, micro_batch_size=2, **options):
        between.append([torch.rand(()).item(), torch.rand((), device=group.device).item()])
        replica.zero_grad()
        replica.forward_backward(compute_loss, batch)
    return {k: v for each in allstep.gather_each(group, drawn) for k, v in each.items()}, between


@pytest.mark.parametrize("source", ["costs", "sampler", "stream"])
def test_random_numbers_follow_the_micro_batch_and_not_the_rank(group, source):
    drawn, between = draws_of(group, source)
    assert (drawn, between) == draws_of(group.split(group.rank), source)
    numbers = [number for each in [*drawn.values(), *between] for number in each]
    assert len(drawn) == 13 and len(set(numbers)) == len(numbers)


@pytest.mark.several_ranks
def test_a_later_seed_for_each_rank_is_refused(group):
    replica = allstep.Replica(group, network())
    batch = next(iter(allstep.DataLoader(group, table(), BATCH, micro_batch_size=2)))
    torch.manual_seed(1 + group.rank)
    with pytest.raises(allstep.Error, match="same number on all ranks"):
        replica.forward_backward(lambda batch: tokens(replica, *batch), batch)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_sees_one_micro_batch_and_moves_once_in_a_step(group, momentum):
    model = nn.Sequential(nn.Linear(3, 3), nn.Flatten(), nn.BatchNorm1d(12, momentum=momentum))
    twin = copy.deepcopy(model.double())
    replica = allstep.Replica(group, model)
    loader = allstep.DataLoader(group, table(), BATCH, min_batch=2, micro_batch_size=5)
    for batch, sizes, x in zip(
        loader, [[5, 6], [5, 5, 2]], table().tensors[0].split([11, 12]), strict=True
    ):
        replica.zero_grad(), twin.zero_grad()
        replica.forward_backward(lambda batch: model(batch[0]).sin().mean(), batch)
        start, mean = copy.deepcopy(twin[2].state_dict()), 0
        for part in x.split(sizes):
            twin[2].load_state_dict(start)
            (twin(part).sin().mean() * len(part) / len(x)).backward()
            mean += torch.stack([twin[2].running_mean, twin[2].running_var]) * len(part) / len(x)
        twin[2].running_mean, twin[2].running_var = mean
        assert_same_gradients(model, twin)
        ours = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        torch.testing.assert_close(ours, dict(twin.state_dict()), rtol=0, atol=1e-9)


def fails_everywhere(group, size, loss, message, model=None):
    replica = allstep.Replica(group, model or network())
    batch = next(iter(allstep.DataLoader(group, table(), SAMPLES, micro_batch_size=size)))
    with pytest.raises(allstep.Error, match=message):
        replica.forward_backward(lambda batch: loss(replica.module, *batch), batch)


def test_what_fixed_micro_batches_cannot_keep_is_refused(group):
    def gathering(model, x, tags):
        return allstep.gather_with_grad(group, model(x))[0].mean()

    def following(model, x, tags):
        model.largest.copy_(x.max())
        return tokens(model, x, tags)

    fails_everywhere(group, 2, gathering, "whichever micro-batches")
    fails_everywhere(group, 2, lambda *given: samples(*given).sqrt(), "not linear")
    (model := network()).register_buffer("largest", torch.zeros(()))
    fails_everywhere(group, 2, following, "buffer largest follows the samples", model)


@pytest.mark.parametrize("size", SIZES)
def test_an_exception_on_one_rank_reaches_all_and_the_next_step_runs(group, size):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(4)).double()
    replica = allstep.Replica(group, model)
    batch = next(iter(allstep.DataLoader(group, table(), BATCH, micro_batch_size=size)))
    with pytest.raises(ZeroDivisionError if group.rank == 0 else allstep.PeerError):
        replica.forward_backward(lambda batch: tokens(model, *batch) * (1 / group.rank) ** 0, batch)
    replica.forward_backward(lambda batch: tokens(model, *batch), batch)
    assert replica.steps == 1


def test_any_structure_reaches_the_device(group):
    replica, x = allstep.Replica(group, network()), table().tensors[0]

    def compute_loss(batch):
        packed, (listed, name) = batch.pop("packed"), batch["rest"]
        assert packed.data.device == listed[0].device == group.device
        assert packed.batch_sizes.is_cpu and name == "name"
        return replica(packed.data).mean()

    batch = {"packed": pack_sequence([*x]), "rest": ([x], "name")}
    replica.forward_backward(compute_loss, batch)
    assert "packed" in batch


@pytest.mark.several_ranks
def test_idle_ranks_draw_a_hint(group, capfd):
    allstep.DataLoader(group, table(), 2 * group.size, micro_batch_size=2)
    assert not capfd.readouterr().err
    for options in {}, {"sampler": range(SAMPLES)}:
        allstep.DataLoader(
            group, table(), 2 * group.size, micro_batch_size=4 * group.size, **options
        )
        assert ("stay idle: lower it to 2" in capfd.readouterr().err) == (group.rank == 0)


def test_misuse_is_named(group):
    for size in 0, -1, 2.5, "most", True:
        with pytest.raises(ValueError, match="positive whole number"):
            allstep.DataLoader(group, table(), BATCH, micro_batch_size=size)
    with pytest.raises(TypeError, match="split_stream=True"):
        allstep.DataLoader(group, Stream(), BATCH, micro_batch_size=2)
    with pytest.raises(TypeError, match="forward_backward"):
        _, _ = next(iter(allstep.DataLoader(group, table(), BATCH, micro_batch_size=2)))
    replica = allstep.Replica(group, network())
    with pytest.raises(TypeError, match="must return the loss"):
        replica.forward_backward(lambda batch: None, table()[:2])
    with pytest.raises(allstep.Error, match='what "correct" is the mean over'):
        replica.evaluate(lambda batch: {"correct": batch[1].eq(0).sum()}, [table()[:2]])
    padding = data.DistributedSampler(table(), 2, 0)
    with pytest.raises(TypeError, match="repeats or drops samples"):
        replica.evaluate(dict, data.DataLoader(table(), sampler=padding))


@pytest.mark.parametrize(
    "options", [{"zero_rows": True}, *({"micro_batch_size": it} for it in SIZES)]
)
def test_an_evaluation_covers_each_sample_once(group, options):
    model = nn.Sequential(network(), nn.Dropout(), nn.BatchNorm1d(4).double().eval())
    twin = copy.deepcopy(model).eval()

    def measure(model, x, tags):
        assert not torch.is_grad_enabled()
        correct = model(x)[:, 0].argmax(1) == tags[:, 0]
        return {"accuracy": correct, "loss": (tokens(model, x, tags), (tags >= 0).sum())}

    loader = allstep.DataLoader(group, table(), BATCH, **options)
    figures = allstep.Replica(group, model).evaluate(lambda batch: measure(model, *batch), loader)
    with torch.no_grad():
        whole = measure(twin, *table().tensors)
    expected = {
        "accuracy": whole["accuracy"].sum().item() / SAMPLES,
        "loss": whole["loss"][0].item(),
    }
    assert figures == pytest.approx(expected, abs=1e-12)
    assert [layer.training for layer in (model, *model)] == [True, True, True, False]
