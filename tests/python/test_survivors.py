"""A Python loop outlives its ranks, and ends where plain PyTorch does."""

import sys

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


MISUSE = """
import sys, allstep, pytest, torch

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
tracking(replica).run(lambda: sys.exit(75))
"""


def test_misuse_is_refused_and_a_loops_ending_passes_through(tmp_path):
    (script := tmp_path / "misuse.py").write_text(MISUSE)
    run(ALLSTEP, "run", "-n", 1, "--min-ranks", 1, script, tmp_path / "checkpoints", expect=75)
