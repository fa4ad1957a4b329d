"""micro_batch_size="auto", with allocations that are made to fail."""

import copy
import gc
import random
import weakref

import allstep
import pytest
import torch
from support import standin
from torch import nn
from torch.nn import functional as F
from torch.utils import data

FAILURES = 200
BATCH = 48


def fail_to_allocate(kind=0):
    if kind == 0:
        torch.empty(2**60, dtype=torch.uint8, device="cpu")
    raise [torch.OutOfMemoryError("injected"), MemoryError()][kind - 1]


def sample(index):
    """A sequence with a tag for each token."""
    seeded = torch.Generator().manual_seed(index)
    x = torch.randn(1 + index % 5, 3, generator=seeded, dtype=torch.float64)
    return {"x": x, "tags": x.argmax(1), "index": index}


SAMPLES = [sample(index) for index in range(2 * BATCH)]


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def collate(samples):
    x, tags = ([it[name] for it in samples] for name in ("x", "tags"))
    indices = [it["index"] for it in samples]
    return allstep.pad_collate(x)[0], allstep.pad_collate(tags, -100)[0], indices


def network(*middle):
    return nn.Sequential(
        nn.Linear(3, 6), nn.Tanh(), *middle, nn.Linear(6, 6), nn.Linear(6, 3)
    ).double()


def losses_of(model, batch, two_counts=False, between=lambda hidden: None):
    x, tags, _ = batch
    between(hidden := model[:-1](x.flatten(0, 1)))
    scores = model[-1](hidden)
    losses = {"tokens": F.cross_entropy(scores, tags.flatten())}
    if two_counts:
        losses["samples"] = F.mse_loss(scores.view(x.shape)[:, 0], x[:, 0])
    return losses


def failing(place, kind=0):
    """What to call in the middle of the model. In backward the last layer's bucket has left."""
    if place == "forward":
        return lambda hidden: fail_to_allocate(kind)
    return lambda hidden: hidden.register_hook(lambda gradient: fail_to_allocate(kind))


def loader_of(group, dataset=SAMPLES, **options):
    return allstep.DataLoader(
        group, dataset, BATCH, collate_fn=collate, micro_batch_size="auto", **options
    )


@pytest.mark.parametrize(("sharding", "two_counts"), [("on", False), ("off", True)])
def test_failures_on_random_ranks_lose_nothing(group, sharding, two_counts):
    model = network()
    twin, replica = copy.deepcopy(model), allstep.Replica(group, model, bucket_mb=1e-4)
    optimizer = allstep.SGD(replica, lr=0.1, momentum=0.9, sharding=sharding)
    plain = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    dice, failures = random.Random(group.rank), []

    def compute_loss(batch):
        if len(batch[0]) == 1 or dice.random() > 0.25:
            return losses_of(model, batch, two_counts)

        def fail(*_):
            failures.append(place)
            fail_to_allocate(len(failures) % 3)

        place = dice.choice(["forward", "backward"])
        between = fail if place == "forward" else lambda hidden: hidden.register_hook(fail)
        return losses_of(model, batch, two_counts, between)

    while sum(allstep.gather_each(group, len(failures))) < FAILURES / 2:
        # A new loader begins with whole shares again.
        for step, batch in enumerate(loader_of(group)):
            optimizer.zero_grad(), plain.zero_grad()
            loss = replica.forward_backward(compute_loss, batch)
            whole = collate(SAMPLES[step * BATCH :][:BATCH])
            (expected := sum(losses_of(twin, whole, two_counts).values())).backward()
            optimizer.step(), plain.step()
            assert loss.item() == pytest.approx(expected.item(), abs=1e-9)
            assert replica.last_step.weights[two_counts] == (whole[1] >= 0).sum()
    assert set(failures) == {"forward", "backward"}
    ours = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(ours, dict(twin.state_dict()), rtol=0, atol=1e-9)


SOURCES = {
    "indices": lambda group: {},
    "workers": lambda group: {"num_workers": 1},
    "sampler": lambda group: {"sampler": range(len(SAMPLES))},
    "prefetcher": lambda group: {"read_ahead": lambda batches: iter([*batches])},
    "split stream": lambda group: {"dataset": Stream(SAMPLES), "split_stream": True},
    "own stream": lambda group: {"dataset": Stream(SAMPLES[group.rank :: group.size])},
}


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("source", SOURCES)
def test_only_the_rank_that_ran_out_cuts_finer_and_it_remembers(group, source, place, capfd):
    model, share, calls, activations = network(), BATCH // group.size, [], []
    twin, replica = copy.deepcopy(model), allstep.Replica(group, model)

    def compute_loss(batch):
        calls.append(len(batch[0]))
        assert not any(it() is not None for it in activations), "a failed attempt holds memory"

        def between(hidden):
            if group.rank == 0 and len(batch[0]) == share:
                activations.append(weakref.ref(hidden))
                failing(place)(hidden)

        return losses_of(model, batch, between=between)

    gc.disable()
    try:
        for step, batch in enumerate(loader_of(group, **SOURCES[source](group))):
            model.zero_grad(set_to_none=step == 0), twin.zero_grad()
            replica.forward_backward(compute_loss, batch)
            losses_of(twin, collate(SAMPLES[step * BATCH :][:BATCH]))["tokens"].backward()
            torch.testing.assert_close(
                model[0].weight.grad.cpu(), twin[0].weight.grad, rtol=0, atol=1e-9
            )
    finally:
        gc.enable()
    if group.rank == 0:
        assert calls == [share] + [share // 2] * 4
        assert capfd.readouterr().err.count(f"micro-batch size of {share // 2}") == 1
    else:
        assert calls == [share] * (2 if place == "forward" else 3)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.data += 1
        return x


def step_with_room_for(group, most, replica, place="forward", loss=losses_of):
    """Rank 0 cannot take more than `most` samples at once."""

    def compute_loss(batch):
        fits = group.rank > 0 or len(batch[0]) <= most
        return loss(
            replica.module, batch, between=(lambda hidden: None) if fits else failing(place)
        )

    replica.forward_backward(compute_loss, next(iter(loader_of(group))))


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(
    ("layer", "options", "most", "message"),
    [
        (nn.Identity(), {}, 0, "for a single sample"),
        (nn.BatchNorm1d(6), {}, 8, "change the result: BatchNorm"),
        (nn.BatchNorm1d(6, track_running_stats=False), {"batch_norm": "local"}, 8, "BatchNorm"),
        (Counting(), {}, 8, "changes buffer 2.calls"),
    ],
)
def test_what_a_finer_cut_cannot_mend_is_said(group, layer, options, most, message, place):
    replica = allstep.Replica(group, network(copy.deepcopy(layer)), **options)
    with pytest.raises(allstep.Error, match=message if group.rank == 0 else "failed on rank 0"):
        step_with_room_for(group, most, replica, place)
    assert replica.steps == 0


def test_norms_that_keep_the_samples_apart_are_cut(group):
    each_alone = nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2), nn.Flatten()
    replica = allstep.Replica(group, network(nn.BatchNorm1d(6).eval(), *each_alone))
    step_with_room_for(group, 4, replica)
    assert replica.steps == 1


def test_a_loss_that_is_not_linear_is_not_cut(group):
    alone = group.split(group.rank)

    def root(*given, **options):
        return losses_of(*given, **options)["tokens"].sqrt()

    replica = allstep.Replica(alone, network())
    step_with_room_for(alone, BATCH, replica, loss=root)
    with pytest.raises(allstep.Error, match="not linear"):
        step_with_room_for(alone, 8, replica, loss=root)


def test_an_earlier_gradient_is_kept_or_its_loss_is_said(group):
    replica = allstep.Replica(group, network())
    step_with_room_for(group, BATCH, replica)
    once = replica.module[0].weight.grad.cpu().clone()
    step_with_room_for(group, 4, replica, "forward")
    torch.testing.assert_close(replica.module[0].weight.grad.cpu(), 2 * once, rtol=0, atol=1e-9)
    with pytest.raises(allstep.Error, match="earlier gradient" if group.rank == 0 else "rank 0"):
        step_with_room_for(group, 4, replica, "backward")


def test_an_evaluation_that_runs_out_counts_each_sample_once(group):
    def measure(batch):
        if len(batch[0]) > 3 + group.rank:
            fail_to_allocate()
        return {"index": torch.tensor(batch[2])}

    figures = allstep.Replica(group, network()).evaluate(measure, loader_of(group))
    assert figures == {"index": pytest.approx((len(SAMPLES) - 1) / 2, abs=1e-12)}


def test_a_good_step_launches_and_waits_no_more_than_without_the_option(group):
    if not standin.is_standin(group.device):
        pytest.skip("only the stand-in device counts launches")

    def cost(size):
        replica = allstep.Replica(group, network())
        optimizer = allstep.SGD(replica, lr=0.1)
        loader = allstep.DataLoader(
            group, SAMPLES * 3, BATCH, collate_fn=collate, micro_batch_size=size
        )
        for batch in loader:
            counter = standin.Counter()
            optimizer.zero_grad()
            replica.forward_backward(lambda batch: losses_of(replica.module, batch), batch)
            optimizer.step()
        return counter.operators, counter.host_waits

    assert cost("auto") == cost(None)
