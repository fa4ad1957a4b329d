"""The default generator is one process's outside training, and each rank's own within it."""

import copy

import allstep
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def distinct(group, tensor):
    return len({tuple(each.flatten().tolist()) for each in allstep.gather_each(group, tensor)})


def dropping():
    return nn.Sequential(nn.Dropout(), nn.Linear(64, 1))


def test_a_split_after_making_the_replica_is_one_processs(group, device):
    model = dropping()
    state = torch.get_rng_state()
    expected = torch.randperm(100)
    torch.set_rng_state(state)
    allstep.Replica(group, model).eval()(torch.ones(1, 64, device=device))
    assert torch.randperm(100).equal(expected)


@pytest.mark.parametrize("kind", ["dropout", "attention", "lstm"])
def test_the_first_forward_has_masks_of_each_ranks_own(group, device, kind):
    x = torch.ones(8, 1, 16, device=device)
    model, forward = {
        "dropout": (nn.Sequential(nn.Dropout(), nn.Linear(16, 16)), lambda: model(x)),
        "attention": (
            nn.MultiheadAttention(16, 2, dropout=0.5),
            lambda: model(x, x, x, need_weights=False)[0],
        ),
        "lstm": (nn.LSTM(16, 16, 2, dropout=0.5), lambda: model(x)[0]),
    }[kind]
    replica = allstep.Replica(group, model)
    assert distinct(group, forward()) == replica.group.size


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_recomputes_the_first_masks(group, device, reentrant):
    replica = allstep.Replica(group, dropping())
    masks = []
    replica.module[0].register_forward_hook(lambda _, inputs, output: masks.append(output))
    x = torch.ones(1, 64, device=device, requires_grad=True)
    replica.backward(checkpoint(replica.module, x, use_reentrant=reentrant).sum(), 1)
    assert masks[0].equal(masks[1])
    assert distinct(group, masks[0]) == group.size


def test_a_script_that_draws_its_own_batches_gets_different_ones(group, device):
    replica = allstep.Replica(group, nn.Linear(8, 1))
    counts = []
    for _ in range(4):
        x = torch.randn(2, 8)
        counts.append(distinct(group, x))
        replica.backward(replica(x.to(device)).mean(), 2)
    assert counts == [1] + [group.size] * 3


def test_a_loop_that_draws_nothing_leaves_the_generator_alone(group, device):
    replica = allstep.Replica(group, nn.Linear(8, 1))
    state = torch.get_rng_state()
    for _ in range(3):
        replica.backward(replica(torch.ones(2, 8, device=device)).mean(), 2)
    assert torch.get_rng_state().equal(state)


def test_ranks_draw_their_own_within_a_pass_and_alike_between_passes(group, device, folder):
    start = dropping()

    def train(name, stop_at=None):
        torch.manual_seed(1)
        replica = allstep.Replica(group, copy.deepcopy(start))
        loader = allstep.DataLoader(group, torch.ones(4 * group.size, 64), 2 * group.size)
        drawn = {}
        with allstep.Checkpoints(group, folder / name) as checkpoints:
            checkpoints.track("model", replica)
            checkpoints.track("loader", loader)
            checkpoints.resume()
            for epoch in range(loader.first_epoch, 3):
                for x in loader:
                    drawn["within", replica.steps] = noise = torch.randn(3)
                    assert distinct(group, noise) == group.size
                    replica.backward(replica(x.to(device)).mean(), len(x))
                    if replica.steps == stop_at:
                        return checkpoints.save(replica.steps)
                drawn["after", epoch] = split = torch.randperm(20)
                assert distinct(group, split) == 1
                if stop_at == f"epoch {epoch}":
                    return checkpoints.save(replica.steps)
        return drawn

    unbroken = train("unbroken")
    assert not unbroken["after", 0].equal(unbroken["after", 1])
    for stop_at in (1, 2, "epoch 0"):
        train(str(stop_at), stop_at)
        resumed = train(str(stop_at))
        assert ("after", 2) in resumed
        assert all(unbroken[key].equal(numbers) for key, numbers in resumed.items())
