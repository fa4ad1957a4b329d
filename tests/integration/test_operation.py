"""Jobs under real operation: full disks, hang-ups, containers, Slurm's shells and bad starts."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import time

import pytest
from integration.jobs import JOB, assert_exact, reports_in
from support.programs import BIN, BUILD, run, started
from trainer.jobs import Job, save_arrays, wait_for

WORKER = BIN / "allstep-train"
STANDIN = {"ALLSTEP_DEVICE_PLUGIN": str(BUILD / "tests" / "lib" / "liballstep_standin.so")}


@pytest.fixture
def job(tmp_path):
    save_arrays(tmp_path / "data")
    return Job(tmp_path, {"model.hidden": [8], "train.batch_size": 7, "train.epochs": 1})


def saved_steps(job):
    return sorted(int(path.name[5:]) for path in job.out.glob("checkpoints/step-" + "[0-9]" * 9))


def test_a_disk_that_is_full_for_a_moment_costs_no_later_save(job):
    keys = {"train.epochs": 10**6, "checkpoint.every_steps": 40, "eval.every_steps": 10**9}
    job = job.twin("wide", {**keys, "model.hidden": [256, 256], "output.log_every": 20})
    with job.start() as process:
        wait_for(lambda: saved_steps(job), "a checkpoint")
        workers = job.workers()
        limits = resource.prlimit(workers[1], resource.RLIMIT_FSIZE)
        resource.prlimit(workers[1], resource.RLIMIT_FSIZE, (100_000, limits[1]))
        warning = process.stderr.readline()
        resource.prlimit(workers[1], resource.RLIMIT_FSIZE, limits)
        assert "will be tried again" in warning and "File too large" in warning
        os.kill(workers[0], signal.SIGHUP)
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 75, errors
    assert f"stopped and saved at step {saved_steps(job)[-1]};" in output
    assert not list(job.out.glob("checkpoints/*partial*"))


def test_a_store_that_hangs_up_is_a_failure_and_a_wrong_variable_a_refusal(job):
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.settimeout(60)
        place = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.getsockname()[1])}
        with started(WORKER, job.config, env=place) as process:
            store.accept()[0].close()
            errors = process.communicate(timeout=60)[1]
        assert process.returncode == 1 and "the store hung up" in errors
        errors = run(WORKER, job.config, env={**place, "ALLSTEP_TIMEOUT": "soon"}, expect=2).stderr
        assert "ALLSTEP_TIMEOUT=soon" in errors


def test_a_passing_failure_of_nccl_is_restarted_and_a_wrong_setting_is_not(job, tmp_path):
    job = job.twin("device", {"train.device": "cuda"})
    (fault := tmp_path / "fault").touch()
    env = {**STANDIN, "ALLSTEP_TEST_NCCL_FAULT": str(fault)}
    assert "NCCL cannot start" in job.train("--max-restarts=1", env=env).stderr
    assert job.weights() and not fault.exists()

    env = {**STANDIN, "NCCL_COMM_BLOCKING": "1"}
    assert "unset it" in run(WORKER, job.config, env=env, expect=2).stderr


def test_a_dead_rank_is_noticed_although_all_have_the_same_process_id():
    container = ["unshare", "--pid", "--kill-child", "sh", "-c", '"$@"; exit $?', "init"]
    if subprocess.run([*container, "true"], check=False).returncode != 0:
        pytest.skip("no privileges for pid namespaces")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {"ALLSTEP_DEVICE": "cpu", "ALLSTEP_TIMEOUT": "600"}
    with contextlib.ExitStack() as stack:
        first, victim = (
            stack.enter_context(started(*container, JOB, "train", 1, env={**env, "RANK": rank}))
            for rank in "01"
        )
        errors = first.communicate(timeout=90)[1]
        assert victim.wait(timeout=60) == 128 + signal.SIGKILL
    assert first.returncode == 1 and "rank 1 died" in errors


def test_a_command_typed_into_the_shell_of_srun_runs_alone(tmp_path):
    step = {
        "ALLSTEP_DEVICE": "cpu",
        "SLURM_JOB_ID": f"{os.getpid()}{time.time_ns()}",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_PROCID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_PTY_PORT": "40405",
        "PROGRAM": str(JOB),
    }
    (typed := tmp_path / "typed").write_text('SLURM_TASK_PID=$$ "$PROGRAM" train\nexit\n')
    with typed.open() as keyboard:
        result = run("bash", "--norc", stdin=keyboard, env=step, deadline=60)
    assert_exact(reports_in(result.stdout, 1))
    assert "for 2 ranks, start it with allstep run or srun" in result.stderr

    # An srun within that shell, whose tasks are a script, inherits the variable.
    tasks = 'for r in 1 0; do SLURM_TASK_PID=$$ SLURM_PROCID=$r "$PROGRAM" train & done; wait'
    assert_exact(reports_in(run("sh", "-c", tasks, env=step, deadline=60).stdout, 2))
