"""--hosts and --hostfile, on network namespaces that mpirun reaches through a stand-in for ssh."""

import signal

import pytest
from launcher.helpers import LONG_GRACE, READY_THEN_SLEEP, TOOL, launch, shell, state, wait_until
from support.namespaces import cluster
from support.programs import ALLSTEP


@pytest.fixture
def start_on_hosts(start, tmp_path):
    with cluster() as (first, _):
        env = {"OMPI_MCA_plm_rsh_agent": str(first.remote_shell), "TMPDIR": str(tmp_path)}
        yield lambda *command: start(*first.command(*command), env=env)


def test_ranks_follow_the_hostfile_and_arguments_stay_text(start_on_hosts, tmp_path):
    (tmp_path / "hosts").write_text("host1 slots=2\nhost0\n")
    names = "$RANK $OMPI_COMM_WORLD_RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR"
    script = f'echo "$(hostname) {names} $(printf "<%s>" "$@")"; [ ! -t 1 ]'
    job = start_on_hosts(*shell(script, "--hostfile", "hosts"), "sh", ":", "", "--mca", "a;$b")
    assert sorted(job.end(0).splitlines()) == [
        f"{place} host1 <:><><--mca><a;$b>"
        for place in ("host0 2 2 0/1 1", "host1 0 0 0/2 0", "host1 1 1 1/2 0")
    ]


def test_a_remote_failure_is_reported_and_restarted(start_on_hosts):
    script = "[ $RANK = 0 ] && exec sleep 600; echo try $TORCHELASTIC_RESTART_COUNT >&2; exit 7"
    flags = ("--hosts", "host0,host1", "--max-restarts", 1, *LONG_GRACE)
    text = start_on_hosts(*shell(script, *flags)).end(7)
    assert text.count("on host1) exited with code 7") == 2 and "    try 1" in text
    assert "rank 0" not in text


def test_a_rank_that_blames_a_peer_leaves_the_report_to_it(start_on_hosts):
    script = f"""
    if [ $RANK = 0 ]; then {TOOL} blame 1 died; touch zero; exit 1; fi
    until [ -e zero ]; do sleep 0.01; done; sleep 0.3; echo the real reason >&2; exit 9"""
    text = start_on_hosts(*shell(script, "--hosts", "host0,host1")).end(9)
    assert "on host1) exited with code 9" in text and "rank 0" not in text


def test_a_failure_that_all_ranks_share_is_reported_once(start_on_hosts, tmp_path):
    worker = tmp_path / "worker"
    worker.write_text("#!/bin/sh\n[ $RANK = 0 ] && sleep 0.2 && echo diverged >&2\nexit 1\n")
    worker.chmod(0o755)
    (tmp_path / "job.toml").write_text('[task]\nprogram = "worker"\n')
    text = start_on_hosts(ALLSTEP, "train", "job.toml", "--hosts", "host0:1,host1:2").end(1)
    assert text.count("exited with code 1") == 1 and "rank 0" in text and "diverged" in text


def test_a_signal_gives_remote_workers_time_to_save(start_on_hosts):
    # Longer than the second that mpirun would allow.
    script = "trap 'sleep 1.5; echo saved; exit 75' TERM; " + READY_THEN_SLEEP
    job = start_on_hosts(*shell(script, "--hosts", "host0,host1", "--max-restarts", 1))
    job.pids(2)
    job.signal(signal.SIGTERM)
    assert job.end(75).count("saved") == 2


def test_nothing_outlives_a_killed_launcher_on_any_host(start_on_hosts):
    script = "setsid sleep 600 & echo ready $!; " + READY_THEN_SLEEP
    job = start_on_hosts(*shell(script, "--hosts", "host0,host1"))
    pids = job.pids(4)
    job.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(state, pids)))


def test_flags_for_separate_launchers_are_refused():
    assert (
        "cannot apply"
        in launch("true", "--hosts", "a,b", "--node-rank", 1, "--nnodes", 2, expect=2).stderr
    )
    result = launch("true", "--nnodes", 2, env={"ALLSTEP_BACKEND": "mpi"}, expect=2)
    assert "--hosts" in result.stderr
