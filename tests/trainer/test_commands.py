"""The commands and reports, as a user meets them."""

import json
import os
import pty
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.programs import ALLSTEP, BIN, SOURCE, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainer.jobs import Job, largest_difference, read_csv, save_arrays, write_arrays

SMALL = {"model.hidden": [8], "train.batch_size": 7, "optimizer.lr": 0.02}


@pytest.fixture
def job(tmp_path):
    save_arrays(tmp_path / "data")
    return Job(tmp_path, SMALL)


def test_from_nothing_to_predictions(tmp_path):
    folder = tmp_path / "mes données"
    arrays = save_arrays(folder / "data")
    run(ALLSTEP, "init", "--kind", "npy", cwd=folder)
    assert "exists already" in run(ALLSTEP, "init", cwd=folder, expect=2).stderr
    resolved = run(ALLSTEP, "check", "job.toml", cwd=folder).stdout
    assert "allstep init [TABLE] [CONFIG]" in run(ALLSTEP, "init", "--help").stdout
    assert (
        "# 39 training samples, 4 for validation, 17 for testing" in resolved
        and not (folder / "runs").exists()
    )

    # What check prints is itself a config.
    config = tmp_path / "resolved.toml"
    config.write_text(resolved)
    run(ALLSTEP, "train", config)
    out = folder / "runs/job"
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    again = json.loads(run(ALLSTEP, "eval", config, "-n", 3).stdout)
    assert (again["samples"], again["loss"]) == (17, pytest.approx(last["loss"], abs=1e-6))

    np.save(tmp_path / "new.npy", arrays["test_x"])
    for ranks, batch in ((1, 128), (3, 2)):
        run(
            ALLSTEP,
            "predict",
            config,
            "-n",
            ranks,
            "--input",
            tmp_path / "new.npy",
            "--set",
            f"train.batch_size={batch}",
        )
        rows = read_csv(out / "predictions.csv")
        assert [int(row["input"]) for row in rows] == list(range(17))
        hits = np.array([int(row["class"]) for row in rows]) == arrays["test_y"]
        assert hits.mean() == pytest.approx(last["accuracy"]) and hits.mean() > 0.7


def test_every_numeric_dtype_gives_the_same_job(job, tmp_path):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 2, (20, 2, 3)), random.integers(0, 2, (20, 1))
    save_arrays(tmp_path / "data", classes=2)
    job.train(ranks=1)
    results = set()
    for x_type, y_type in [
        ("f4", "i8"),
        (">f2", "?"),
        ("?", ">u2"),
        ("i1", "f4"),
        ("g", ">i4"),
        (">u8", "u1"),
    ]:
        write_arrays(
            tmp_path / "other", {"test_x": np.asfortranarray(x, x_type), "test_y": y.astype(y_type)}
        )
        results.add(job.run("eval", "--input", tmp_path / "other", ranks=1).stdout)
    assert len(results) == 1 and '"samples": 20' in results.pop()


def test_a_problem_gets_one_message_before_anything_is_written(job, tmp_path):
    assert "unknown key train.epohcs; the nearest is train.epochs" in job.refusal(
        "train", "train.epohcs=1", ranks=3
    )
    assert "train_y.npy: sample" in job.refusal("train", "data.classes=2", ranks=3)
    assert "the nearest is layers" in job.refusal("train", "model.freeze=layer", ranks=1)
    assert "must be one of loss, accuracy" in job.refusal("train", "eval.metric=acc", ranks=1)
    assert "train the job to its end" in job.refusal("predict", ranks=1)
    weights = tmp_path / "other.safetensors"
    save_file({"layer.0.weight": np.zeros((8, 6), "f4")}, weights)
    assert "has no layers.0.weight; the nearest that it has is layer.0.weight" in job.refusal(
        "train", f"model.init={weights}"
    )
    assert "is a folder, but no checkpoint" in job.refusal("train", f"model.init={tmp_path}")
    assert not job.out.exists()


def test_batch_norm_needs_two_samples(job):
    job = job.twin("normed", {"model.batch_norm": True, "train.max_steps": 1})
    assert "must be at least 2" in job.refusal("train", "train.batch_size=1")
    assert job.train("train.batch_size=3").stderr == ""
    local = "train.sync_batch_norm=false", "--restart"
    assert job.train("train.batch_size=3", *local).stderr.count("micro-batches of one sample") == 1
    assert job.train("train.batch_size=4", *local).stderr == ""


def test_one_message_under_a_launcher_that_does_not_merge_them(job):
    worker = (BIN / "allstep-train", job.config, "--set", "train.epohcs=1")
    output = run(ALLSTEP, "run", "-n", 3, *worker, expect=2)
    # The launcher's report, which quotes the first rank to end, is indented.
    unquoted = [line for line in output.stderr.splitlines() if not line.startswith(" ")]
    assert sum("unknown key" in line for line in unquoted) == 1


def test_divergence_stops_the_job_or_skips_steps(job):
    assert "is not finite" in job.refusal("train", "optimizer.lr=1e30", "optimizer.name=sgd")
    output = job.train("optimizer.lr=1e30", "optimizer.name=sgd", "train.non_finite=skip")
    assert "left out 6 steps" in output.stderr
    assert all(np.isfinite(tensor).all() for tensor in job.weights().values())


def test_early_stopping_ends_with_the_best_weights(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    write_arrays(
        tmp_path / "data", {"val_x": arrays["test_x"], "val_y": np.roll(arrays["test_y"], 1)}
    )
    job = Job(
        tmp_path,
        {
            **SMALL,
            "train.epochs": 50,
            "eval.every_steps": 3,
            "eval.patience": 4,
            "checkpoint.keep": 1,
        },
    )
    assert "stopping early" in job.train().stdout
    evaluations = job.records("eval")
    best = min(evaluations, key=lambda record: record["loss"])
    assert best == evaluations[-5] and job.records()[-1]["event"] == "test"
    short = job.twin("short", {"eval.patience": None, "train.max_steps": best["step"]})
    short.train()
    assert job.model_bytes() == short.model_bytes()
    assert job.records()[-1]["loss"] == short.records()[-1]["loss"]
    assert "Raise eval.patience" in job.train().stdout


def test_tensorboard_reads_the_metrics_of_an_extended_job(job):
    job.train("train.epochs=2")
    job.train("train.epochs=3")
    events = EventAccumulator(str(job.out / "tensorboard")).Reload()
    for event, name in (("train", "loss"), ("train", "lr"), ("eval", "accuracy")):
        scalars = [(scalar.step, scalar.value) for scalar in events.Scalars(f"{event}/{name}")]
        assert scalars == [(r["step"], pytest.approx(r[name])) for r in job.records(event)]
        assert len(scalars) == 3


@pytest.mark.parametrize("sharded", [True, False])
def test_trace_and_summary(job, sharded):
    output = job.train("--trace", *([] if sharded else ["distributed.shard=false"])).stdout
    assert re.search(
        r"7 steps in .* samples/s\nexposed to communication: .*; slowest: rank [01]", output
    )
    spans = [
        e for e in json.loads((job.out / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    for rank in (0, 1):
        names = {span["name"].split()[0] for span in spans if span["pid"] == rank}
        assert names >= {"data", "forward", "backward", "optimizer"}
        # By default the optimizer sums its slice from the peers' memory, and no bucket is sent.
        assert ("bucket" in names) != sharded


@pytest.mark.parametrize("evaluated", [True, False])
def test_each_epoch_has_a_line_with_its_training_loss(job, tmp_path, evaluated):
    for file in () if evaluated else (tmp_path / "data").glob("test_*"):
        file.unlink()
    output = job.train("train.epochs=2", "output.log_every=3").stdout
    lines = re.findall(r"epoch (\d), step \d+: train loss ([\d.]+)(; eval on)?", output)
    assert [(epoch, bool(rest)) for epoch, _, rest in lines] == [("1", evaluated), ("2", evaluated)]
    for epoch, loss, _ in lines:
        records = [r for r in job.records("train") if r["epoch"] == int(epoch)]
        assert float(loss) == pytest.approx(
            sum(r["loss"] * r["samples"] for r in records) / 43, rel=1e-3
        )


def test_a_model_too_large_for_memory_names_the_keys_to_lower(job):
    message = job.refusal("train", "model.hidden=[1048576, 1048576]")
    assert "too large for memory" in message and "Lower model.hidden" in message


def test_a_terminal_gets_a_live_bar(job):
    screen, terminal = pty.openpty()
    job.train(stdout=terminal, env={"TERM": "xterm"})
    shown = os.read(screen, 65536).decode()
    os.close(terminal)
    os.close(screen)
    assert re.search(r"\repoch 1/1  \[#*\.*\] 1/7  loss .* left", shown)


def test_a_custom_task_gets_exactness_resume_and_predictions(tmp_path):
    keys = {"model.name": None, "data.format": None, "data.path": None, "task.arms": 2}
    keys |= {"task.program": BIN / "examples/custom_task", "task.points": 201, "task.labelled": 0.3}
    keys |= {"train.batch_size": 10, "train.epochs": 3, "train.dtype": "float64"}
    job = Job(tmp_path, {**keys, "optimizer.lr": 0.01})
    # Many micro-batches have no labelled point, so the counts of the two losses differ widely.
    job.train("train.max_steps=30", "train.accumulate=2", ranks=3)
    assert "task.arms is 3" in job.refusal("train", "task.arms=3", ranks=1)
    assert "the nearest is task.points" in job.refusal("train", "task.pionts=3")
    job.train()
    alone = job.twin("alone")
    alone.train(ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9
    assert job.records()[-1]["loss"] == pytest.approx(alone.records()[-1]["loss"], abs=1e-9)
    job.run("predict")
    assert len(read_csv(job.out / "predictions.csv")) == 50


def test_the_custom_example_learns(tmp_path):
    config = shutil.copy(SOURCE / "examples/custom_task/job.toml", tmp_path)
    run(ALLSTEP, "train", config, "--set", f"task.program={BIN / 'examples/custom_task'}")
    last = (tmp_path / "runs/job/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["accuracy"] > 0.95
