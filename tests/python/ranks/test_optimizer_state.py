"""State dicts that move between allstep's optimizers and torch.optim's."""

import copy

import allstep
import pytest
import torch
from support.twins import Net, Twins
from torch import nn

RULES = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1},
    "Adam": {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1},
    "AdamW": {"lr": 0.02, "eps": 1e-3},
}


def twins_with(group, sharding, name="AdamW"):
    def groups(model):
        rest = [*model.rare.parameters(), *model.body.parameters()]
        return [{"params": model.head.parameters(), "lr": 0.01}, {"params": rest}]

    twins = Twins(group, "stock")
    twins.plain = getattr(torch.optim, name)(groups(twins.twin), **RULES[name])
    twins.optimizer = getattr(allstep, name)(groups(twins.model), sharding=sharding, **RULES[name])
    return twins


def assert_same_state(ours, theirs):
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(
        ours["state"], theirs["state"], rtol=0, atol=1e-9, check_device=False
    )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("sharding", ["off", "on"])
def test_a_job_moves_from_torch_and_back(group, sharding, name):
    first = twins_with(group, sharding, name)
    assert_same_state(first.optimizer.state_dict(), first.plain.state_dict())
    first.train(5)
    first.optimizer.consolidate_state_dict(None)
    ours, theirs = first.optimizer.state_dict(), first.plain.state_dict()
    assert_same_state(ours, theirs)

    second = twins_with(group, sharding, name)
    second.train(1)
    second.optimizer.param_groups[0]["lr"] = 7.0
    second.both(lambda model: model.load_state_dict(first.twin.state_dict()))
    second.optimizer.load_state_dict(theirs)
    second.plain.load_state_dict(ours)
    assert_same_state(second.optimizer.state_dict(), theirs)
    second.step = first.step
    first.train(3)
    second.train(3)
    second.assert_same()
    second.twin = first.twin
    second.assert_same()


@pytest.mark.parametrize("sharding", ["off", "on"])
def test_one_rank_alone_gets_the_state_or_the_remedy(group, sharding):
    twins = twins_with(group, sharding)
    out_of_reach = sharding == "on" and group.size > 1 and group.backend != "shm"
    for asker in range(group.size):
        twins.train(2)
        if out_of_reach:
            if group.rank == asker:
                with pytest.raises(allstep.Error, match=rf"consolidate_state_dict\(to={asker}\)"):
                    twins.optimizer.state_dict()
            twins.optimizer.consolidate_state_dict(asker)
        if group.rank == asker:
            assert_same_state(twins.optimizer.state_dict(), twins.plain.state_dict())
            if sharding == "off":
                twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train(1)
    twins.assert_same()
    if out_of_reach:
        with pytest.raises(allstep.Error, match="consolidate_state_dict"):
            twins.optimizer.state_dict()


def test_a_sharded_state_that_one_rank_loaded_stops_the_next_step(group):
    twins = twins_with(group, "on")
    twins.train(2)
    saved = twins.plain.state_dict()
    if group.rank == 0:
        twins.optimizer.load_state_dict(saved)
    twins.both(nn.Module.zero_grad)
    twins.backward()
    if group.size > 1:
        with pytest.raises(allstep.Error, match=r"load_state_dict\(\) on all ranks"):
            twins.optimizer.step()
    twins.optimizer.load_state_dict(saved)
    twins.update()
    twins.assert_same()


@pytest.mark.parametrize("sharding", ["off", "on"])
def test_a_frozen_parameter_keeps_its_loaded_state_through_a_checkpoint(group, sharding, folder):
    def frozen():
        model = Net()
        model.body.requires_grad_(False)
        return model

    first = Twins(group, "stock")
    first.train(2)
    second, third = Twins(group, sharding, frozen), Twins(group, sharding, frozen)
    second.optimizer.load_state_dict(first.plain.state_dict())
    third.plain.load_state_dict(copy.deepcopy(first.plain.state_dict()))
    with allstep.Checkpoints(group, folder) as checkpoints:
        checkpoints.track("optimizer", second.optimizer)
        checkpoints.save(1)
    del checkpoints
    with allstep.Checkpoints(group, folder) as checkpoints:
        checkpoints.track("optimizer", third.optimizer)
        checkpoints.resume()
    second.plain.load_state_dict(first.plain.state_dict())
    for twins in (second, third):
        twins.train(1)
        twins.both(lambda model: model.requires_grad_(True))
        twins.train(2)
        twins.assert_same()


def test_master_weights_keep_their_precision(group, device):
    def make():
        model = nn.Linear(4, 3).to(device, torch.bfloat16)
        replica = allstep.Replica(group, model)
        return replica, allstep.AdamW(replica, master_weights=True)

    def step(replica, optimizer):
        optimizer.zero_grad()
        replica.backward(replica(torch.ones(1, 4).to(device, torch.bfloat16)).square().mean(), 1)
        optimizer.step()
        optimizer.consolidate_state_dict(to=None)
        return optimizer.state_dict()

    first, second = make(), make()
    saved = step(*first)
    assert saved["state"][0]["master_weight"].dtype == torch.float32
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(saved)
    torch.testing.assert_close(step(*second)["state"], step(*first)["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "another kind"),
        (lambda saved: saved["param_groups"].pop(), r"groups of \[2\] parameters"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "another kind"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(7)), "head.bias has shape"),
        (lambda saved: saved.pop("state"), "keys"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(group, spoil, message):
    twins = twins_with(group, "auto")
    twins.train(1)
    twins.optimizer.consolidate_state_dict(to=None)
    saved = twins.optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 7.0
    spoil(saved)
    with pytest.raises((ValueError, allstep.Error), match=message):
        twins.optimizer.load_state_dict(saved)
    twins.train(1)
    twins.assert_same()
