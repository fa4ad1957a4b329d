"""What the trainer asks of a device, as the stand-in counts it."""

import json
import re

import numpy as np
import pytest
from trainer.jobs import Job, probe_job, save_arrays


def test_one_stream_serves_all_epochs_and_evaluations(tmp_path):
    job = probe_job(tmp_path, {"train.epochs": 3})
    output = job.train().stdout
    assert [record["streams_taken"] for record in job.records()] == [0] * 6
    assert re.search(r"30 steps in .*: [1-9].* samples/s\nexposed to communication: ", output)
    first = json.loads((job.out / "metrics.jsonl").read_text().splitlines()[0])
    assert first["samples_per_second"] > 0


@pytest.mark.parametrize("setting", ["train.non_finite=stop", "train.precision=fp16"])
def test_steps_between_log_lines_do_not_wait_for_the_device(tmp_path, setting):
    job = probe_job(tmp_path, {"train.batch_size": 2, "train.clip_norm": 1, "output.log_every": 10})
    job.train(setting)
    # The one wait that the second line's ten steps see is that of the first line.
    assert job.records("train")[1]["host_waited"] == pytest.approx(1 / 10)


def test_divergence_is_found_by_the_next_log_line(tmp_path):
    save_arrays(tmp_path / "data")
    keys = {"model.hidden": [8], "train.batch_size": 7, "optimizer.name": "sgd"}
    job = Job(tmp_path, {**keys, "optimizer.lr": 1e30, "checkpoint.every_steps": 3})
    assert "at step 3, the gradient of 2 recent steps is not finite" in job.refusal("train")
    assert not list(job.out.glob("checkpoints/step-*"))
    assert "left out 6 steps" in job.train("train.non_finite=skip").stderr
    assert all(np.isfinite(tensor).all() for tensor in job.weights().values())
