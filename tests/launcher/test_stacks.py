"""A job that hangs shows where its ranks are."""

import os
import platform
import signal

import pytest
from launcher.helpers import (
    HANGING,
    LONG_GRACE,
    READY_THEN_SLEEP,
    free_port,
    shell,
    stacks_under,
    state,
    wait_until,
)
from support.programs import ALLSTEP

LATE = "the stacks of the late ranks;"
TIMED_OUT = "the stacks of the late ranks at the timeout"
STALLED = "warning: no rank has made progress for 1 s"
ALL = "the stacks of all ranks"
KILLED = "the stacks of the ranks to be killed"
# Elsewhere a look at the native stack ends the pause() in which a rank hangs.
HANG, HANGS_IN = (
    ("hang", "wait_for_a_file_server")
    if platform.machine() == "x86_64"
    else ("spin", "search_for_ever")
)


def job(*flags, does):
    return (ALLSTEP, "run", *flags, HANGING, *does.replace("hang", HANG).split())


def assert_stacks(heading, text, *expected):
    """Each of `expected` is a title and something that its frames hold."""
    stacks = stacks_under(heading, text)
    assert [title for title, _ in stacks] == [title for title, _ in expected], text
    for (_, frames), (_, part) in zip(stacks, expected, strict=True):
        assert part in frames and "record_stack" not in frames, text


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_late_ranks_are_shown_at_the_warning_and_before_they_are_killed(start, backend):
    text = start(*job("-n", 4, *LONG_GRACE, does=f"{backend} 3 1:hang 3:hang barrier")).end(1)
    for heading in (LATE, TIMED_OUT):
        assert_stacks(heading, text, ("ranks 1, 3, native stack", HANGS_IN))
        assert text.count(heading) == 1
    assert text.index(LATE) < text.index("timeout:") and "woken" not in text
    assert "no rank has made progress" not in text and KILLED not in text
    assert text.index(TIMED_OUT) < text.index("did not answer the other ranks")


def test_a_stall_of_all_ranks_is_reported_each_time_and_ends_nothing(start):
    running = start(*job("-n", 4, does="shm 1 sleep=3 barrier 2:spin hang"))
    running.lines("allstep: " + STALLED, 2)
    running.signal(signal.SIGTERM)
    text = running.end(128 + signal.SIGTERM)
    assert_stacks(STALLED, text, ("ranks 0-3, native stack", "nanosleep"))
    assert_stacks(
        STALLED,
        text[text.rindex("allstep: " + STALLED) :],
        ("rank 2, native stack", "search_for_ever"),
        ("ranks 0, 1, 3, native stack", HANGS_IN),
    )
    assert text.count(STALLED) == 2


def test_long_work_that_was_announced_is_no_stall(start):
    text = start(*job("-n", 2, does="shm 1 extend=60 sleep=1.7 barrier")).end(0)
    assert "allstep:" not in text


def test_a_signal_to_any_node_shows_all_ranks_and_why_some_have_no_stack(start):
    flags = ("--nnodes", 2, "--master-port", free_port(), "--local-addr", "127.0.0.1", "-n", 2)
    does = "tcp 600 1:block-signals 1:sleep=600 hang"
    nodes = [start(*job(*flags, "--node-rank", rank, does=does)) for rank in (0, 1)]
    pids = [node.pids(2) for node in nodes]
    wait_until(lambda: all(state(pid) == "S" for pid in pids[0]) or HANG == "spin")
    os.kill(pids[1][0], signal.SIGSTOP)
    nodes[1].lines("allstep: warning: rank")
    nodes[1].signal(signal.SIGUSR2)
    for node in nodes:
        node.lines("allstep: " + ALL)
        stacks = dict(stacks_under(ALL, node.text()))
        frozen = 2 if "rank 2, no stack" in stacks else 3
        assert len(stacks) == 3 and "blocks signals" in stacks["rank 1, no stack"]
        assert "stopped by a signal" in stacks[f"rank {frozen}, no stack"]
        assert HANGS_IN in stacks[f"ranks 0, {5 - frozen}, native stack"]
        assert node.process.poll() is None


def test_a_program_without_allstep_is_not_disturbed_by_the_signal(start):
    running = start(*shell(READY_THEN_SLEEP, "-n", 2))
    pids = running.pids(2)
    for count in (1, 2):
        running.signal(signal.SIGUSR2)
        running.lines("allstep: " + ALL, count)
    assert_stacks(ALL, running.text(), ("ranks 0, 1, no stack", "has not imported allstep"))
    assert all(state(pid) for pid in pids)


def test_the_signal_ends_a_job_that_lists_it(start):
    running = start(*shell(READY_THEN_SLEEP, "--signals-to-handle", "SIGUSR2"))
    running.pids()
    running.signal(signal.SIGUSR2)
    assert ALL not in running.end(128 + signal.SIGUSR2)


def test_a_rank_that_outlasts_the_grace_period_is_shown_before_it_is_killed(start):
    script = f"trap '' TERM; exec {HANGING} shm 600 {HANG}"
    running = start(*shell(script, "-n", 2, "--shutdown-timeout", 0.3))
    running.pids(2)
    running.signal(signal.SIGTERM)
    text = running.end(128 + signal.SIGKILL)
    assert_stacks(KILLED, text, ("ranks 0, 1, native stack", HANGS_IN))


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_under_another_launcher_a_rank_prints_its_own_stack(start, backend):
    command = (HANGING, backend, 2, "1:sleep=600", "barrier")
    first, late = [start(*command, env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    assert "stack" not in first.end(1)
    late.signal(signal.SIGUSR2)
    for heading in ("other ranks are waiting", "warning: this rank has made no", "SIGUSR2"):
        late.lines("allstep: " + heading)
        assert_stacks(heading, late.text(), ("rank 1, native stack", "nanosleep"))
