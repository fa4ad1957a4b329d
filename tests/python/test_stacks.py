"""The stacks of Python ranks. tests/launcher/test_stacks.py has the rest."""

import signal
import sys

from launcher.helpers import background, stacks_under
from support.programs import ALLSTEP

JOB = """
import ctypes, os, threading
import allstep

def wait_for_a_file_server():
    threading.Event().wait()

def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)
    print("woken", flush=True)

def search_for_ever():
    while True:
        [str(number) for number in range(100)]

def hang_before_the_group():
    print("ready", os.getpid(), flush=True)
    threading.Event().wait()

if os.environ["ROLE_NAME"] == "early":
    hang_before_the_group()
group = allstep.Group.from_environment()
part = group._part("short/", list(range(group.size)), 6)
print("ready", os.getpid(), flush=True)
if group.rank == 1:
    threading.Thread(target=wait_for_a_file_server, daemon=True).start()
    hold_the_gil()
if group.rank == 2:
    search_for_ever()
part.barrier()
"""


def start_job(start, *flags):
    command = (ALLSTEP, "run", *flags, "--no-python", sys.executable, "-c", JOB)
    return start(*command)


def test_late_ranks_show_their_python_stacks_whatever_they_do(tmp_path):
    with background(tmp_path) as start:
        text = start_job(start, "-n", 3).end(1)
    for heading in ("the stacks of the late ranks;", "the stacks of the late ranks at the timeout"):
        stacks = dict(stacks_under(heading, text))
        assert "in hold_the_gil" in stacks.pop("rank 1, main thread")
        assert "in wait_for_a_file_server" in stacks.pop("rank 1, another thread")
        assert "in search_for_ever" in stacks.pop("rank 2, main thread")
        assert not stacks
    assert "woken" not in text


def test_ranks_that_have_no_group_yet_answer_the_signal(tmp_path):
    with background(tmp_path) as start:
        job = start_job(start, "-n", 2, "--role", "early")
        job.pids(2)
        job.signal(signal.SIGUSR2)
        job.lines("allstep: the stacks of all ranks")
        [(title, frames)] = stacks_under("the stacks of all ranks", job.text())
    assert title == "ranks 0, 1, main thread" and "in hang_before_the_group" in frames
