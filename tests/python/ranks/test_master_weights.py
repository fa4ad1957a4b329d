import copy

import allstep
import pytest
import torch
from torch import nn


def final_loss(group, dtype, steps, **options):
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(32, 8, generator=seeded).to(group.device)
    model = nn.Linear(8, 1, bias=False)
    nn.init.ones_(model.weight)
    replica = allstep.Replica(group, model.to(dtype))
    # Next to 1, bfloat16 has no number within 0.002.
    optimizer = allstep.AdamW(replica, lr=1e-3, **options)
    mine = x[group.rank :: group.size].to(dtype)
    for _ in range(steps):
        optimizer.zero_grad()
        replica.backward(model(mine).float().square().mean(), len(mine))
        optimizer.step()
    return (x @ model.weight.float().T).square().mean().item()


@pytest.mark.parametrize("sharding", ["on", "off"])
def test_bfloat16_follows_float32_at_a_rate_where_it_stalls_alone(group, sharding):
    start, expected = (final_loss(group, torch.float32, steps) for steps in (0, 500))
    assert expected < start / 2
    assert final_loss(group, torch.bfloat16, 500, sharding=sharding) == start
    ours = final_loss(group, torch.bfloat16, 500, sharding=sharding, master_weights=True)
    assert ours == pytest.approx(expected, rel=2**-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_they_equal_a_float32_copy_through_writes_and_a_resume(group, folder, name, dtype):
    options = {"lr": 1e-3, "momentum": 0.9} if name == "SGD" else {"lr": 1e-3}
    start = nn.ParameterList([torch.randn(300).to(dtype), torch.randn(5)]).to(group.device)
    masters = [parameter.detach().float().clone() for parameter in start]
    plain = getattr(torch.optim, name)(masters, **options)
    for sharding in ("on", "off", "on"):
        model = copy.deepcopy(start)
        replica = allstep.Replica(group, model)
        optimizer = getattr(allstep, name)(
            replica, sharding=sharding, master_weights=True, **options
        )
        with allstep.Checkpoints(group, folder) as checkpoints:
            checkpoints.track("model", replica)
            checkpoints.track("optimizer", optimizer)
            checkpoints.resume()
            for _ in range(10):
                if replica.steps == 15:
                    model[0].data[:7] = masters[0][:7] = 8.0
                optimizer.zero_grad()
                # One rank has all the weight, so that no sum rounds.
                replica.backward(sum(p.sum() for p in model) / 4, group.rank == 0)
                optimizer.step()
                for master in masters:
                    master.grad = torch.full_like(master, 0.25)
                plain.step()
            checkpoints.save(replica.steps)
        del checkpoints
    saved = allstep.read_checkpoint(max(folder.glob("step-*")), "optimizer")
    torch.testing.assert_close(saved["0/master_weight"], masters[0].cpu())
    assert model[0].cpu().equal(saved["0/master_weight"].to(dtype))
    torch.testing.assert_close(model[1].detach().cpu(), masters[1].cpu())


RULES = {
    "Adam": {"lr": 0.01, "weight_decay": 0.1},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9)},
    "SGD": {"lr": 0.1, "weight_decay": 0.1},
    "SGD dampened": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "SGD nesterov": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
}


def masters_of(optimizer):
    optimizer.consolidate_state_dict(to=None)
    return [own["master_weight"] for _, own in sorted(optimizer.state_dict()["state"].items())]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_follows_torch_over_several_launches_and_chunks(group, rule):
    sizes = [140_000, *range(1, 120)]
    model = nn.ParameterList([torch.randn(size).bfloat16() for size in sizes])
    expected = [parameter.detach().float() for parameter in model]
    name = rule.split()[0]
    stock = getattr(torch.optim, name)(expected, **RULES[rule])
    slopes = [(torch.rand(size) + 0.5).bfloat16() for size in sizes]
    replica = allstep.Replica(group, model)
    optimizer = getattr(allstep, name)(replica, sharding="off", master_weights=True, **RULES[rule])
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.cat([*model]).mul(torch.cat(slopes).to(group.device)).sum()
        replica.backward(loss, group.rank == 0)
        optimizer.step()
        for weights, slope in zip(expected, slopes, strict=True):
            weights.grad = slope.float()
        stock.step()
    torch.testing.assert_close(masters_of(optimizer), expected)


@pytest.mark.parametrize("sharding", ["on", "off"])
def test_gradients_below_the_range_of_float16_are_unscaled_after_widening(group, sharding):
    model = nn.ParameterList([torch.zeros(40, dtype=torch.float16)])
    replica = allstep.Replica(group, model, loss_scaling=allstep.LossScaling(initial=2.0**30))
    optimizer = allstep.SGD(replica, lr=2.0**28, sharding=sharding, master_weights=True)
    for _ in range(2):
        optimizer.zero_grad()
        replica.backward(model[0].float().sum() * 2.0**-28, group.rank == 0)
        assert replica.clip_grad_norm(1).item() == pytest.approx(40**0.5 * 2.0**-28)
        optimizer.step()
    assert model[0].tolist() == [-2] * 40


@pytest.mark.parametrize("sharding", [None, "on", "off"])
def test_float16_survives_a_scale_and_a_clip_factor_beyond_its_range(group, sharding):
    def one_step(slope, clip, steps_added=1, **options):
        model = nn.ParameterList([torch.zeros(16, dtype=torch.float16)])
        replica = allstep.Replica(group, model, **options)
        stock = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = allstep.SGD(replica, lr=1, sharding=sharding) if sharding else stock
        for _ in range(steps_added):
            replica.backward(model[0].float().sum() * slope, group.rank == 0)
        replica.clip_grad_norm(clip)
        optimizer.step()
        return -model[0].float().mean().item()

    assert one_step(2.0**14, clip=2.0**-2) == 2.0**-4
    scaling = allstep.LossScaling(initial=2.0**25)
    assert one_step(2.0**-14, clip=1, loss_scaling=scaling) == 2.0**-14
    assert one_step(2.0**-15, clip=1, steps_added=2, loss_scaling=scaling) == 2.0**-14


def test_scaled_gradients_whose_sum_would_overflow_skip_the_step(group):
    model = nn.ParameterList([torch.zeros(4, dtype=torch.float16)])
    replica = allstep.Replica(group, model, loss_scaling=allstep.LossScaling(initial=2.0**16))
    optimizer = allstep.SGD(replica, lr=1, master_weights=True)
    replica.backward(model[0].float().sum() * 1.5, 1)  # Each rank's part alone may be finite.
    optimizer.step()
    assert replica.skipped_steps == 1
    assert model[0].tolist() == [0] * 4
