"""A job whose last step is not finite, which the host of a device hears of only afterwards."""

import sys

import pytest
from support.hardware import launch
from support.programs import run

SCRIPT = """
import ctypes, sys
import allstep, support.standin, torch

def main():
    group = allstep.Group.from_environment()
    replica = allstep.Replica(group, torch.nn.Linear(2, 1))
    optimizer = allstep.SGD(replica)
    for value in (1.0, float(sys.argv[1]) if group.rank == 1 else 1.0):
        optimizer.zero_grad()
        replica.backward(replica(torch.full((1, 2), value, device=group.device)).sum(), 1)
        optimizer.step()
    return replica

replica = main()
if sys.argv[2] == "dropped":
    del replica
elif sys.argv[2] == "leaked":
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(replica))
"""


@pytest.mark.parametrize("fate", ["kept", "dropped", "leaked"])
def test_the_exit_code_is_not_zero_whatever_becomes_of_the_replica(fate):
    result = run(*launch(2, sys.executable, "-c", SCRIPT, "nan", fate), expect=1, deadline=90)
    assert "step 2 " in result.stderr
    assert "not finite on rank 1" in result.stderr


def test_a_finite_job_ends_in_silence():
    result = run(*launch(2, sys.executable, "-c", SCRIPT, "1", "leaked"), expect=0, deadline=90)
    assert "allstep:" not in result.stderr


def test_a_short_job_that_forgot_the_replicas_backward_fails_too():
    script = SCRIPT.replace("allstep.SGD(replica)", "torch.optim.SGD(replica.parameters())")
    script = script.replace("replica.backward(", "(").replace(".sum(), 1)", ".sum()).backward()")
    result = run(*launch(2, sys.executable, "-c", script, "2", "kept"), expect=1, deadline=90)
    assert "call the replica's backward(), not the loss's" in result.stderr
