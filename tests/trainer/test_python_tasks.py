"""A Python Task in task.program."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from trainer.jobs import Job, largest_difference, wait_for

STOPPED = 75


@pytest.fixture
def job(tmp_path):
    shutil.copy(Path(__file__).with_name("user_task.py"), tmp_path / "task.py")
    keys = dict.fromkeys(("model.name", "data.format", "data.path"))
    keys |= {"task.program": "task.py", "task.sizes.hidden": 4, "data.threads": 2}
    keys |= {"train.dtype": "float64", "train.batch_size": 6, "optimizer.name": "sgd"}
    return Job(tmp_path, {**keys, "output.log_every": 4})


def test_ranks_and_workers_equal_one_process_through_a_stop(job):
    """Rank 0 has no share of any batch."""
    with job.start("train.max_steps=1e9", "distributed.shares=0,1,2", ranks=3) as running:
        wait_for(lambda: running.poll() is not None or job.logged_step() >= 12, "step 12")
        running.terminate()
        errors = running.communicate(timeout=60)[1]
        assert running.returncode == STOPPED, errors
    assert "train-5 is None" in errors and "Traceback" not in errors
    wait_for(lambda: not job.processes(), "the loader processes to end")
    saved = max(job.out.glob("checkpoints/step-*"))
    step = int(saved.name[5:])
    alone = job.twin("alone", {"data.threads": 0, "task.program": "task.py:Fitting"})
    alone.train(f"train.max_steps={step}", ranks=1)

    tensors = {k: v for file in saved.glob("*.safetensors") for k, v in load_file(file).items()}
    weights = {k[6:]: tensor for k, tensor in tensors.items() if k.startswith("model/")}
    assert largest_difference(alone.weights(), weights) < 1e-9
    assert (alone.out / "note.txt").read_text() == "saved"
    for record, expected in zip(job.records()[:5], alone.records()[:5], strict=True):
        assert record["samples"] == {"train": 22, "eval": 10}[record.pop("event")]
        assert record["loss"] == pytest.approx(record["rows"] + record["first"])
        assert record == pytest.approx({k: v for k, v in expected.items() if k != "event"})
    assert {"f1", "auc"} < job.records("eval")[0].keys()
    assert len({record["size"] for record in job.records("train")}) == len(job.records("train"))

    assert "never reads context.input" in alone.refusal("predict", "--input", saved, ranks=1)
    alone.run("predict", "--output", job.out / "found.jsonl", ranks=1)
    rows = [*map(json.loads, (job.out / "found.jsonl").read_text().splitlines())]
    assert [(row["input"], row["sum"] // 2, row["parts"]) for row in rows] == [
        (f"test-{index}", index, {"row": [index, index]}) for index in range(10)
    ]


def test_a_workers_traceback_is_shown_once(job):
    message = job.refusal("train", "task.fault=raise")
    assert message.count("Traceback") == message.count("OSError: cannot read") == 1, message
    assert 'task.py", line' in message


def test_a_worker_that_ends_is_named(job):
    message = job.run("check", "task.fault=exit", expect=1).stderr
    assert "a loader process died before the train samples [0, 1," in message


DIFFERING_TASK = """
import os, random, torch, allstep

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ["RANK"]), 48, 2))

class Mine(allstep.Task):
    def build_model(self):
        return torch.nn.Linear(1, 1)
    def dataset(self, split):
        shuffled = random.Random(os.environ["RANK"]).sample(range(24), 24)
        return DATA if split == "train" else None
    def compute(self, batch):
        return self.model(batch[:, None].to(self.model.weight)).mean()
"""


@pytest.mark.parametrize("data", ["Stream()", "shuffled"])
def test_data_that_differs_between_ranks_is_refused(job, tmp_path, data):
    (tmp_path / "task.py").write_text(DIFFERING_TASK.replace("DATA", data))
    message = job.twin("differing", {"task.sizes.hidden": None}).run("train", expect=1).stderr
    assert "the task's train data" in message and "different data" in message


@pytest.fixture
def unweighted(tmp_path):
    shutil.copy(Path(__file__).with_name("unweighted_task.py"), tmp_path / "task.py")
    keys = dict.fromkeys(("model.name", "data.format", "data.path"))
    keys |= {"task.program": "task.py", "data.threads": 0, "train.max_steps": 4}
    return Job(tmp_path, {**keys, "train.dtype": "float64", "train.batch_size": 12})


@pytest.mark.parametrize("form", ["terms", "opaque"])
def test_a_task_without_weights_accumulates_like_one_process(unweighted, form):
    unweighted.train(f"task.form={form}", "train.accumulate=2", ranks=2)
    alone = unweighted.twin("alone")
    alone.train(f"task.form={form}", ranks=1)
    weights, expected = unweighted.weights(), alone.weights()
    assert (weights.pop("forwards"), expected.pop("forwards")) == (8, 4)
    assert largest_difference(weights, expected) < 1e-9
    losses = [[record["loss"] for record in it.records("train")] for it in (unweighted, alone)]
    assert losses[0] and losses[0] == pytest.approx(losses[1], abs=1e-9)


def test_a_task_whose_loss_depends_on_the_split_is_refused(unweighted):
    message = unweighted.run("train", "task.form=root", ranks=2, expect=1).stderr
    assert "depends on the split" in message and "Sqrt(MseLoss(mean of 6))" in message
