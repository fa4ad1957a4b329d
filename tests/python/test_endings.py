"""Processes that end, in order or not, while work is queued on the device."""

import sys
from pathlib import Path

import pytest
from support.hardware import launch, need_gpus
from support.programs import run


def job(name, expect):
    script = Path(__file__).with_name("endings.py")
    return run(*launch(2, sys.executable, script, name), expect=expect, deadline=90)


def test_a_busy_interpreter_a_leaked_group_and_a_root_that_leaves_first_do_no_harm():
    result = job("end_in_order", expect=0)
    assert result.stdout == "received 7.0\n"
    assert "allstep:" not in result.stderr


def test_a_void_value_is_not_read_in_silence():
    result = job("read_after_the_peer_left", expect=3)
    assert "rank 0 blames rank 1" in result.stdout
    before, read, _ = result.stderr.partition("read 1.0")
    assert not read or "void" in before


@pytest.mark.parametrize(
    "name", ["killed_between_steps", "killed_while_a_kernel_waits", "index_out_of_range"]
)
def test_the_survivor_names_the_lost_rank_without_a_timeout(name):
    if name == "index_out_of_range":
        need_gpus(1)  # Elsewhere it is an ordinary exception.
    result = job(name, expect=None)
    assert result.returncode != 0
    assert "rank 0 blames rank 1" in result.stdout
    assert "timeout" not in result.stdout
