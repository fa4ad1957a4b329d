"""Whatever happens to a job, the same command goes on to the same model."""

import contextlib
import os
import random
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from launcher.helpers import free_port
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainer.jobs import Job, largest_difference, save_arrays, wait_for

ENDLESS = "train.max_steps=1e9"
STOPPED = 75
INDEPENDENT_OF_RANKS = {
    "model.dropout": 0,
    "train.dtype": "float64",
    "optimizer.eps": 1e-4,
}


@pytest.fixture
def job(tmp_path):
    """It has 50 steps an epoch, and random and running state."""
    save_arrays(tmp_path / "data", train=346)
    keys = {"model.hidden": [16, 8], "model.dropout": 0.2, "model.batch_norm": True}
    keys |= {"train.batch_size": 7, "checkpoint.every_steps": 3, "output.log_every": 4}
    return Job(tmp_path, {**keys, "schedule.warmup_steps": 20})


def assert_ends_like_an_undisturbed_job(job, *arguments):
    job.train(*arguments, deadline=600)
    calm = job.twin("calm", {"checkpoint.every_steps": 1e9})
    calm.train(*arguments, deadline=600)
    assert job.model_bytes() == calm.model_bytes()
    assert job.records() == calm.records()


def beyond(job):
    return f"train.max_steps={job.logged_step() + 30}"


def checkpoints(job):
    return sorted(manifest.parent for manifest in job.out.glob("checkpoints/step-*/manifest.json"))


def test_a_finished_job_says_so_and_can_be_extended(job):
    job.train("train.max_steps=10")
    files = {file: file.read_bytes() for file in job.out.rglob("*") if file.is_file()}
    (job.out / "model.safetensors").unlink()
    assert "has already finished, at step 10" in job.train("train.max_steps=10").stdout
    assert {file: file.read_bytes() for file in job.out.rglob("*") if file.is_file()} == files

    assert "extending the job from step 10" in job.train("train.max_steps=23").stdout
    job.train("train.epochs=1")
    job.train("train.epochs=2")
    straight = job.twin("straight")
    straight.train("train.epochs=2")
    assert job.model_bytes() == straight.model_bytes()


def test_a_job_that_began_with_local_batch_norm_goes_on_with_it(job):
    job.train("train.max_steps=4", "train.sync_batch_norm=false")
    assert "began with false" in job.refusal("train", "train.sync_batch_norm=true")
    job.train("train.max_steps=8")
    local = job.twin("local", {"train.sync_batch_norm": False})
    local.train("train.max_steps=8")
    assert job.model_bytes() == local.model_bytes()
    job.train("train.max_steps=8", "--restart")
    assert job.model_bytes() != local.model_bytes()


def test_any_number_of_ranks_goes_on_mid_epoch(job):
    job = job.twin("exact", INDEPENDENT_OF_RANKS)
    job.train("train.max_steps=13", ranks=3)
    job.train("train.max_steps=31", "distributed.shard=false", ranks=2)
    job.train("train.max_steps=60", ranks=5)
    alone = job.twin("alone")
    alone.train("train.max_steps=60", ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9
    assert sum(r["samples"] for r in job.records("train") if r["epoch"] == 1) == 346


def test_a_node_range_goes_on_with_the_nodes_that_are_left(job):
    job = job.twin("exact", INDEPENDENT_OF_RANKS)
    meeting = ["--rdzv-endpoint", f"localhost:{free_port()}", "--local-addr", "127.0.0.1"]
    flags = [ENDLESS, "--nnodes", "1:2", *meeting, "--rdzv-conf=last_call_timeout=0", "--restart"]
    with job.start(*flags, "--max-restarts", 1) as first:
        job.wait_for_step(12)
        with job.start(*flags, ranks=1) as second:
            wait_for(lambda: len(job.workers()) == 3, "the second node's worker")
            job.wait_for_step(job.logged_step() + 12)
            before = job.workers()
            second.kill()
            wait_for(lambda: not set(before) & set(job.workers()), "a restart")
        job.wait_for_step(job.logged_step() + 12)
        first.terminate()
        output, _ = first.communicate(timeout=60)
    assert re.findall(r"(\d) ranks on", output) == ["2", "3", "2"]
    assert output.count("resuming the job") == 2
    end = beyond(job)
    job.train(end)
    alone = job.twin("alone", {"checkpoint.every_steps": 1e9})
    alone.train(end, ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9


def test_changed_optimizer_settings_take_effect(job):
    job.train("train.max_steps=5")
    before = job.weights()["layers.0.weight"]
    changes = (
        "optimizer.eps=1e30",
        "optimizer.weight_decay=0.5",
        "optimizer.lr=1",
        "schedule.warmup_steps=0",
    )
    assert "optimizer.lr changed from 0.001 to 1" in job.train("train.max_steps=6", *changes).stdout
    assert job.weights()["layers.0.weight"] == pytest.approx(before / 2)


def test_another_job_is_refused_until_it_restarts(job, tmp_path):
    job.train()
    model = job.model_bytes()
    assert "train.batch_size is 8, but the job" in job.refusal("train", "train.batch_size=8")
    assert "model.hidden is [4]" in job.refusal("train", "model.hidden=[4]")
    save_arrays(tmp_path / "data", train=346, seed=1)
    assert "data.path holds" in job.refusal("train")
    assert "does not exist" in job.refusal("train", "--restart", "model.init=absent", ranks=1)
    assert job.model_bytes() == model and checkpoints(job)

    theirs = [job.out / name for name in ("notes.txt", "checkpoints/mine.bin", "tensorboard/a")]
    for file in theirs:
        file.write_text("mine")
    job.train("--restart", "train.max_steps=5")
    assert [record["step"] for record in job.records()] == [4, 5, 5]
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_a_job_can_be_moved_and_outlives_its_initial_weights(job, tmp_path):
    job.train("train.max_steps=2")
    initial = shutil.copy(job.out / "model.safetensors", tmp_path / "start.safetensors")
    job.twin("first").train(f"model.init={initial}", "train.max_steps=4")
    initial.unlink()
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    (tmp_path / "first").rename(tmp_path / "moved")
    moved = job.twin("moved", {"data.path": "elsewhere", "model.init": "start.safetensors"})
    assert "from step 4" in moved.train().stdout
    assert '"samples": 17' in moved.run("eval", "--weights", checkpoints(moved)[0], ranks=1).stdout


def test_signals_save_and_stop_and_a_live_job_keeps_its_folder(job):
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        with job.start(ENDLESS, "checkpoint.every_steps=1e9") as process:
            job.wait_for_step(job.logged_step() + 12)
            if number == signal.SIGUSR1:
                os.kill(job.workers()[-1], number)  # One rank is enough.
            else:
                process.send_signal(number)
            output, _ = process.communicate(timeout=60)
        assert process.returncode == STOPPED and "stopped and saved at step" in output
    assert_ends_like_an_undisturbed_job(job, beyond(job))


def test_two_live_jobs_cannot_share_a_folder(job):
    with job.start(ENDLESS, ranks=1) as process:
        job.wait_for_step(12)
        assert "another job is running" in job.refusal("train", "--restart")
        job.wait_for_step(job.logged_step() + 12)
        process.terminate()
        assert process.wait(timeout=60) == STOPPED


def test_it_heals_a_crashed_and_a_frozen_rank(job):
    # --restart must hold for the first attempt only.
    with job.start(
        ENDLESS, "--max-restarts", 2, "--restart", "--shutdown-timeout", 1, "distributed.timeout=6"
    ) as process:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            job.wait_for_step(job.logged_step() + 30)
            before = job.workers()
            os.kill(before[-1], number)
            wait_for(lambda: not set(before) & set(job.workers()), "a restart")  # noqa: B023
        job.wait_for_step(job.logged_step() + 30)
        process.terminate()
        output, _ = process.communicate(timeout=60)
    assert output.count("resuming the job") == 2
    assert_ends_like_an_undisturbed_job(job, beyond(job))


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job):
    job.train("train.max_steps=20")
    latest = checkpoints(job)[-1]
    largest = max(latest.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])
    output = job.train("train.max_steps=30")
    assert output.stderr.count(str(latest)) == 1 and "from step 18" in output.stdout
    assert_ends_like_an_undisturbed_job(job, "train.max_steps=30")
    events = EventAccumulator(str(job.out / "tensorboard")).Reload()
    assert [scalar.step for scalar in events.Scalars("eval/loss")] == [30]

    for folder in checkpoints(job):
        (folder / "manifest.json").write_text("{")
    assert "--restart" in job.run("train", expect=2).stderr


def test_a_failing_write_is_explained_and_harms_nothing(job, tmp_path):
    assert "Not a directory" in job.refusal("train", f"output.dir={job.config}/out")
    job = job.twin("wide", {"model.hidden": [512, 512], "output.log_every": 2})
    with job.start(ENDLESS) as process:
        job.wait_for_step(12)
        resource.prlimit(job.workers()[-1], resource.RLIMIT_FSIZE, (500_000, 500_000))
        _, message = process.communicate(timeout=60)
    # The writer's warnings and rank 0's reach the launcher through two pipes, in either order.
    *warnings, error = (line for line in message.splitlines() if "File too large" in line)
    assert process.returncode == 2 and "warning" not in error, message
    retried = set(re.findall(r"step (\d+) is not saved yet, and will be tried again", message))
    given_up = set(re.findall(r"step (\d+)[^:]* was not saved", "\n".join(warnings)))
    assert given_up and given_up <= retried, message
    assert checkpoints(job)
    assert_ends_like_an_undisturbed_job(job, beyond(job))


def test_chaos(job):
    """ALLSTEP_CHAOS_KILLS=200 gives the long form."""
    chance = random.Random(7)
    shared_memory = set(Path("/dev/shm").glob("*allstep*"))
    kills = int(os.environ.get("ALLSTEP_CHAOS_KILLS", 9))
    cut_short = set()
    for kill in range(kills):
        with job.start(ENDLESS) as process:
            if chance.random() < 0.25:
                wait_for(job.workers, "a worker")
                time.sleep(chance.uniform(0, 0.6))  # While it starts or resumes.
            else:
                job.wait_for_step(job.logged_step() + 8)
                time.sleep(chance.uniform(0, 0.02))  # A save is nearly always under way.
            victims = [[chance.choice(job.workers())], [process.pid], job.processes()][kill % 3]
            for pid in victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            _, errors = process.communicate(timeout=60)
        assert process.returncode == (137 if kill % 3 == 0 else -signal.SIGKILL), errors
        assert "damaged" not in errors
        wait_for(lambda: not job.processes(), "every process to end", deadline=20)
        cut_short |= set(job.out.glob("checkpoints/*.partial-*"))
    print(f"{kills} kills in {job.logged_step()} steps; {len(cut_short)} cut a save short")
    assert_ends_like_an_undisturbed_job(job, beyond(job))
    assert set(Path("/dev/shm").glob("*allstep*")) == shared_memory
    assert len(list((job.out / "checkpoints").glob("*step*"))) <= 3
