"""Work that rank 0 does first or alone, and other small parts of a Group."""

import time
import warnings
from pathlib import Path

import allstep
import pytest
import torch
from torch import nn


def test_the_others_find_what_rank_zero_has_made(group, folder):
    with group.rank_zero_first():
        found = (folder / "data").exists()
        if not found:
            time.sleep(0.05)
            (folder / "data").touch()
    assert found == (group.rank != 0)


def test_a_function_runs_once_and_all_get_its_result(group):
    calls = []

    def choose(*parts, function):
        calls.append(group.rank)
        return Path(*parts, function)

    assert group.on_rank_zero(choose, "a", "b", function="c") == Path("a/b/c")
    assert calls == [0] * (group.rank == 0)


@pytest.mark.parametrize("place", ["first", "afterwards", "alone"])
def test_an_error_reaches_every_rank(group, place):
    culprit, entered = group.size - 1 if place == "afterwards" else 0, []

    def work():
        entered.append(True)
        if group.rank == culprit:
            raise KeyError("no such data")

    kind = KeyError if group.rank == culprit else allstep.PeerError
    with pytest.raises(kind, match="no such data") as caught:
        if place == "alone":
            group.on_rank_zero(work)
        else:
            with group.rank_zero_first():
                work()
    if group.rank != culprit:
        assert caught.value.rank == culprit and "test_rank_zero.py:" in str(caught.value)
    assert bool(entered) == (place == "afterwards" or group.rank == 0)
    group.barrier()


def test_a_mean_does_not_overflow_or_truncate(group, device):
    values = torch.tensor([60000.0, 2.0 * group.rank], dtype=torch.float16).to(device)
    group.all_reduce(values, "mean")
    assert values.tolist() == [60000, group.size - 1]
    with pytest.raises(TypeError, match="cannot hold a mean"):
        group.all_reduce(torch.tensor(1), "mean")


def test_objects_describe_themselves(group):
    assert repr(group).startswith(f"Group(rank={group.rank}, size={group.size}, device='")
    replica = allstep.Replica(group, nn.Linear(2, 1))
    replica.backward(replica(torch.ones(2, device=group.device)).sum(), 2)
    assert repr(replica) == f"Replica({group!r}, steps=1, module={replica.module!r})"
    assert repr(replica.last_step).startswith("StepResult(loss=")
    assert f"weights=[{2.0 * group.size}]" in repr(replica.last_step)
    metrics = allstep.Metrics(group)
    metrics.add("loss", 0.25, 1)
    mean = metrics.compute()["loss"]
    assert f"{mean} {mean!s} {mean:.1%}" == "0.25 0.25 25.0%"
    assert repr(mean) == f"Mean(value=0.25, weight={float(group.size)})"


def test_torchmetrics_sees_all_ranks_without_torch_distributed(group):
    from torchmetrics import CatMetric, MeanMetric

    values = torch.arange(7.0)
    mean, alone, listed = MeanMetric(), MeanMetric(sync_on_compute=False), CatMetric()
    for metric in (mean, alone):
        metric.update(values[group.rank :: group.size].square())
    if group.rank == 0:
        listed.update(values)
    assert mean.compute().item() == pytest.approx(13)
    assert alone.compute() == values[group.rank :: group.size].square().mean()
    with warnings.catch_warnings(action="ignore"):  # Of compute() before update().
        assert listed.compute().tolist() == values.tolist()
    assert not torch.distributed.is_initialized()
