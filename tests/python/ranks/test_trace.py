"""What a trace and a LoopTimer show of a loop's time."""

import json
import re
import time

import allstep
import pytest
import torch
from torch.utils import data

DELAY = 0.02


class SlowData(data.Dataset):
    def __init__(self, is_slow):
        self.delay = DELAY * is_slow

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.ones(1)


def torchs_loader(group, dataset, batch_size):
    sampler = allstep.DistributedSampler(group, dataset, batch_size)
    return data.DataLoader(dataset, batch_sampler=sampler)


@pytest.mark.parametrize("make_loader", [allstep.DataLoader, torchs_loader])
def test_a_slow_loader_and_the_waits_for_it_are_shown(cpu_group, folder, make_loader):
    group, last = cpu_group, cpu_group.size - 1
    model = torch.nn.Linear(1, 1)
    replica = allstep.Replica(group, model)
    optimizer = allstep.SGD(replica, lr=0.1)
    loader = make_loader(group, SlowData(group.rank == last), batch_size=6)
    allstep.start_trace(group)
    timer = allstep.LoopTimer(group)
    for batch in loader:
        optimizer.zero_grad()
        replica.backward(model(batch).mean())
        optimizer.step()
    timer.pause()
    summary = timer.summary()
    allstep.write_trace(group, folder / "trace.json")
    group.barrier()

    events = json.loads((folder / "trace.json").read_text())["traceEvents"]

    def seconds(rank, name):
        return sum(e["dur"] for e in events if (e["pid"], e["name"]) == (rank, name)) / 1e6

    least = 18 // group.size * DELAY  # torch's loader has its first batch before allstep sees it.
    assert seconds(last, "data") >= least
    assert all(seconds(rank, "wait") > 0 for rank in range(last))
    loading = re.search(rf"longest wait for data: ([\d.]+) s .* on rank {last}\n", summary)
    assert float(loading[1]) >= round(least, 1), summary
    assert allstep.gather_each(group, timer.summary()) == [summary] * group.size


@pytest.mark.several_ranks
def test_the_rank_that_is_waited_for_is_named(group):
    timer = allstep.LoopTimer(group)
    for _ in range(2):
        time.sleep(0.3 * (group.rank == 1))
        group.barrier()
    assert "slowest: rank 1" in timer.summary()
