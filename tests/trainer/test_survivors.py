"""With --min-ranks a job goes on in the same processes, to what one undisturbed process gets."""

import contextlib
import os
import random
import re
import signal
import time

import pytest
from safetensors.numpy import load_file
from support.namespaces import cluster
from support.programs import started
from trainer.jobs import (
    Job,
    assert_same_records,
    largest_difference,
    probe_job,
    save_arrays,
    wait_for,
)

from trainer import chaos

ENDLESS = "train.max_steps=1e9"
STOPPED, TOO_FEW = 75, 69
ON_CPU = os.environ.get("ALLSTEP_DEVICE", "cpu") == "cpu"


@pytest.fixture
def job(tmp_path):
    """It has 50 steps an epoch, and saves only when it is stopped or has a best evaluation."""
    save_arrays(tmp_path / "data", shape=(2,), train=346)
    keys = {"model.hidden": [16, 8], "model.batch_norm": True, "train.sync_batch_norm": True}
    keys |= {"train.dtype": "float64", "train.batch_size": 7, "train.clip_norm": 1}
    keys |= {"optimizer.lr": 1e-4, "optimizer.eps": 1e-3, "schedule.warmup_steps": 20}
    return Job(tmp_path, {**keys, "checkpoint.every_steps": 1e9, "output.log_every": 4})


class Running:
    """The launchers of a job, whose output goes to one file."""

    def __init__(self, job, stack):
        self.job, self.stack, self.launchers = job, stack, []
        self.log = job.config.parent / "output.txt"

    def start(self, *arguments, ranks, host=None):
        words = self.job.words("train", ranks, arguments)
        log = self.stack.enter_context(self.log.open("a"))
        command = started(*(host.command(*words) if host else words), stdout=log, stderr=log)
        self.launchers.append(self.stack.enter_context(command))

    def wait_for(self, condition, what):
        def is_met():
            assert any(one.poll() is None for one in self.launchers), self.log.read_text()[-4000:]
            time.sleep(0.02)  # The ranks need the cores more.
            return condition()

        wait_for(is_met, what)

    def advance(self, steps=5):
        goal = self.job.logged_step() + steps
        self.wait_for(lambda: self.job.logged_step() >= goal, f"step {goal}")

    def sizes(self):
        return [int(size) for size in re.findall(r"(\d+) ranks? on ", self.log.read_text())]

    def stop(self):
        self.launchers[0].terminate()
        assert self.launchers[0].wait(timeout=60) == STOPPED, self.log.read_text()[-4000:]
        assert "resuming" not in self.log.read_text()


@pytest.fixture
def running(job):
    with contextlib.ExitStack() as stack:
        yield Running(job, stack)


def assert_stopped_like_one_process(job):
    """Returns the step, and how far the weights are from that process's."""
    last = max(manifest.parent for manifest in job.out.glob("checkpoints/step-*/manifest.json"))
    step = int(last.name.removeprefix("step-"))
    weights = {
        name.removeprefix("model/"): tensor
        for file in last.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if name.startswith("model/")
    }
    calm = job.twin("calm")
    calm.train(f"train.max_steps={step}", ranks=1, deadline=600)
    difference = largest_difference(weights, calm.weights())
    assert difference < 1e-9
    # A job's last step has lines of its own.
    assert_same_records(*([r for r in one.records() if r["step"] < step] for one in (job, calm)))
    return step, difference


def run_chaos(running, kills, ranks):
    """Kills workers that train, recover or start, but never the last two that train."""
    job, chance, killed = running.job, random.Random(11), 0
    while killed < kills:
        running.advance()
        wanted = chance.randint(3, ranks)
        running.wait_for(lambda: running.sizes()[-1] >= wanted, "ranks to join")  # noqa: B023
        time.sleep(chance.uniform(0, 0.1))
        workers = job.workers()
        for pid in chance.sample(workers, min(wanted - 2, kills - killed)):
            os.kill(pid, signal.SIGKILL)
            killed += 1
            time.sleep(chance.uniform(0, 0.03))
    running.advance()
    running.wait_for(lambda: running.sizes()[-1] == ranks, "ranks to join")
    running.advance()
    running.stop()
    step, difference = assert_stopped_like_one_process(job)
    sizes = running.sizes()
    joins = len(set(", ".join(re.findall("new: (.*)", running.log.read_text())).split(", ")))
    print(f"{kills} kills and {joins} joins in {step} steps, on {min(sizes)} to {max(sizes)} ranks")
    print(f"largest difference from one process: {difference:.1e}")
    assert "warning" not in running.log.read_text()


def test_chaos(running):
    """ALLSTEP_CHAOS_KILLS=200 gives the long form. A device's ranks are on two nodes."""
    kills = int(os.environ.get("ALLSTEP_CHAOS_KILLS", 6))
    flags = [ENDLESS, "--min-ranks", 2, "--max-restarts", kills]
    if ON_CPU:
        running.start(*flags, ranks=5)
        return run_chaos(running, kills, ranks=5)
    with cluster() as hosts:
        for host in hosts:
            meeting = ["--nnodes", 2, "--rdzv-endpoint", f"{hosts[0].address}:29400"]
            running.start(*flags, *meeting, ranks=2, host=host)
        run_chaos(running, kills, ranks=4)


@pytest.mark.parametrize("seed", [2, 11, 14])
def test_a_drawn_job_ends_well_or_can_be_resumed(tmp_path, seed):
    """Together the seeds have kills at both ends of a job, a stop, a freeze and edits."""
    chaos.check(chaos.draw(seed), tmp_path)


def test_a_joiner_gets_the_jobs_config_but_is_turned_away_for_other_data(job, running):
    running.start(ENDLESS, "--min-ranks", 1, "--max-restarts", 5, ranks=2)
    running.advance()
    job.config.write_text("this is no longer TOML")
    os.kill(job.workers()[0], signal.SIGKILL)
    running.wait_for(lambda: running.sizes() == [2, 1, 2], "a rank to join")
    chaos.edit(job, "data")
    os.kill(job.workers()[0], signal.SIGKILL)
    running.wait_for(lambda: "before it had joined" in running.log.read_text(), "the refusal")
    time.sleep(0.5)  # Another replacement would have started by now.
    running.advance()
    running.stop()
    text = running.log.read_text()
    assert re.search(r"rank 3 is turned away.*\n +the data is ", text)
    assert text.count("starts in the background") == 2 and running.sizes() == [2, 1, 2, 1]
    save_arrays(job.config.parent / "data", shape=(2,), train=346)
    assert_stopped_like_one_process(job)


def test_ranks_that_are_restarted_do_not_train_an_edited_config(job, running):
    running.start(ENDLESS, "--min-ranks", 1, "--max-restarts", 3, ranks=1)
    running.advance()
    chaos.edit(job, "config")
    os.kill(job.workers()[0], signal.SIGKILL)
    assert running.launchers[0].wait(timeout=60) != 0
    assert "optimizer.lr is 0.01, " in running.log.read_text()


def kill_first_rank(job):
    """It is the one that has the folder's lock open."""

    def holds_lock(pid):
        with contextlib.suppress(OSError):
            folder = f"/proc/{pid}/fd"
            return any("job.lock" in os.readlink(f"{folder}/{fd}") for fd in os.listdir(folder))

    (first,) = wait_for(lambda: list(filter(holds_lock, job.workers())), "rank 0")
    os.kill(first, signal.SIGKILL)


def test_after_a_loss_messages_call_a_rank_by_its_first_number(tmp_path):
    job = probe_job(tmp_path, {"task.folder": ".", "output.log_every": 1})
    with contextlib.ExitStack() as stack:
        running = Running(job, stack)
        running.start(ENDLESS, "--min-ranks", 1, ranks=3)
        running.advance()
        kill_first_rank(job)
        running.wait_for(lambda: running.sizes() == [3, 2], "the others to go on")
        (tmp_path / "0").touch()  # The task's load() throws, since this is no folder.
        assert running.launchers[0].wait(timeout=60) == 1
    text = running.log.read_text()
    assert re.search(r"allstep: rank [12]: filesystem error", text)
    assert re.search(r"rank 1 \(.*\) exited with code 1", text)


def test_the_first_ranks_duties_move_on_until_too_few_are_left(job, running):
    running.start(ENDLESS, "checkpoint.every_steps=2", "--min-ranks", 2, ranks=4)
    for _ in range(2):
        running.advance(12)
        kill_first_rank(job)
    running.advance(12)
    assert "another job is running" in job.refusal("train", ranks=1)
    kill_first_rank(job)
    assert running.launchers[0].wait(timeout=60) == TOO_FEW
    assert running.sizes() == [4, 3, 2]
    assert not list(job.out.glob("checkpoints/*.partial-*"))

    end = f"train.max_steps={job.logged_step() + 12}"
    assert "resuming" in job.train(end, "--min-ranks", 1).stdout
    calm = job.twin("calm")
    calm.train(end, ranks=1)
    assert largest_difference(job.weights(), calm.weights()) < 1e-9
    assert_same_records(job.records(), calm.records())
    assert "distributed.shard" in job.refusal("train", "distributed.shard=true", "--min-ranks", 1)
