"""eval and predict go by the job that trained the weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from trainer.jobs import Job, probe_job, write_arrays

FIRST_RELEASE = Path(__file__).parent / "fixtures/first-release"
SCALED = "data.mean=50", "data.std=10", "train.seed=3"


def evaluation(job, *arguments):
    output = job.run("eval", *arguments, ranks=1)
    return json.loads(output.stdout)["loss"], output.stderr


@pytest.fixture
def job(tmp_path):
    x = np.random.default_rng(0).normal(50, 10, (200, 1500))
    write_arrays(tmp_path / "data", {"train_x": x, "train_y": x[:, 0] > 50})
    return Job(tmp_path, {"model.hidden": [4], "data.validation": 0.2})


def test_keys_that_are_left_out_are_filled_in_and_contradictions_refused(job, tmp_path):
    job.config.write_text(job.config.read_text() + f"data.std = {[10.125] * 1500}\n")
    job.train("data.mean=50", "train.seed=3", "model.batch_norm=true")
    trained = pytest.approx(job.records()[-1]["loss"], abs=1e-6)
    assert evaluation(job) == (trained, "")
    (checkpoint,) = job.out.glob("checkpoints/step-*")
    assert evaluation(job, "--weights", checkpoint, "output.dir=elsewhere") == (trained, "")
    shutil.rmtree(job.out / "checkpoints")
    assert evaluation(job, "data.mean=50.0", "data.shuffle=false") == (trained, "")

    for command, change, said in (
        ("eval", "train.seed=4", "train.seed is 4, but the weights were trained with 3"),
        ("predict", "data.mean=", "data.mean is [], but the weights were trained with [50"),
    ):
        assert said in job.refusal(command, change, ranks=1)
    assert evaluation(job, "--as-configured", "model.batch_norm=true")[0] != trained

    np.save(tmp_path / "data/train_y.npy", np.arange(200) % 2)
    assert "the weights were trained on 200 samples" in evaluation(job)[1]


def test_the_keys_of_a_task_are_kept_too(tmp_path):
    job = probe_job(tmp_path)
    job.train("task.scale=3", ranks=1)
    assert evaluation(job)[0] == pytest.approx(job.records()[-1]["loss"])
    assert "task.scale is 2, but the weights" in job.refusal("eval", "task.scale=2", ranks=1)


def test_a_folder_of_the_first_release_is_evaluated_as_trained_and_extended(tmp_path):
    """The fixture is what that release left of this job, trained with SCALED on 2 ranks."""
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True)
    job = Job(tmp_path, {"model.hidden": [4], "data.validation": 0.2, "output.tensorboard": False})
    assert evaluation(job) == (pytest.approx(job.records()[-1]["loss"], abs=1e-6), "")
    assert "data.std is [1" in job.refusal("eval", "data.std=1", ranks=1)
    assert "extending the job from step 1" in job.train(*SCALED, "train.epochs=2").stdout
    assert evaluation(job)[0] == pytest.approx(job.records()[-1]["loss"], abs=1e-6)
