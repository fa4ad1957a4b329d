"""A job loses no work to what happens around it."""

import os
import resource
import shutil
import signal

import pytest
from support.programs import run, started
from trainer.jobs import Job, probe_job, save_arrays, wait_for

ENDLESS = "train.max_steps=1e9"
VALIDATION, TEST = "1", "2"


@pytest.fixture
def job(tmp_path):
    save_arrays(tmp_path / "data")
    return Job(tmp_path, {"model.hidden": [4], "output.log_every": 5, "train.batch_size": 4})


@pytest.mark.parametrize(
    ("split", "number", "step"),
    [(VALIDATION, signal.SIGKILL, 10), (TEST, signal.SIGKILL, 20), (TEST, signal.SIGTERM, 20)],
)
def test_an_epoch_is_saved_before_it_is_evaluated(tmp_path, split, number, step):
    job = probe_job(tmp_path, {"task.folder": ".", "task.held_out": 2000, "train.epochs": 2})
    (gate := tmp_path / split).mkdir()
    with job.start() as process:
        wait_for((gate / "reached").exists, "the evaluation")
        wait_for(lambda: list(job.out.glob(f"checkpoints/step-*{step}")), "its checkpoint")
        process.send_signal(number)
        process.communicate(timeout=60)  # The whole pass would take 150 s.
    assert process.returncode == (75 if number == signal.SIGTERM else -number)
    wait_for(lambda: not job.processes(), "the workers to end")
    shutil.rmtree(gate)
    assert f"resuming the job from step {step}" in job.train().stdout
    events = [(record["event"], record["step"]) for record in job.records()]
    assert events == [("train", 10), ("eval", 10), ("train", 20), ("eval", 20), ("test", 20)]


def test_restart_outlasts_a_crash_at_the_start(tmp_path):
    job = probe_job(tmp_path, {"task.folder": "."})
    job.train()
    old = job.model_bytes()
    (tmp_path / "crash").touch()
    output = job.train("--restart", "--max-restarts", 1, "optimizer.lr=0.5")
    assert not (tmp_path / "crash").exists()
    assert "already finished" not in output.stdout and job.model_bytes() != old


def test_a_job_whose_folder_is_replaced_stops_and_leaves_the_new_one_alone(job):
    with job.start(ENDLESS) as process:
        job.wait_for_step(10)
        workers = job.workers()
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        job.out.rename(job.out.with_name("gone"))
        (job.out / "checkpoints").mkdir(parents=True)
        (job.out / "job.lock").touch()
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        _, message = process.communicate(timeout=60)
    assert process.returncode == 2 and "replaced" in message, message
    assert sorted(file.name for file in job.out.rglob("*")) == ["checkpoints", "job.lock"]


def test_a_job_whose_folder_turns_read_only_stops_at_once(job):
    # Permissions hold for root too, without this capability.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if unprivileged and run(*unprivileged, "true", expect=None).returncode != 0:
        pytest.skip("root lacks the privilege to give up a capability")
    words = job.words("train", 2, [ENDLESS, "checkpoint.every_steps=1e9", "eval.every_steps=1e9"])
    with started(*unprivileged, *words) as process:
        job.wait_for_step(10)
        job.out.chmod(0o500)
        _, message = process.communicate(timeout=60)
    job.out.chmod(0o700)
    assert process.returncode == 2 and "Permission denied" in message, message


def test_a_log_that_cannot_be_written_for_a_while_loses_no_line(job, tmp_path):
    rarely = "checkpoint.every_steps=1e9", "eval.every_steps=1e9"
    with job.start(ENDLESS, *rarely, ranks=1) as process:
        job.wait_for_step(10)
        (worker,) = job.workers()
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        warning = process.stderr.readline()
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        job.wait_for_step(job.logged_step() + 20)
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 75 and "File too large" in warning
    steps = [record["step"] for record in job.records()]
    assert steps == list(range(5, steps[-1] + 1, 5))
