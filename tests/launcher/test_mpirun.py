"""--hosts and --hostfile, on network namespaces that mpirun reaches through a stand-in for ssh."""

import os
import signal
import time

import pytest
from launcher.helpers import (
    HANGING,
    LONG_GRACE,
    READY_THEN_SLEEP,
    SAVES_ON_SIGTERM,
    TOOL,
    hang_up_on,
    launch,
    parent_of,
    shell,
    stacks_under,
    state,
    wait_until,
)
from support.namespaces import cluster
from support.programs import ALLSTEP

BOTH = ("--hosts", "host0,host1")
SOON_LOST = ("--rdzv-conf", "keep_alive_interval=0.2,keep_alive_max_attempt=10")


@pytest.fixture
def hosts():
    with cluster(3) as three:
        yield three


@pytest.fixture
def start_on_hosts(start, tmp_path, hosts):
    """While the file NAME.silent exists, ssh to that host hangs. With NAME.down it fails."""
    ssh = tmp_path / "remote-shell"
    ssh.write_text(f"""#!/bin/sh
        [ -e {tmp_path}/$1.down ] && {{ echo "no route to $1" >&2; exit 255; }}
        [ -e {tmp_path}/$1.silent ] && exec sleep 600
        exec {hosts[0].remote_shell} "$@"
    """)
    ssh.chmod(0o755)
    settings = {"OMPI_MCA_plm_rsh_agent": str(ssh), "TMPDIR": str(tmp_path)}

    def start_there(*command, env=None, **options):
        return start(*hosts[0].command(*command), env=settings | (env or {}), **options)

    return start_there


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


def test_stacks_come_from_all_hosts(start_on_hosts):
    job = start_on_hosts(ALLSTEP, "run", *BOTH, "-n", 1, HANGING, "tcp", 3, "1:spin", "barrier")
    job.pids(2)
    job.signal(signal.SIGUSR2)
    text = job.end(1)
    assert len(stacks_under("the stacks of all ranks", text)) == 2
    for heading in ("the stacks of the late ranks;", "the stacks of the late ranks at the timeout"):
        [(title, frames)] = stacks_under(heading, text)
        assert title == "rank 1, native stack" and "search_for_ever" in frames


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
    assert job.end(75).splitlines()[3:] == ["saved", "saved"]


def test_a_closed_terminal_lets_remote_workers_save(start_on_hosts, tmp_path):
    command = shell(SAVES_ON_SIGTERM + READY_THEN_SLEEP, *BOTH, *LONG_GRACE)
    hang_up_on(start_on_hosts, *command).end(75)
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_silent_host_fails_the_job_which_restarts_when_it_is_back(
    start_on_hosts, hosts, tmp_path
):
    script = "echo launch $ALLSTEP_LAUNCH_ID; [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit; "
    script += READY_THEN_SLEEP
    job = start_on_hosts(*shell(script, *BOTH, *SOON_LOST, *LONG_GRACE, "--max-restarts", 1))
    workers = job.pids(2)
    (tmp_path / "host1.down").touch()
    with hosts[1].partitioned():
        assert job.lines("allstep: lost host1")[0] == "(rank 1): it has not answered for 2 s"
        job.lines("no route to host1")
        assert not any(map(state, workers))
    (tmp_path / "host1.down").unlink()
    text = job.end(0)
    assert "restart 1 of 1" in text and "trying again" in text
    (launch_id,) = set(job.lines("launch", 4))
    assert launch_id


def test_a_rank_that_is_never_reported_does_not_count_as_finished(start_on_hosts):
    script = "echo rank$RANK $$; [ $RANK = 0 ] || exec sleep 600"
    job = start_on_hosts(*shell(script, *BOTH))
    job.lines("rank0")
    os.kill(parent_of(int(job.lines("rank1")[0])), signal.SIGKILL)
    assert "allstep: lost host1 (rank 1): " in job.end(1)


def test_a_host_that_does_not_answer_at_the_start_is_named(start_on_hosts, tmp_path):
    (tmp_path / "host1.down").touch()
    text = start_on_hosts(*shell("echo began", *BOTH, "--max-restarts", 1)).end(1)
    assert "no route to host1" in text and "before it had started the ranks" in text
    assert "began" not in text and "restart" not in text.rpartition("allstep: ")[2]

    (tmp_path / "host2.silent").touch()
    for limit in (2, 8, 32):  # Until there is time enough to find out that host0 does answer.
        flags = ("--hosts", "host0,host2", "--rdzv-conf", f"join_timeout={limit}")
        text = start_on_hosts(*shell("echo began", *flags)).end(1)
        if text.endswith("no answer from host2\n"):
            break
    assert "allstep: waiting for hosts; " in text and "began" not in text
    assert f"after {limit} s (--rdzv-conf join_timeout); no answer from host2" in text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_moment_of_the_start_ends_the_job(start_on_hosts, tmp_path, number):
    for delay in (0, 0.05, 0.2):
        before = set(tmp_path.glob("allstep_*"))
        job = start_on_hosts(*shell("exec sleep 600", *BOTH, *LONG_GRACE, "--max-restarts", 1))
        # The launcher makes this folder as soon as it has taken over its signals.
        wait_until(lambda before=before: set(tmp_path.glob("allstep_*")) - before)
        time.sleep(delay)
        job.signal(number)
        job.end(128 + number)


def test_ctrl_z_suspends_all_hosts_for_as_long_as_it_likes(start_on_hosts):
    command = shell("echo ready $$; exec sleep 600", *BOTH, *SOON_LOST)
    job = start_on_hosts(*command, env={"ALLSTEP_TIMEOUT": "0.01"})
    everyone = [job.process.pid, *job.pids(2)]
    job.signal(signal.SIGTSTP)
    wait_until(lambda: all(state(pid) == "T" for pid in everyone))
    time.sleep(2.2)
    job.signal(signal.SIGCONT)
    wait_until(lambda: all(state(pid) == "S" for pid in everyone))
    job.signal(signal.SIGTERM)
    assert "warning" not in job.end(143)


def test_variables_reach_a_host_that_inherits_none(start_on_hosts, tmp_path):
    ssh = tmp_path / "remote-shell"
    ssh.write_text(ssh.read_text().replace("exec /", "exec env -i PATH=$PATH TMPDIR=$TMPDIR /"))
    names = ["FI_PROVIDER", "UCX_TLS", "CUDA_MODULE_LOADING", "CUBLAS_WORKSPACE_CONFIG"]
    names += ["CUDNN_LOGLEVEL_DBG", "MINE", "WANDB_MODE"]
    env = dict.fromkeys([*names, "MINE_NOT"], "a b;$c")
    flags = ("--hosts", "host1", "--forward-env", "MINE,TYPO", "--forward-env", "WANDB_*")
    lines = start_on_hosts(*shell("env", *flags), env=env).end(0).splitlines()
    assert {line for line in lines if "a b;$c" in line} == {f"{name}=a b;$c" for name in names}
    assert "allstep: warning: --forward-env: TYPO is not set" in lines
    assert not any(line.startswith("ALLSTEP_MPI_") for line in lines)
    assert "is not NAME" in launch("true", *BOTH, "--forward-env", "A=1", expect=2).stderr


def test_what_keeps_the_ranks_from_starting_is_said_once(start_on_hosts):
    flags = ("-n", 2, "--virtual-local-rank", "--max-restarts", 1, *BOTH)
    text = start_on_hosts(*shell("true", *flags), env={"CUDA_VISIBLE_DEVICES": "3"}).end(2)
    assert text.count("\n") == 1 and "has no GPU for local rank 1" in text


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
