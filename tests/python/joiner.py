"""A job of two ranks, whose first replacement is like them and whose second is not.

Its argument is a folder with the module `edited`.
"""

import os
import signal
import sys
import time
from pathlib import Path

import allstep
import pytest
import torch
from torch import nn

folder = Path(sys.argv[1])
sys.path.insert(0, str(folder))
import edited  # noqa: E402, F401

started_as = int(os.environ["RANK"])
differs = started_as == 3
group = allstep.Group.from_environment()
seed = group.on_rank_zero(lambda: int.from_bytes(os.urandom(4), "little"))
if not group.joining:
    group.any(True)  # A joiner may leave calls out.


def reduced(op):
    numbers = torch.tensor([group.rank + 1.0])
    group.all_reduce(numbers, op)
    return numbers.item()


last = torch.tensor(group.rank)
group.broadcast(last, root=1)
metrics = allstep.Metrics(group)
metrics.add("rank", group.rank, 1)
assert [reduced(op) for op in ("sum", "max", "mean")] == [3, 2, 1.5]
assert group.all_gather(torch.tensor(group.rank)).tolist() == [0, 1] and last == 1
assert group.any(group.rank == 1) and metrics.compute()["rank"].value == 0.5
assert allstep.gather_each(group, group.rank) == allstep.gather(group, [group.rank]) == [0, 1]
assert allstep.broadcast(group, group.rank, root=1) == 1


class Samples(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if started_as == 1 and (folder / "stepped").exists():
            os.kill(os.getpid(), signal.SIGKILL)  # This is a loader process.
        return super().__getitem__(index)


data = Samples(torch.randn(40, 2, generator=torch.Generator().manual_seed(seed + differs)))
model = nn.Sequential(nn.Linear(2, 1 + differs), nn.Tanh() if differs else nn.Sigmoid())
replica = allstep.Replica(group, model)
optimizer = allstep.SGD(replica, lr=0.1)
loader = allstep.DataLoader(group, data, batch_size=8, shuffle=True, num_workers=1)


def tracking(directory):
    checkpoints = allstep.Checkpoints(group, folder / directory)
    for name, state in {"model": replica, "optimizer": optimizer, "loader": loader}.items():
        checkpoints.track(name, state)
    return checkpoints


def train():
    if started_as == 2:
        (folder / "joined").touch()
    while True:
        for (batch,) in loader:
            optimizer.zero_grad()
            replica.backward(model(batch).square().mean())
            optimizer.step()
            checkpoints.commit(replica.steps)
            (folder / "stepped").touch()
            time.sleep(0.1)
        if started_as == 2:
            (folder / "edited.py").write_text("VERSION = 'second'")
            os.kill(os.getpid(), signal.SIGKILL)
        if group.any((folder / "turned away").exists()):
            return


checkpoints = tracking("checkpoints")
if not differs:
    checkpoints.run(train)
    sys.exit()

with pytest.raises(allstep.Error, match="elsewhere is not the job's checkpoint directory"):
    tracking("elsewhere").run(train)
with pytest.raises(allstep.Error) as refusal:
    checkpoints.run(train)
with pytest.raises(allstep.Error, match="more often than the job did"):
    reduced("sum")
assert group.size == 1
with pytest.raises(allstep.Error, match="would not give the job's mean"):
    tracking("checkpoints").run(train)
(folder / "turned away").write_text(str(refusal.value))
