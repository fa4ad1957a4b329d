"""What the replicas' check finds, and what it must leave alone."""

import copy

import allstep
import pytest
import torch
from support.twins import MODES, Net, Twins, batch
from torch import nn


def assert_equal_on_all_ranks(group, model):
    for parameter in model.parameters():
        everyones = group.all_gather(parameter.detach()).cpu()
        assert (everyones == everyones[0]).all()


def raises_on_several_ranks(group, action, match):
    if group.size == 1:
        return action()
    with pytest.raises(allstep.Error, match=match):
        action()


@pytest.mark.parametrize("mode", MODES)
def test_a_forward_that_edits_weights_is_named(group, mode):
    class Renormalised(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 4, max_norm=0.5).double()

        def forward(self, x, step):
            return super().forward(self.table((x[:, 0].abs() * 15).long()), step)

    twins = Twins(group, mode, Renormalised)
    raises_on_several_ranks(group, lambda: twins.train(4), r"table\.weight.*on ranks? 1")


def test_forgetting_the_replicas_backward_is_refused(group):
    twins = Twins(group, "stock")

    def train():
        for _ in range(100):
            twins.model.zero_grad()
            twins.model(batch(group.rank, group.device)).backward()
            twins.optimizer.step()

    raises_on_several_ranks(group, train, r"test_verification\.py.*replica's backward")


def test_a_losss_own_parameters_are_named_but_a_lasting_input_is_not(group):
    twins = Twins(group, "stock")
    x = batch(group.rank, group.device)
    nudge, scale = (torch.ones_like(x[:1]).requires_grad_() for _ in range(2))
    optimizer = torch.optim.SGD([scale], lr=0.1)

    def train(leaf, update):
        for _ in range(3):
            twins.replica.backward(twins.model(x * leaf), len(x))
            update()

    train(nudge, lambda: nudge.detach().add_(nudge.grad))
    twins = Twins(group, "stock")
    raises_on_several_ranks(group, lambda: train(scale, optimizer.step), r"\[1, 4\]")


@pytest.mark.parametrize("restore", ["copy", "subtract"])
@pytest.mark.parametrize("mode", MODES)
def test_sam_with_a_local_first_pass_is_no_alarm(group, mode, restore):
    twins = Twins(group, mode)
    for step in range(12):
        x = batch(10 * step + group.rank, group.device)
        twins.model.zero_grad()
        twins.model(x, 0).backward()
        moves = [(p, p.detach().clone(), 0.05 * p.grad) for p in twins.model.parameters()]
        with torch.no_grad():
            for parameter, _, move in moves:
                parameter.add_(move)
        twins.model.zero_grad()
        twins.replica.backward(twins.model(x, 0), len(x))
        with torch.no_grad():
            for parameter, before, move in moves:
                parameter.copy_(before) if restore == "copy" else parameter.sub_(move)
        twins.optimizer.step()
    for parameter in twins.model.parameters():
        everyones = group.all_gather(parameter.detach()).cpu()
        torch.testing.assert_close(everyones[-1], everyones[0], rtol=0, atol=1e-14)


@pytest.mark.parametrize("mode", MODES)
def test_maml_in_place_with_an_inner_optimizer_is_no_alarm(group, mode):
    twins = Twins(group, mode)
    inner = torch.optim.SGD(twins.model.parameters(), lr=0.1)
    for step in range(12):
        x = batch(10 * step + group.rank, group.device)
        start = copy.deepcopy(twins.model.state_dict())
        for _ in range(1 + group.rank):
            inner.zero_grad()
            twins.model(x).backward()
            inner.step()
        inner.zero_grad()
        twins.replica.backward(twins.model(x + 1), 1)
        twins.model.load_state_dict(start)
        twins.optimizer.step()
    assert_equal_on_all_ranks(group, twins.model)


class Penalised(Net):
    def forward(self, x, step):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.head(self.body(x).tanh()).sum(), x, create_graph=True)
        return super().forward(x, step) + (slope.norm(dim=1) - 1).square().mean()


class Maml(Net):
    """Each sample is a task."""

    def forward(self, x, step):
        losses = []
        for task in x:
            weights = dict(self.body.named_parameters())
            slopes = torch.autograd.grad(
                self.body(task).square().sum(), [*weights.values()], create_graph=True
            )
            fast = {
                name: w - 0.01 * g for (name, w), g in zip(weights.items(), slopes, strict=True)
            }
            losses.append(
                self.head(torch.func.functional_call(self.body, fast, task + 1)).square().mean()
            )
        return torch.stack(losses).mean()


class SpectralNorm(Net):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.body)


class Momentum(Net):
    """MoCo's second encoder: frozen, and moved towards the first in each forward."""

    def __init__(self):
        super().__init__()
        self.key = copy.deepcopy(self.body).requires_grad_(False)

    def forward(self, x, step):
        for key, query in zip(self.key.parameters(), self.body.parameters(), strict=True):
            key.data = 0.9 * key.data + 0.1 * query.data
        return (self.body(x) - self.key(x + 1)).square().mean()


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 2).double() for _ in range(6))

    def forward(self, x, step):
        return sum(self.experts[int(row[0].abs() * 3) % 6](row).square().sum() for row in x) / len(
            x
        )


@pytest.mark.parametrize("make", [Penalised, Maml, SpectralNorm, Momentum, Experts])
@pytest.mark.parametrize("mode", MODES)
def test_models_with_habits_of_their_own_stay_exact(group, mode, make):
    twins = Twins(group, mode, make)
    twins.share = lambda: batch(twins.step, group.device)[group.rank :: group.size]
    twins.train(5)
    twins.assert_same()


@pytest.mark.parametrize("zero_first", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_gan_is_exact_also_where_the_critic_keeps_the_generators_gradients(
    group, mode, zero_first
):
    critic = Twins(group, mode)
    generator = Twins(group, mode, lambda: nn.Linear(4, 4).double())
    for _ in range(5):
        if zero_first:
            critic.both(nn.Module.zero_grad)
        critic.backward()
        critic.update()
        if not zero_first:
            critic.both(nn.Module.zero_grad)
        generator.both(nn.Module.zero_grad)
        x = batch(critic.step, group.device)
        mine = x[group.rank :: group.size]
        generator.replica.backward(critic.model(generator.model(mine)), len(mine))
        critic.twin(generator.twin(x)).backward()
        generator.update()
    critic.assert_same()
    generator.assert_same()
