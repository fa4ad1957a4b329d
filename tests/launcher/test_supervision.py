"""One node: failures, signals, restarts, and that nothing is left behind."""

import os
import resource
import signal
import socket
import time

import pytest
from launcher.helpers import (
    LONG_GRACE,
    READY_THEN_SLEEP,
    SAVES_ON_SIGTERM,
    TOOL,
    free_port,
    hang_up_on,
    launch,
    parent_of,
    shell,
    state,
    wait_until,
)
from support.programs import ALLSTEP

# Each worker leaves a child and a daemon in a session of its own; all say "ready <pid>".
FAMILY = """
(setsid sh -c 'echo ready $$; exec sleep 600' &)
sleep 600 & echo ready $!
echo ready $$; wait
"""
AFTER_RANK_0 = "until [ -e zero ]; do sleep 0.01; done"


def test_a_failure_stops_the_rest_and_is_reported():
    script = "[ $RANK = 1 ] || exec sleep 600; seq 100 >&2; echo out of cheese >&2; exit 7"
    report = launch(script, "-n", 3, *LONG_GRACE, expect=7).stderr.partition("allstep: ")[2]
    assert report.startswith("rank 1 (pid ")
    assert f"on {socket.gethostname()}) exited with code 7" in report
    assert report.endswith("    100\n    out of cheese\n")
    assert len(report.splitlines()) < 20
    assert "rank 0" not in report and "rank 2" not in report


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_killed_worker_gives_128_plus_the_signal(start, number):
    job = start(*shell(READY_THEN_SLEEP, "-n", 2, *LONG_GRACE))
    os.kill(job.pids(2)[0], number)
    assert f"was killed by {number.name}" in job.end(128 + number)


def test_the_rank_that_is_blamed_may_finish_its_last_words(tmp_path):
    script = f"""
    if [ $RANK = 0 ]; then {TOOL} blame 1 died; touch zero; exit 1; fi
    trap '' TERM; {AFTER_RANK_0}; sleep 0.1; echo the real reason >&2; exit 9"""
    report = launch(script, "-n", 2, expect=9, cwd=tmp_path).stderr.partition("allstep: ")[2]
    assert report.startswith("rank 1 ") and "the real reason" in report
    assert "rank 0" not in report


def test_a_rank_that_missed_the_deadline_is_killed_at_once(tmp_path):
    script = f"""
    if [ $RANK = 0 ]; then trap '' TERM; touch zero; exec sleep 600; fi
    {AFTER_RANK_0}; {TOOL} blame 0 timed-out; exit 1"""
    result = launch(script, "-n", 2, *LONG_GRACE, expect=1, cwd=tmp_path)
    assert "allstep: rank 0 " in result.stderr and "did not answer" in result.stderr


def test_a_stopped_worker_does_not_cost_the_grace_period(start):
    job = start(*shell("trap '' TERM; " + READY_THEN_SLEEP, "-n", 2, *LONG_GRACE))
    stopped, other = job.pids(2)
    os.killpg(stopped, signal.SIGSTOP)
    assert "stopped by SIGSTOP" in job.lines("allstep: warning: rank")[0]
    os.killpg(other, signal.SIGKILL)
    job.end(137)
    assert state(stopped) is None


def test_a_worker_that_stays_stopped_is_a_failure():
    script = """
    [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit
    if [ $RANK = 1 ]; then kill -STOP $$; else sleep 600; fi"""
    flags = ("-n", 2, "--max-restarts", 1, *LONG_GRACE)
    report = launch(script, *flags, env={"ALLSTEP_TIMEOUT": "0.01"}).stderr
    assert "allstep: rank 1 " in report and "was frozen" in report and "restart 1 of 1" in report


def test_the_job_s_own_timeout_limits_a_freeze(start, tmp_path):
    worker = tmp_path / "worker"
    worker.write_text("#!/bin/sh\nkill -STOP $$\n")
    worker.chmod(0o755)
    (tmp_path / "job.toml").write_text('task.program = "worker"\n[distributed]\ntimeout = 0.01')
    configured = start(ALLSTEP, "train", "job.toml", "-n", 1)
    reported = start(*shell(f"{TOOL} timeout 0.01; kill -STOP $$"))
    assert "was frozen" in configured.end(137) and "was frozen" in reported.end(137)


def test_time_in_which_the_job_is_suspended_does_not_count(start, tmp_path):
    def job(workers, *flags):
        script = "trap '' TERM; echo ready $$; until [ -e end ]; do sleep 0.05; done"
        running = start(*shell(script, "-n", workers, *flags), env={"ALLSTEP_TIMEOUT": "0.01"})
        return running, running.pids(workers)

    # Ctrl-Z in the grace period, SIGSTOP to all ranks, and SIGSTOP to all but the keeper.
    stopping, _ = job(1, "--shutdown-timeout", 2.4)
    ranks, pids = job(2)
    named, (worker,) = job(1)
    pids += [named.process.pid, worker]
    stopping.signal(signal.SIGTERM)
    stopping.lines("allstep: SIGTERM")
    stopping.signal(signal.SIGTSTP)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(2.6)
    (tmp_path / "end").touch()
    for pid in [stopping.process.pid, *pids]:
        os.kill(pid, signal.SIGCONT)
    for running in stopping, ranks, named:
        running.end(0)


@pytest.mark.parametrize("victim", ["launcher", "its process group", "keeper"])
def test_nothing_outlives_a_killed_launcher(start, tmp_path, victim):
    (tmp_path / "tmp").mkdir()
    job = start(*shell(FAMILY, "-n", 2), env={"TMPDIR": str(tmp_path / "tmp")})
    pids = job.pids(6)
    (keeper,) = {parent_of(pid) for pid in pids} - set(pids)
    targets = {"launcher": job.process.pid, "its process group": -job.process.pid, "keeper": keeper}
    os.kill(targets[victim], signal.SIGKILL)
    wait_until(lambda: not any(state(pid) for pid in [*pids, keeper]))
    assert victim == "keeper" or not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("code", [0, 3])
def test_nothing_outlives_the_job(code):
    script = f"setsid sleep 600 & echo $!; sleep 600 & echo $!; exit {code}"
    pids = launch(script, *LONG_GRACE, expect=code).stdout.split()
    assert [state(pid) for pid in pids] == [None, None]


def test_children_from_before_the_launch_are_spared(start):
    wrapper = ("sh", "-c", 'sleep 600 & echo ready $!; exec "$@"', "sh")
    job = start(*wrapper, *shell(READY_THEN_SLEEP))
    bystander, worker = job.pids(2)
    os.kill(parent_of(worker), signal.SIGKILL)
    job.end(137)
    assert state(bystander)
    os.kill(bystander, signal.SIGKILL)


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1", "HUP"])
def test_signals_are_forwarded_and_a_saved_job_is_not_restarted(start, name):
    script = f"trap 'echo got {name}; exit 75' {name}; {READY_THEN_SLEEP}"
    job = start(*shell(script, "-n", 2, "--max-restarts", 3, *LONG_GRACE))
    job.pids(2)
    job.signal(signal.Signals["SIG" + name])
    text = job.end(75)
    assert text.count(f"got {name}") == 2 and text.count("ready") == 2


def test_a_closed_terminal_lets_the_workers_save(start, tmp_path):
    hang_up_on(start, *shell(SAVES_ON_SIGTERM + READY_THEN_SLEEP, "-n", 2, *LONG_GRACE)).end(75)
    assert len(list(tmp_path.glob("saved*"))) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_unhandled_signal_gives_its_code_and_no_report(start, number):
    job = start(*shell(READY_THEN_SLEEP, "-n", 2, "--max-restarts", 3))
    job.pids(2)
    job.signal(number)
    assert "rank" not in job.end(128 + number)


def test_the_child_of_a_wrapper_script_gets_the_grace_period(start):
    child = f"trap 'sleep 0.2; echo saved; exit' TERM; {READY_THEN_SLEEP}"
    job = start(*shell('sh -c "$0"; true'), child)
    job.pids()
    job.signal(signal.SIGTERM)
    assert "saved" in job.end(143)


def test_the_grace_period_ends_in_sigkill(start):
    job = start(*shell("trap '' TERM; " + READY_THEN_SLEEP, "--shutdown-timeout", 0.1))
    job.pids()
    job.signal(signal.SIGTERM)
    assert "did not stop within --shutdown-timeout" in job.end(137)


def test_a_second_ctrl_c_is_immediate(start):
    job = start(*shell("trap '' INT; " + READY_THEN_SLEEP, *LONG_GRACE))
    (worker,) = job.pids()
    job.signal(signal.SIGINT)
    job.lines("allstep: SIGINT")
    assert state(worker)
    job.signal(signal.SIGINT)
    job.end(130)
    assert state(worker) is None


def test_ctrl_z_suspends_the_workers_too(start):
    job = start(*shell("echo ready $$; exec sleep 600", "-n", 2))
    everyone = [job.process.pid, *job.pids(2)]
    job.signal(signal.SIGTSTP)
    wait_until(lambda: all(state(pid) == "T" for pid in everyone))
    job.signal(signal.SIGCONT)
    wait_until(lambda: all(state(pid) == "S" for pid in everyone))
    job.signal(signal.SIGTERM)
    assert "warning" not in job.end(143)


def test_nohup_is_respected(start):
    job = start("nohup", *shell(READY_THEN_SLEEP))
    job.pids()
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGTERM)
    assert "SIGHUP" not in job.end(143)


@pytest.mark.parametrize(("code", "attempts"), [(1, 3), (2, 1), (75, 1)])
def test_restarts_are_counted_and_not_spent_in_vain(code, attempts):
    script = f"echo $TORCHELASTIC_RESTART_COUNT; exit {code}"
    result = launch(script, "--max-restarts", 2, expect=code)
    assert result.stdout.split() == [str(count) for count in range(attempts)]


def test_a_launch_keeps_its_id_over_restarts():
    script = "echo $ALLSTEP_LAUNCH_ID; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    env = {"ALLSTEP_LAUNCH_ID": "outer"}
    first, again = launch(script, "--max-restarts", 1, env=env).stdout.split()
    (other,) = launch(script, env=env, expect=1).stdout.split()
    assert first == again and len({first, other, "outer"}) == 3


def test_256_workers_under_a_low_file_limit():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))

    result = launch("echo $RANK $(ulimit -n)", "-n", 256, preexec_fn=limit)
    assert sorted(result.stdout.splitlines()) == sorted(f"{rank} 64" for rank in range(256))


def test_jobs_started_at_once_get_different_ports(start):
    jobs = [start(*shell("echo port $MASTER_PORT; exec sleep 600")) for _ in range(16)]
    assert len({job.lines("port")[0] for job in jobs}) == 16


def test_a_busy_port_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = launch("echo started", "--master-port", port, expect=1)
    assert result.stderr == f"allstep: port {port} is in use by another program\n"

    port = free_port()
    start(*shell(READY_THEN_SLEEP, "--master-port", port)).pids()
    result = launch("echo started", "--master-port", port, expect=1)
    assert result.stderr == f"allstep: port {port} is in use by another allstep job\n"
    # The launcher does not listen there, and rank 0 can.
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    socket.create_server(("127.0.0.1", port)).close()
