"""train.dtype = "bfloat16": half-size weights, with float32 ones behind them."""

import json

import numpy as np
import pytest
from trainer.jobs import Job, read_csv, save_arrays, write_arrays

KEYS = {"train.dtype": "bfloat16", "train.batch_size": 16, "model.hidden": [16]}


def stored_types(job):
    content = job.model_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return {name: entry.get("dtype") for name, entry in header.items()}


def test_updates_too_small_for_bfloat16_add_up(tmp_path):
    save_arrays(tmp_path / "data")
    # Adam moves a weight by about the rate. Above 1/32, bfloat16 would round that away.
    job = Job(
        tmp_path, {**KEYS, "optimizer.lr": 1e-4, "train.epochs": 100, "eval.every_steps": 300}
    )
    wide = job.twin("wide", {"train.dtype": "float32"})
    job.train()
    wide.train(ranks=1)
    first, last = (wide.records("train")[index]["loss"] for index in (0, -1))
    assert abs(job.records("train")[-1]["loss"] - last) < (first - last) / 20


@pytest.mark.parametrize("shard", [True, False])
def test_a_job_resumes_bit_for_bit_evaluates_and_predicts(tmp_path, shard):
    arrays = save_arrays(tmp_path / "data", shape=(3, 9, 6))
    keys = {"model.name": "cnn", "model.hidden": None, "model.batch_norm": True}
    keys |= {"train.sync_batch_norm": shard, "distributed.shard": shard, "train.epochs": 2}
    job = Job(tmp_path, {**KEYS, **keys})
    whole = job.twin("whole")
    whole.train()
    job.train("train.max_steps=3")
    job.train()
    assert job.model_bytes() == whole.model_bytes()
    types = stored_types(job)
    assert (types["conv1.weight"], types["bn1.running_var"]) == ("BF16", "F32")

    figures = json.loads(job.run("eval").stdout)
    assert figures["loss"] == pytest.approx(job.records()[-1]["loss"], abs=1e-6)
    job.run("predict")
    classes = [int(row["class"]) for row in read_csv(job.out / "predictions.csv")]
    assert np.mean(classes == arrays["test_y"]) == pytest.approx(figures["accuracy"])


def test_ending_with_the_best_weights_keeps_the_latest_float32_ones(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    write_arrays(tmp_path / "data", {"test_y": (arrays["test_y"] + 1) % 3})
    job = Job(tmp_path, {**KEYS, "optimizer.lr": 0.01, "train.epochs": 4})
    whole = job.twin("whole")
    whole.train()
    assert "taking the best weights" in job.train("eval.patience=1").stdout
    job.train()
    assert job.model_bytes() == whole.model_bytes()


@pytest.mark.parametrize("kind", ["value", "text"])
def test_regression_and_text_follow_float32(tmp_path, kind):
    arrays = save_arrays(tmp_path / "data")
    write_arrays(tmp_path / "data", {f"{p}_y": arrays[f"{p}_x"][:, 0] for p in ("train", "test")})
    (tmp_path / "text").write_text("the quick brown fox\n" * 20)
    text = {"model.name": "gpt", "model.hidden": None, "model.layers": 1, "model.width": 16}
    text |= {"model.context": 8, "data.format": "text", "data.path": "text"}
    job = Job(tmp_path, {**KEYS, **(text if kind == "text" else {"data.target": kind})})
    wide = job.twin("wide", {"train.dtype": "float32"})
    job.train()
    wide.train(ranks=1)
    # Two units in bfloat16's last place.
    assert job.records()[0]["loss"] == pytest.approx(wide.records()[0]["loss"], rel=2**-6)
