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
