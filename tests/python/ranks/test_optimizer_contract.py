"""What torch.optim promises of `state`, of copies and of torch.distributed.checkpoint."""

import copy
import io
from collections import defaultdict

import allstep
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp


def halve_a_moment(optimizer, model):
    optimizer.state[model.weight]["exp_avg"].data.mul_(0.5)


def only_read(optimizer, model):
    assert len(optimizer.state) == 2
    assert model.bias in optimizer.state
    assert optimizer.state[model.weight]["step"] == 2
    assert optimizer.state[model.weight]["exp_avg"].device == model.weight.device


def through_a_pickle(optimizer, model):
    torch.save(optimizer, file := io.BytesIO())
    file.seek(0)
    saved = torch.load(file, weights_only=False).state_dict()
    optimizer.state.clear()
    optimizer.load_state_dict(saved)


def through_dcp(optimizer, model):
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer))
    optimizer.state.clear()
    optimizer.zero_grad()
    dcp.set_optimizer_state_dict(model, optimizer, saved)


HABITS = {
    "read": only_read,
    "clear": lambda optimizer, model: optimizer.state.clear(),
    "assign": lambda optimizer, model: setattr(optimizer, "state", defaultdict(dict)),
    "delete": lambda optimizer, model: optimizer.state.pop(model.bias),
    "edit": halve_a_moment,
    "copy": lambda optimizer, model: optimizer.load_state_dict(
        copy.deepcopy(optimizer).state_dict()
    ),
    "pickle": through_a_pickle,
    "dcp": through_dcp,
}


@pytest.mark.parametrize("sharding", ["off", "on"])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_what_it_gives_in_torch(group, device, habit, sharding):
    model = nn.Linear(3, 3).to(device, torch.float64)
    twin, x = copy.deepcopy(model), torch.randn(4, group.size, 3).to(device, torch.float64)
    replica = allstep.Replica(group, model)
    ours = allstep.AdamW(replica, lr=0.1, sharding=sharding)
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.1)
    assert not ours.state
    for step, batch in enumerate(x):
        replica.backward(model(batch[group.rank]).square().mean(), 1)
        twin(batch).square().mean().backward()
        for optimizer, net in ((ours, model), (theirs, twin)):
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                ours.consolidate_state_dict(to=None)
                HABITS[habit](optimizer, net)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-9)


def test_one_rank_may_read_the_state_alone(cpu_group):
    replica = allstep.Replica(cpu_group, nn.Linear(3, 3))
    optimizer = allstep.AdamW(replica)
    for step in range(1, 4):
        optimizer.zero_grad()
        replica.backward(replica(torch.ones(1, 3)).sum(), 1)
        optimizer.step()
        if cpu_group.rank == 0:
            assert optimizer.state[replica.weight]["step"] == step


def test_an_optimizer_with_master_weights_refuses_to_be_copied(group):
    optimizer = allstep.AdamW(allstep.Replica(group, nn.Linear(3, 3)), master_weights=True)
    with pytest.raises(allstep.Error, match="state_dict"):
        copy.deepcopy(optimizer)


@pytest.mark.parametrize("library", [allstep, torch.optim])
def test_a_resized_embedding_is_followed(group, device, library):
    model = nn.Embedding(3, 2).to(device, torch.float64)
    twin, rows = copy.deepcopy(model), torch.arange(5, device=device)
    replica = allstep.Replica(group, model)
    replica.backward(model(rows[:2]).sum(), 1)
    for net in (model, twin):
        net.zero_grad()
        net.weight.data = torch.cat([net.weight.data, net.weight.data[:2] + 1])
    optimizers = library.SGD(model.parameters(), lr=0.1), torch.optim.SGD(twin.parameters(), lr=0.1)
    mine = rows[group.rank :: group.size]
    replica.backward(model(mine).square().mean(), len(mine))
    twin(rows).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(model.weight, twin.weight, rtol=0, atol=1e-9)
