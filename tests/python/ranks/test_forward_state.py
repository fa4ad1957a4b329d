"""What forward and backward keep or change beside the gradients: buffers, and gradient hooks."""

import copy

import allstep
import pytest
import torch
from torch import nn


class Counting(nn.Linear):
    def __init__(self, add, persistent=True):
        super().__init__(2, 2)
        self.add = add
        self.register_buffer("counts", torch.zeros(2), persistent=persistent)

    def forward(self, x):
        self.add(self, x.sum(0))
        return super().forward(x).mean()


def train(replica, steps=3):
    x = torch.full((1, 2), 1.0 + replica.group.rank, device=replica.group.device)
    for _ in range(steps):
        replica.zero_grad()
        replica.backward(replica(x), 1)


def add_own(module, sums):
    module.counts.data.add_(sums)


@pytest.mark.several_ranks
@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_sums_over_a_share_is_named(group, persistent):
    replica = allstep.Replica(group, Counting(add_own, persistent))
    with pytest.raises(allstep.Error, match=r"buffer counts .*all_reduce"):
        train(replica, steps=1)


def test_a_buffer_that_sums_over_all_ranks_is_one_processs(group):
    def add_all(module, sums):
        group.all_reduce(sums)
        module.counts += sums

    replica = allstep.Replica(group, Counting(add_all))
    train(replica)
    assert replica.counts.tolist() == [3 * sum(range(1, group.size + 1))] * 2


def test_a_cache_whose_length_follows_the_share_is_no_alarm(group):
    def grow(module, sums):
        module.counts = torch.arange(3.0 + group.rank, device=sums.device)

    replica = allstep.Replica(group, Counting(grow, persistent=False))
    train(replica)
    assert len(replica.counts) == 3 + group.rank


def test_what_ddp_would_leave_alone_stays_each_ranks_own_and_is_saved(group, folder):
    def make():
        model = Counting(add_own)
        nn.init.constant_(model.bias, group.rank)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            model, ["counts", "bias"]
        )
        return allstep.Replica(group, model)

    first, second = make(), make()
    optimizer = torch.optim.SGD(first.parameters(), lr=1.0)
    for _ in range(3):
        train(first, steps=1)
        optimizer.step()
    for replica in (first, second):
        with allstep.Checkpoints(group, folder) as checkpoints:
            checkpoints.track("model", replica)
            checkpoints.resume() or checkpoints.save(1)
        del checkpoints
        assert replica.counts.tolist() == [3 * (1 + group.rank)] * 2
        assert replica.bias.tolist() == pytest.approx([group.rank - 1.5 / group.size] * 2)


NOT_LINEAR = {
    "clamp": lambda gradient: gradient.clamp(-100, 100),
    "in place": lambda gradient: gradient.clamp_(min=0) is None or None,
    "normalise": lambda gradient: gradient / gradient.norm(),
    "offset": lambda gradient: gradient + 1,
}


@pytest.mark.several_ranks
@pytest.mark.parametrize("hook", NOT_LINEAR)
def test_a_gradient_hook_that_is_not_linear_is_named(group, hook):
    replica = allstep.Replica(group, Counting(lambda *_: None))
    replica.weight.register_hook(NOT_LINEAR[hook])
    with pytest.raises(allstep.Error, match=r"hook of weight .*post_accumulate"):
        train(replica, steps=1)


def test_a_mask_is_exact_and_a_hook_that_only_looks_sees_nothing_else(group, device):
    model = Counting(lambda *_: None).to(device)
    twin, seen = copy.deepcopy(model), []
    for net in (model, twin):
        net.weight.register_hook(torch.tril)
    model.bias.register_hook(seen.append)
    train(allstep.Replica(group, model))
    twin(torch.arange(1.0, group.size + 1, device=device)[:, None].expand(-1, 2)).backward()
    torch.testing.assert_close(model.weight.grad, twin.weight.grad)
    assert len(seen) == 3
