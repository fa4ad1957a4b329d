"""A command deletes or replaces only what allstep wrote for the job, and never its input."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.programs import started
from trainer.jobs import Job, probe_job, read_csv, save_arrays

ALONE = {"ranks": 1}


@pytest.fixture
def job(tmp_path):
    """It has finished, with the checkpoints of steps 4 and 6."""
    save_arrays(tmp_path / "data")
    keys = {"model.hidden": [4], "train.max_steps": 6, "checkpoint.every_steps": 2}
    job = Job(tmp_path, {**keys, "train.batch_size": 4, "eval.every_steps": 1e9})
    job.train(**ALONE)
    return job


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_linked_checkpoints_are_resumed_and_their_targets_never_touched(job, tmp_path):
    (archive := tmp_path / "archive").mkdir()
    for folder in sorted(job.out.glob("checkpoints/step-*")):
        folder.symlink_to(folder.rename(archive / folder.name))
    kept = contents(archive)
    archive.rename(tmp_path / "unmounted")
    assert "which is not there" in job.refusal("train", "train.max_steps=12", **ALONE)
    (tmp_path / "unmounted").rename(archive)

    assert "from step 6" in job.train("train.max_steps=12").stdout
    assert len(list(job.out.glob("checkpoints/step-*"))) == 4
    assert "from step" not in job.train("--restart", **ALONE).stdout
    assert len(list(job.out.glob("checkpoints/*.retired"))) == 2
    assert contents(archive) == kept


def test_a_finished_model_without_checkpoints_is_replaced_only_by_a_restart(job):
    shutil.rmtree(job.out / "checkpoints")
    before = contents(job.out)
    for changes in ((), ("model.hidden=[2]",)):
        assert "is a finished model" in job.refusal("train", *changes)
    assert before.items() <= contents(job.out).items()
    job.train("--restart", "model.hidden=[2]", **ALONE)
    assert len(job.weights()["layers.0.bias"]) == 2 and not list(job.out.glob("*.damaged"))


def test_another_programs_folder_is_not_taken_for_a_jobs(job):
    other = job.twin("other")
    (other.out / "checkpoints").mkdir(parents=True)
    for name in ("model.safetensors", "trace.json"):
        (other.out / name).write_text("theirs")
        assert "is not from an allstep job" in other.refusal("train", "--restart", "--trace")
        (other.out / name).unlink()


def test_a_damaged_model_is_kept_aside_and_written_again(job):
    sound = contents(job.out)
    model = job.model_bytes()
    flipped = model[:-1] + bytes([model[-1] ^ 1])
    for kept, damaged in ((".damaged", model[:-9]), (".damaged_", flipped)):
        (job.out / "model.safetensors").write_bytes(damaged)
        assert f"model.safetensors{kept}" in job.train().stderr
        assert (job.out / f"model.safetensors{kept}").read_bytes() == damaged
        assert job.model_bytes() == model
    for name in ("model.json", "model.job.toml"):
        (job.out / name).write_text("[cut")
        assert name in job.train(**ALONE).stderr
    assert sound.items() <= contents(job.out).items()
    assert job.train(**ALONE).stderr == ""

    (job.out / "model.safetensors").write_bytes(flipped)
    job.train("--restart", **ALONE)
    assert (job.out / "model.safetensors.damaged__").read_bytes() == flipped


def test_training_never_replaces_its_inputs(job, tmp_path):
    latest = max(job.out.glob("checkpoints/step-*"))
    (tmp_path / "link").symlink_to(latest)
    before = contents(job.out)
    for init in (job.out, job.out / "model.safetensors", latest, tmp_path / "link"):
        message = job.refusal("train", "--restart", f"model.init={init}", **ALONE)
        assert "model.init is" in message and "that this job would replace" in message
    job.config = job.out / "model.job.toml"
    assert "the config is" in job.refusal("train", "--restart", **ALONE)
    assert contents(job.out) == before


def test_predictions_replace_only_predictions_and_named_tables(job, tmp_path):
    (latest,) = job.out.glob("checkpoints/step-*6/rank-0.safetensors")
    (job.out / "predictions.csv").write_text("id,label\n")
    before = contents(job.out)
    for file in (job.out / "metrics.jsonl", job.out / "model.safetensors", latest):
        assert "would replace" in job.refusal("predict", "--output", file, **ALONE)
    assert "holds something else" in job.refusal("predict", **ALONE)
    assert contents(job.out) == before

    (theirs := tmp_path / "raw.safetensors.partial").write_text("a download")
    for _ in range(2):
        job.run("predict", "--output", tmp_path / "raw.safetensors", **ALONE)
    assert len(load_file(tmp_path / "raw.safetensors")["input"]) == 17
    assert theirs.read_text() == "a download"
    job.run("predict", "--output", job.out / "predictions.csv", **ALONE)
    job.run("predict", **ALONE)
    assert len(read_csv(job.out / "predictions.csv")) == 17


def test_two_predictions_into_one_file_do_not_mix(job, tmp_path):
    def predict(name, rows, fill):
        np.save(tmp_path / name, np.full((rows, 6), fill, "f4"))
        return started(
            *job.words("predict", 1, ["--input", tmp_path / name, "train.batch_size=500"])
        )

    with predict("a.npy", 9000, 1) as first, predict("b.npy", 6000, -1) as second:
        assert (first.wait(timeout=90), second.wait(timeout=90)) == (0, 0)
    rows = read_csv(job.out / "predictions.csv")
    assert len(rows) in (9000, 6000) and len({row["probability"][:6] for row in rows}) == 1
    assert not list(job.out.glob("*partial*"))


def test_a_cpp_task_must_open_its_input_and_predictions_spare_it(tmp_path):
    job = probe_job(tmp_path)
    job.train(**ALONE)
    (rows := tmp_path / "new/deep/rows.csv").parent.mkdir(parents=True)
    rows.write_text('"input","output"\n')
    given = "--input", tmp_path / "new"
    for command in ("eval", "predict"):
        assert "the task never opens --input" in job.refusal(command, *given)
    assert "does not exist" in job.refusal("eval", "--input", "absent", **ALONE)

    reading = *given, "--as-configured", "task.opens=deep/rows.csv"
    for _ in range(2):
        job.run("predict", *reading, "--output", rows.with_name("found.csv"))
    assert "is a part of --input" in job.refusal("predict", *reading, "--output", rows, **ALONE)
