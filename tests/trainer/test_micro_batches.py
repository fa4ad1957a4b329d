"""train.micro_batch_size: a number, and "auto" as the default."""

import shutil
from pathlib import Path

import pytest
from trainer.jobs import Job, largest_difference, save_arrays


def assert_same(job, other):
    assert largest_difference(job.weights(), other.weights()) < 1e-9
    for record, expected in zip(job.records(), other.records(), strict=True):
        assert record.pop("event") == expected.pop("event")
        assert record == pytest.approx(expected, abs=1e-9)


def test_dropout_and_batch_norm_do_not_depend_on_the_ranks_of_a_resumed_job(tmp_path):
    save_arrays(tmp_path / "data")
    keys = {"model.hidden": [8], "model.dropout": 0.3, "model.batch_norm": True}
    keys |= {"train.dtype": "float64", "train.batch_size": 13, "train.micro_batch_size": 3}
    job = Job(tmp_path, {**keys, "optimizer.name": "sgd", "output.log_every": 4})
    alone = job.twin("alone")
    alone.train("train.epochs=3", ranks=1)
    job.train("distributed.balance=true", ranks=3)
    job.train("train.epochs=3", ranks=2)
    assert_same(job, alone)
    assert "cannot go with train.accumulate" in job.refusal("train", "train.accumulate=2")
    assert 'an integer or "auto"' in job.refusal("train", "train.micro_batch_size=most")


def test_a_job_outlives_failed_allocations_by_default(tmp_path):
    shutil.copy(Path(__file__).with_name("tight_task.py"), tmp_path / "task.py")
    keys = dict.fromkeys(("model.name", "data.format", "data.path"))
    keys |= {"task.program": "task.py", "data.threads": 0, "train.epochs": 2}
    job = Job(tmp_path, {**keys, "train.dtype": "float64", "train.batch_size": 24})
    alone = job.twin("alone")
    alone.train(ranks=1)
    errors = job.train("task.room=3", ranks=2).stderr
    assert errors.count("micro-batch size of 3") == errors.count("micro-batch size of 6") == 1
    assert_same(job, alone)
    message = job.twin("none").run("train", "task.room=0", ranks=1, expect=2).stderr
    assert "too little memory for a single sample" in message
