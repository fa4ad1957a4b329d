"""A Python loop outlives its ranks, and ends where plain PyTorch does."""

import sys
from pathlib import Path

import torch
from support.programs import ALLSTEP, run

from python import survivor


def test_survivors_and_a_replacement_go_on_until_too_few_are_left(tmp_path):
    flags = "-n", 3, "--min-ranks", 2, "--max-restarts", 1
    errors = run(ALLSTEP, "run", *flags, survivor.__file__, tmp_path, expect=69).stderr
    assert all((tmp_path / place).exists() for _, place, _ in survivor.FAULTS), errors
    assert "has saved step 20" in errors and "Traceback" not in errors
    run(sys.executable, survivor.__file__, tmp_path)
    result = torch.load(tmp_path / "result.pt")
    torch.testing.assert_close(result, survivor.reference(), rtol=0, atol=1e-9)


def test_a_replacement_gets_the_jobs_answers_and_one_that_differs_is_turned_away(tmp_path):
    (tmp_path / "edited.py").write_text("VERSION = 1")
    flags = "-n", 2, "--min-ranks", 1, "--max-restarts", 2
    errors = run(ALLSTEP, "run", *flags, Path(__file__).with_name("joiner.py"), tmp_path).stderr
    assert "DataLoader worker" in errors and (tmp_path / "joined").exists()
    refusal = (tmp_path / "turned away").read_text()
    for difference in (
        "rank 3 is turned away",
        "the module edited (edited.py) is a file with the checksum",
        'the layer 1 of "model" is Tanh(), not Sigmoid()',
        'the parameter 0.weight of "model" is',
        'sample[0] in the data of "loader" has other values',
    ):
        assert difference in refusal


ONE_RANK = """
import sys, allstep, pytest, torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

group = allstep.Group.from_environment()
replica = allstep.Replica(group, torch.nn.Linear(2, 1))
with pytest.raises(allstep.Error, match="must outlive any rank"):
    allstep.SGD(replica, lr=0.1, sharding="on")

def tracking(*states):
    checkpoints = allstep.Checkpoints(group, sys.argv[1])
    for index, state in enumerate(states):
        checkpoints.track(f"state {index}", state)
    return checkpoints

with pytest.raises(allstep.Error, match="outside run"):
    tracking(replica).commit(0)
with pytest.raises(allstep.Error, match="no Replica is"):
    tracking().run(print)
own = tracking(replica)
own.track_per_rank("own", lambda: 1, print)
with pytest.raises(allstep.Error, match="needs a `regroup`"):
    own.run(print)
back = tracking(replica)
with pytest.raises(allstep.Error, match="must go on from the tracked state"):
    back.run(lambda: [back.commit(step) for step in (2, 1)])
with pytest.raises(allstep.Error, match="second"):
    back.run(print)
with pytest.raises(ZeroDivisionError):
    tracking(replica).run(lambda: 1 / 0)
assert tracking(replica).run(lambda: "result") == "result"
with pytest.raises(allstep.Error, match="split_stream=True"):
    tracking(allstep.DataLoader(group, torch.utils.data.ChainDataset([])))

def epochs_of(interrupt_at, **options):
    loader = allstep.DataLoader(group, range(6), batch_size=2, seed=0, **options)
    optimizer = allstep.AdamW(replica)
    checkpoints = tracking(replica, optimizer, loader)
    seen = []
    checkpoints.track("seen", lambda: seen, lambda old: seen.__setitem__(slice(None), old))

    def train():
        for epoch in range(loader.first_epoch, 3):
            for batch in loader:
                if len(seen) in interrupt_at:
                    interrupt_at.remove(len(seen))
                    error = allstep.PeerError("as if a link had failed")
                    error.rank, error.cause = 0, "failed"
                    raise error
                seen.append(batch.tolist())
                optimizer.zero_grad()
                replica.backward(replica(torch.ones(2, device=group.device)).sum(), 1)
                optimizer.step()
                checkpoints.commit(replica.steps)
            seen.append(epoch)

    checkpoints.run(train)
    assert not interrupt_at
    return seen

untracked = allstep.Metrics(group)
untracked.add("loss", 1, 1)
# Each goes back from the first step of an epoch to the last of the one before.
shuffled = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
for options in shuffled, {"sampler": torch.utils.data.RandomSampler(range(6))}:
    assert epochs_of([4], **options) == epochs_of([], **options)
with pytest.raises(allstep.Error, match="track it"):
    untracked.compute()
group.init_process_group()
with pytest.raises(allstep.Error, match="fully_shard.. under --min-ranks"):
    allstep.Replica(group, fully_shard(torch.nn.Linear(2, 1)))
with pytest.raises(allstep.Error, match="ZeroRedundancyOptimizer cannot be used with --min-ranks"):
    tracking(ZeroRedundancyOptimizer(replica.parameters(), torch.optim.Adam))
tracking(replica).run(lambda: sys.exit(75))
"""


def test_misuse_endings_and_loaders_on_one_rank(tmp_path):
    (script := tmp_path / "misuse.py").write_text(ONE_RANK)
    run(ALLSTEP, "run", "-n", 1, "--min-ranks", 1, script, tmp_path / "checkpoints", expect=75)
