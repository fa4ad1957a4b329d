"""Where a device, which the host does not wait for, could hide a fault or be disturbed."""

import contextlib
import copy
import time
import warnings

import allstep
import pytest
import torch
from support import devices
from support.devices import Stalled, graph_capture, need_cuda, need_streams, on_stream
from torch import nn


def is_last(group):
    return group.rank == group.size - 1


def train_step(replica, optimizer, x):
    optimizer.zero_grad()
    loss = replica.module(x).square().mean()
    replica.backward(loss, len(x))
    optimizer.step()
    return loss


@pytest.mark.parametrize("kind", ["whole", "sharded", "sync_batch_norm", "loss_scaling"])
def test_a_step_is_queued_without_waiting_for_the_device(group, device, kind):
    need_streams(device)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
    if kind == "sync_batch_norm":
        allstep.SyncBatchNorm.convert(group, model)
    scaling = allstep.LossScaling(initial=4) if kind == "loss_scaling" else None
    replica = allstep.Replica(group, model, loss_scaling=scaling)
    optimizer = allstep.AdamW(replica, sharding="on" if kind == "sharded" else "off")
    metrics, x = allstep.Metrics(group), torch.randn(3, 2, 5, 5, device=device)

    def step():
        optimizer.zero_grad()
        loss = model(x).sin().mean()
        replica.backward(loss, 3)
        replica.clip_grad_norm(1)
        optimizer.step()
        metrics.add("loss", loss, 3)

    for _ in range(4):
        step()
    devices.synchronize(device)
    group.barrier()
    with devices.no_host_wait(device):
        step()


@pytest.mark.parametrize("sharding", ["off", "on"])
def test_by_default_a_nan_is_named_and_never_reaches_the_weights(group, device, sharding):
    model = nn.Linear(3, 3)
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica, sharding=sharding)
    x = torch.ones(2, 3, device=device)
    train_step(replica, optimizer, x)
    with pytest.raises(allstep.Error, match=f"rank {group.size - 1}"):
        train_step(replica, optimizer, x * (float("nan") if is_last(group) else 1))
        for _ in range(2):
            train_step(replica, optimizer, x)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("non_finite", ["stop", "skip"])
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_stock_optimizer_never_applies_a_nan(group, device, fused, closure, non_finite):
    model = nn.Linear(3, 3)
    replica = allstep.Replica(group, model, non_finite=non_finite)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step(value):
        def backward():
            optimizer.zero_grad()
            replica.backward(model(torch.full((2, 3), value, device=device)).mean(), 2)

        optimizer.step(backward) if closure else (backward(), optimizer.step())

    step(1.0)
    step(1.0)
    before = copy.deepcopy(model.state_dict())
    stops = pytest.raises(allstep.Error, match=f"step 3 .* rank {group.size - 1}")
    with stops if non_finite == "stop" else contextlib.nullcontext():
        try:
            step(float("nan") if is_last(group) else 1.0)
        finally:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        step(1.0)
        step(1.0)
    assert not hasattr(optimizer, "found_inf")


def test_a_fused_stock_optimizer_is_queued_without_waiting(group, device):
    need_streams(device)
    replica = allstep.Replica(group, nn.Linear(3, 3))
    optimizer = torch.optim.AdamW(replica.parameters(), fused=True)
    x = torch.ones(2, 3, device=device)
    for _ in range(4):
        train_step(replica, optimizer, x)
    devices.synchronize(device)
    group.barrier()
    with devices.no_host_wait(device):
        train_step(replica, optimizer, x)


def test_the_profiler_names_the_parts_of_a_step(group, device):
    replica = allstep.Replica(group, nn.Linear(3, 3))
    optimizer = allstep.AdamW(replica)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with allstep.Span(group, "mine"):
            train_step(replica, optimizer, torch.ones(2, 3, device=device))
        replica.clip_grad_norm(1)
    parts = ["mine", "backward", "bucket 0", "reduce", "clip", "optimizer"]
    assert {f"allstep::{part}" for part in parts} <= {event.name for event in profile.events()}


def test_sharding_never_overwrites_a_tensor_that_was_taken_from_data(group, device):
    model = nn.Linear(3, 3)
    replica = allstep.Replica(group, model)
    optimizer, x = allstep.SGD(replica, lr=0.1, sharding="on"), torch.ones(2, 3, device=device)
    for _ in range(2):
        train_step(replica, optimizer, x)
    taken = model.weight.data
    model.weight.data, expected = taken.clone(), taken.clone()
    train_step(replica, optimizer, x)
    assert taken.equal(expected)
    assert not model.weight.equal(expected)


def test_an_infinity_from_a_side_stream_is_seen(group, device):
    need_streams(device)
    model, side = nn.ParameterList([torch.ones(5), torch.ones(5)]), torch.Stream(device)
    replica = allstep.Replica(group, model, non_finite="skip")
    for factor in (1, 1, float("inf") if is_last(group) else 1):
        model.zero_grad()
        late = on_stream(side, lambda factor=factor: Stalled.apply(model[1], factor).sum())
        replica.backward(model[0].sum() + late, 1)
    assert replica.last_step.non_finite_ranks == [group.size - 1]


def test_a_float16_loss_takes_a_scale_beyond_its_range(group, device):
    model = nn.Linear(3, 3, bias=False)
    scaling = allstep.LossScaling(initial=2.0**16 * group.size)
    replica = allstep.Replica(group, model, loss_scaling=scaling)
    for _ in range(3):
        model.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(torch.ones(2, 3, device=device)).mean()
        assert loss.dtype == torch.float16
        replica.backward(loss, 2)
    assert replica.last_step.non_finite_ranks == []
    torch.testing.assert_close(model.weight.grad.cpu(), torch.ones(3, 3) / 3, rtol=0, atol=1e-3)


def test_metrics_may_begin_in_inference_mode(group, device):
    metrics = allstep.Metrics(group)
    with torch.inference_mode():
        metrics.add("loss", torch.full((), 1.0, device=device), 1)
    metrics.add("loss", torch.full((), 5.0, device=device), 3)
    assert metrics.compute()["loss"].value == 4


def test_running_out_of_memory_in_backward_costs_one_step(group, device):
    need_streams(device)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    replica = allstep.Replica(group, model, bucket_mb=1e-5)
    reference, x = copy.deepcopy(model), torch.ones(2, 3, device=device)
    hidden = model[0](x)
    if is_last(group):
        hidden.register_hook(lambda gradient: gradient.new_empty(1 << 41))
    with pytest.raises(torch.OutOfMemoryError if is_last(group) else allstep.PeerError):
        replica.backward(model[1](hidden).mean(), 2)
    replica.backward(model(x).mean(), 2)
    reference(x).mean().backward()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)


def test_a_pending_collective_does_not_spoil_the_users_capture(group, device):
    need_streams(device)
    x, other = torch.ones(4, device=device), torch.ones(4, device=device)
    group.all_reduce(other.mul_(0))
    devices.synchronize(device)
    devices.stall(device, 0.5)
    group.all_reduce(x)
    with graph_capture(device):
        other.mul_(2)
        time.sleep(0.1)  # The watchdog looks several times.
    devices.synchronize(device)
    group.all_reduce(x)
    assert x.tolist() == [group.size**2] * 4


def test_capturing_allsteps_own_calls_is_refused_with_what_works(group, device):
    need_streams(device)
    replica = allstep.Replica(group, nn.Linear(3, 3))
    optimizer, x = allstep.AdamW(replica), torch.ones(2, 3, device=device)
    train_step(replica, optimizer, x)
    loss = replica.module(x).mean()
    devices.synchronize(device)
    for call in (lambda: group.all_reduce(x), lambda: replica.backward(loss, 2), optimizer.step):
        with graph_capture(device), pytest.raises(allstep.Error, match="reduce-overhead"):
            call()
    train_step(replica, optimizer, x)
    assert replica.steps == 2


def test_sharding_does_not_move_weights_that_other_tensors_share(group, device):
    need_streams(device)
    model = nn.Linear(3, 3)
    replica = allstep.Replica(group, model)
    bound = [parameter.detach() for parameter in model.parameters()]
    optimizer = allstep.SGD(replica, lr=0.1, sharding="on")
    for _ in range(3):
        train_step(replica, optimizer, torch.ones(2, 3, device=device))
    assert [p.data_ptr() for p in model.parameters()] == [tensor.data_ptr() for tensor in bound]


@pytest.mark.parametrize("sharding", ["off", "on"])
def test_a_graphed_callable_follows_the_optimizer(group, device, sharding):
    need_cuda(device)
    replica = allstep.Replica(group, nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1)))
    reference = copy.deepcopy(replica.module)
    x = torch.linspace(-1, 1, 64, device=device).view(4, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        torch.cuda.make_graphed_callables(replica.module, (x,))
    ours = allstep.SGD(replica, lr=0.05, sharding=sharding)
    theirs = torch.optim.SGD(reference.parameters(), lr=0.05)
    for _ in range(10):
        train_step(replica, ours, x)
        theirs.zero_grad()
        reference(x).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(replica.module.state_dict(), reference.state_dict())


@pytest.mark.parametrize("fault", ["extra call", "other size"])
@pytest.mark.several_ranks
def test_a_mismatch_among_queued_steps_is_named(group, device, fault):
    doomed = allstep.Group.from_environment(timeout=20)
    replica = allstep.Replica(
        doomed, nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)), bucket_mb=3e-4
    )
    optimizer, x = allstep.AdamW(replica), torch.ones(2, 9, device=device)
    train_step(replica, optimizer, x)
    with pytest.raises(allstep.MismatchError, match="stray"):
        if is_last(group) or fault == "other size":
            doomed.all_reduce(torch.ones(50 + group.rank, device=device), label="stray")
        doomed.all_reduce(x)
        for _ in range(5):
            train_step(replica, optimizer, x).item()
    group.barrier()
