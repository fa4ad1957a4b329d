"""torch's ZeroRedundancyOptimizer beside a Replica, against the optimizer that it shares out."""

import copy

import allstep
import pytest
import torch
import torch.distributed as dist
from support.saving import resume, save
from support.sharding import assert_close, assert_same_state, batch, loss_of, make_model, pair
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer

ADAMW = torch.optim.AdamW, {"lr": 0.05, "eps": 1e-3}
MUON = torch.optim.Muon, {"lr": 0.05}


@pytest.fixture(scope="module", autouse=True)
def process_group(group):
    group.init_process_group()
    yield
    dist.destroy_process_group()


def make_job(group, kind, seed=0, shared=True, **zero_options):
    """Without a `group` it is one process's."""
    (optimizer_class, options), model = kind, make_model(torch.device("cpu"), seed)
    for parameter in model.parameters():
        parameter.requires_grad_(optimizer_class is not torch.optim.Muon or parameter.ndim == 2)
    job = {"model": allstep.Replica(group, model, non_finite="skip") if group else model}
    trained = [it for it in model.parameters() if it.requires_grad]
    # The second group leaves all ranks but one without a parameter.
    groups = [{"params": trained[1:]}, {"params": trained[:1], "weight_decay": 0.3}]
    if group and shared:
        optimizer = ZeroRedundancyOptimizer(groups, optimizer_class, **options, **zero_options)
    else:
        optimizer = optimizer_class(groups, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {**job, "optimizer": optimizer, "schedule": schedule}


def train(job, steps):
    """Step 1 is not finite on the last rank."""
    model, optimizer, schedule = job.values()
    for step in steps:
        optimizer.zero_grad()
        if isinstance(model, allstep.Replica):
            group = model.group
            words = batch(group.device, step).tensor_split([1, 4][: group.size - 1])[group.rank]
            factor = torch.nan if step == 1 and group.rank == group.size - 1 else 1
            hook = model.head.weight.register_hook(lambda it, factor=factor: it * factor)
            model.backward(loss_of(model, words))
            hook.remove()
            model.clip_grad_norm(0.5)
        elif step != 1:
            loss_of(model, batch("cpu", step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(("kind", "as_views"), [(ADAMW, False), (ADAMW, True), (MUON, False)])
def test_it_equals_one_process_across_a_resume_on_more_ranks(group, folder, kind, as_views):
    size = max(group.size - 1, 1)
    fewer, its_process_group = (
        group.split(0 if group.rank < size else None),
        dist.new_group(range(size)),
    )
    if fewer:
        train(first := make_job(fewer, kind, process_group=its_process_group), range(3))
        assert first["model"].skipped_steps == 1
        save(fewer, folder, **first)
    group.barrier()
    resume(
        group, folder, **(second := make_job(group, kind, 1, parameters_as_bucket_view=as_views))
    )
    train(second, range(3, 6))
    train(reference := make_job(None, kind), range(6))
    assert_same_state(second["model"], reference["model"], 1e-9)
    kept = allstep.gather_each(group, len(second["optimizer"].optim.state))
    assert sum(kept) == len(reference["optimizer"].state) and min(kept) > 0


def test_checkpoints_pass_between_it_and_the_optimizer_that_it_shares_out(group, folder):
    reference = make_job(None, ADAMW)
    for step, shared in enumerate([True, False, True, False], start=2):
        job = make_job(group, ADAMW, seed=step - 2, shared=shared)
        if step > 2:
            resume(group, folder / str(step - 1), **job)
        train(job, [step]), train(reference, [step])
        save(group, folder / str(step), **job)
        if shared:
            states = reference["optimizer"].state_dict()["state"]
            assert_close(
                allstep.read_checkpoint(next(folder.glob(f"{step}/step-*")), "optimizer"),
                {f"state/{i}/{k}": v for i, state in states.items() for k, v in state.items()},
            )
    assert_same_state(job["model"], reference["model"])


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.Adagrad])
def test_sparse_gradients(group, optimizer_class):
    twin = nn.ModuleList(nn.Embedding(9, 2, dtype=torch.float64) for _ in range(3))
    model, rows = copy.deepcopy(twin), torch.tensor([1, 4, 4, 7, 2])
    for table in model:
        table.sparse = True
    replica, plain = allstep.Replica(group, model), optimizer_class(twin.parameters(), 0.1)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, lr=0.1)
    own = rows[group.rank :: group.size].to(group.device)
    for _ in range(2):
        optimizer.zero_grad(), plain.zero_grad()
        replica.backward(sum(table(own) for table in model).square().mean())
        sum(table(rows) for table in twin).square().mean().backward()
        optimizer.step(), plain.step()
    assert_same_state(model, twin)


def test_a_closure_gives_the_global_loss(group):
    replica, optimizer, _ = make_job(group, ADAMW).values()
    twin, words = copy.deepcopy(replica.module), batch(group.device)

    def closure():
        loss = loss_of(replica, words[group.rank :: group.size])
        replica.backward(loss)
        return loss

    assert_close(optimizer.step(closure).item(), loss_of(twin, words).item())


def test_what_it_cannot_share_out_is_refused(group):
    sharded, whole = pair(DeviceMesh(group.device.type, range(group.size)), group.device)
    for model, optimizer_class, options, words in [
        (whole, torch.optim.SGD, {"overlap_with_ddp": True}, "overlap_with_ddp"),
        (whole, torch.optim.LBFGS, {}, "cannot share out LBFGS"),
        (sharded, torch.optim.SGD, {}, "cannot follow fully_shard"),
    ]:
        replica = allstep.Replica(group, model)
        optimizer = ZeroRedundancyOptimizer(replica.parameters(), optimizer_class, **options)
        with pytest.raises(allstep.Error, match=words):
            optimizer.step()
