"""Random sequences of what PyTorch users do around a step: right, or an allstep.Error."""

import random

import allstep
import pytest
import torch
from support.twins import MODES, Twins, batch
from torch import nn

# A habit is called in each step with the twins, at the moment that its list names.


def zero(t):
    t.optimizer.zero_grad()
    t.plain.zero_grad()


def zero_in_place(t):
    t.both(lambda net: net.zero_grad(set_to_none=False))


def zero_through_the_optimizer_in_place(t):
    t.optimizer.zero_grad(set_to_none=False)
    t.plain.zero_grad(set_to_none=False)


def zero_only_with_samples(t):
    t.twin.zero_grad()
    if len(t.share()) or (t.mode == "on" and hasattr(t, "kept")):
        t.model.zero_grad()


def forget_to_zero(t):
    pass


def penalty(t):
    t.both(lambda net: (0.01 * net.body.weight.square().sum()).backward())


def convert_and_back(t):
    def convert(net):
        values = {name: tensor.clone() for name, tensor in net.state_dict().items()}
        net.zero_grad()
        net.float().double().load_state_dict(values)

    t.both(convert)


def to_the_host_and_back(t):
    t.both(lambda net: net.cpu().to(t.group.device))


def restride(t):
    def transpose(net):
        net.head.weight.data = net.head.weight.data.t().contiguous().t()

    t.both(transpose)


def clamp_through_data(t):
    t.both(lambda net: net.body.weight.data.clamp_(-0.4, 0.4))


def load_on_all_ranks(t):
    t.both(lambda net: net.load_state_dict({k: v * 0.9 for k, v in net.state_dict().items()}))


def swap_in_an_average_on_rank_zero(t):
    if t.group.rank == 0:
        kept = [parameter.data for parameter in t.model.parameters()]
        for parameter in t.model.parameters():
            parameter.data = parameter.data * 0.5
        for parameter, data in zip(t.model.parameters(), kept, strict=True):
            parameter.data = data


def freeze_or_thaw(t):
    t.both(lambda net: net.body.bias.requires_grad_(not net.body.bias.requires_grad))


def rename(t):
    def move(net):
        old, new = ("rare", "moved") if "rare" in net._modules else ("moved", "rare")
        layer = vars(net).pop("rare", None) or net._modules[old]
        net._modules[new] = net._modules.pop(old)
        if new == "moved":
            vars(net)["rare"] = layer

    t.both(move)


def replace_the_head_and_the_optimizer(t):
    def replace(net):
        torch.manual_seed(t.step)
        net.head = nn.Linear(9, 3).double().to(t.group.device)
        net.zero_grad()

    t.both(replace)
    t.make_optimizers()


def clip(t):
    ours = t.replica.clip_grad_norm(0.3)
    t.read.append((ours.cpu(), nn.utils.clip_grad_norm_(t.twin.parameters(), 0.3).cpu()))


def drop_a_gradient(t):
    t.both(lambda net: setattr(net.head.bias, "grad", None))


def set_a_gradient(t):
    t.both(lambda net: setattr(net.rare.bias, "grad", torch.ones_like(net.rare.bias)))


def stock_clip(t):
    t.both(lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.3))


def halve_a_gradient(t):
    t.both(lambda net: setattr(net.body.weight, "grad", net.body.weight.grad / 2))


def read_on_rank_zero(t):
    if t.group.rank == 0 or t.mode == "on":
        t.read.append(t.both(lambda net: net.body.weight.grad.detach().cpu().numpy().copy()))


def keep_a_gradient(t):
    t.kept = getattr(t, "kept", []) + [t.both(lambda net: net.head.weight.grad)]


def local_backward(t):
    t.model(t.share(), 1).backward()
    t.twin(batch(t.step, t.group.device), 1).backward()


def load_on_rank_zero(t):
    for net in [t.twin] + [t.model] * (t.group.rank == 0):
        net.load_state_dict({k: v + 0.01 for k, v in net.state_dict().items()})


def another_rate_on_other_ranks(t):
    if t.group.rank > 0:
        t.optimizer.param_groups[0]["lr"] *= 2


def replace_the_head_with_each_ranks_own(t):
    for net in (t.model, t.twin):
        torch.manual_seed(t.group.rank if net is t.model else 0)
        net.head = nn.Linear(9, 3).double().to(t.group.device)
        net.zero_grad()
    t.make_optimizers()


ZEROING = [
    zero,
    zero_in_place,
    zero_through_the_optimizer_in_place,
    zero_only_with_samples,
    forget_to_zero,
]
BEFORE_FORWARD = [
    penalty,
    convert_and_back,
    to_the_host_and_back,
    restride,
    clamp_through_data,
    load_on_all_ranks,
    swap_in_an_average_on_rank_zero,
    freeze_or_thaw,
    rename,
    replace_the_head_and_the_optimizer,
]
BEFORE_UPDATE = [penalty, clip, drop_a_gradient, set_a_gradient]
READING = [stock_clip, halve_a_gradient, read_on_rank_zero, keep_a_gradient]
MISTAKES = [
    local_backward,
    load_on_rank_zero,
    another_rate_on_other_ranks,
    replace_the_head_with_each_ranks_own,
]


def play(twins, choose, before_forward, before_update, done):
    def do(habits, count):
        for habit in choose.sample(habits, count):
            done.append(habit.__name__)
            habit(twins)

    twins.read = []  # Compared at the end, since a mistake is refused only at the update.
    for _ in range(6):
        do(ZEROING, 1)
        do(before_forward, choose.randrange(3))
        twins.backward()
        do(before_update, choose.randrange(3))
        twins.update()
        done.append("|")
    twins.train(11)  # A device's verdict takes this long.
    twins.assert_same()
    for ours, theirs in twins.read:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    for ours, theirs in getattr(twins, "kept", []):
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=1e-9)


def can_read(group, mode):
    return mode != "on" or group.device.type == "cpu"


@pytest.mark.parametrize("mode", MODES)
def test_sound_habits_give_one_process_result(group, mode):
    for seed in range(12):
        done = []
        try:
            reading = READING if can_read(group, mode) else []
            play(
                Twins(group, mode),
                random.Random(seed),
                BEFORE_FORWARD,
                BEFORE_UPDATE + reading,
                done,
            )
        except Exception as error:
            raise AssertionError(f"seed {seed}: {' '.join(done)}") from error


@pytest.mark.several_ranks
@pytest.mark.parametrize("mode", MODES)
def test_any_habits_give_that_or_an_error(group, mode):
    refused = 0
    for seed in range(100, 112):
        done = []
        try:
            before_update = BEFORE_UPDATE + READING + [local_backward]
            play(
                Twins(group, mode),
                random.Random(seed),
                BEFORE_FORWARD + MISTAKES,
                before_update,
                done,
            )
        except allstep.Error:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {' '.join(done)}") from error
    assert refused > 0
