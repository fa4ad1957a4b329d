"""Sub-groups, and the fields of errors."""

import contextlib
import copy
import signal

import allstep
import pytest
import torch
from support.programs import poll
from torch import nn


def test_each_part_trains_as_one_process_would(group):
    color = group.rank % 2
    part = group.split(color)
    assert (part.rank, part.local_rank, part.device) == (group.rank // 2,) * 2 + (group.device,)
    reference = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double().to(group.device)
    model = allstep.SyncBatchNorm.convert(part, copy.deepcopy(reference))
    x = torch.randn(2, 7, 4, dtype=torch.float64).to(group.device)[color]
    replica = allstep.Replica(part, model)
    mine = x[part.rank :: part.size]
    replica.backward(model(mine).sin().mean(), len(mine))
    reference(x).sin().mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad.cpu(), rtol=0, atol=1e-9)


@pytest.mark.several_ranks
def test_errors_have_fields_with_job_wide_ranks(group):
    last = group.size - 1
    color = 0 if group.rank >= last - 1 else None
    differing, deserted = group.split(color), group.split(color)
    if color is None:
        assert differing is None
    else:
        with pytest.raises(allstep.MismatchError) as mismatch:
            differing.barrier(label=f"of {group.rank}")
        assert list(mismatch.value.calls) == [last - 1, last]
        assert f'"of {last}"' in mismatch.value.calls[last]
        if group.rank == last:
            del deserted
        else:
            with pytest.raises(allstep.PeerError) as loss:
                deserted.barrier()
            assert (loss.value.rank, loss.value.cause) == (last, "left")
    group.barrier()


@contextlib.contextmanager
def alarm_in(seconds, handler):
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.several_ranks
def test_a_signal_ends_a_wait_in_a_sub_group(group):
    def interrupt():
        raise TimeoutError

    part = group.split(0)
    if group.rank == 1:
        with alarm_in(0.2, interrupt), pytest.raises(TimeoutError):
            part.barrier()
    group.barrier()


@pytest.mark.several_ranks
def test_a_collective_of_a_signal_handler_follows_the_one_that_was_waiting(group, folder):
    second = torch.ones(2, device=group.device)

    def handler():
        (folder / "handled").touch()
        group.all_reduce(second)

    if group.rank == 1:
        with alarm_in(0.2, handler):
            group.barrier()
    else:
        poll((folder / "handled").exists, 60, lambda: "the handler has not run")
        group.barrier()
        group.all_reduce(second)
    assert second.tolist() == [group.size] * 2


@pytest.mark.several_ranks
def test_a_signal_handler_cannot_put_a_collective_into_the_middle_of_a_gather(group):
    part = group.split(0)
    if group.rank == 1:
        with alarm_in(0.2, part.barrier), pytest.raises(allstep.Error, match="a signal handler"):
            allstep.gather_each(part, "text")
    group.barrier()
