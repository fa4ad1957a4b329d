"""F1, AUC, MAE and R² equal scikit-learn's on the predictions, on any number of ranks."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn import metrics
from trainer.jobs import Job, save_arrays, write_arrays

KEYS = {"model.hidden": 4, "train.dtype": "float64", "train.batch_size": 7}


def predictions(job):
    job.run("predict", "--output", job.out / "found.safetensors", ranks=1)
    return load_file(job.out / "found.safetensors")


def assert_figures(job, expected):
    """Of training on three ranks, and of an evaluation in which the first has no samples."""
    evaluated = json.loads(job.run("eval", "distributed.shares=0,1").stdout)
    for record in (job.records("eval")[-1], evaluated):
        assert {name: record[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("classes", [2, 5])
def test_classes_score_as_in_scikit_learn(tmp_path, classes):
    arrays = save_arrays(tmp_path / "data", classes=classes, test=40)
    labels = arrays["test_y"]
    arrays["test_x"][20:] = arrays["test_x"][:20]  # Ties, between the classes too.
    labels[labels == 4] = 0  # The model has a class that the test data lacks.
    write_arrays(tmp_path / "data", arrays)
    job = Job(tmp_path, KEYS)
    job.train(ranks=3)
    probabilities = softmax(predictions(job)["logits"].round(12), axis=1)
    scored = [1] if classes == 2 else range(4)
    areas = [metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in scored]
    average = "binary" if classes == 2 else "macro"
    f1 = metrics.f1_score(labels, probabilities.argmax(1), average=average)
    assert_figures(job, {"f1": f1, "auc": np.mean(areas)})


def test_values_score_as_in_scikit_learn_with_a_large_offset_too(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    for part in ("train", "test"):
        x = arrays[f"{part}_x"].astype("f8")
        arrays[f"{part}_y"] = np.stack([x[:, 0], x[:, 1] + 1e8, np.full(len(x), 0.5)], axis=1)
    write_arrays(tmp_path / "data", arrays)
    job = Job(tmp_path, {**KEYS, "data.target": "value"})
    job.train(ranks=3)
    found = predictions(job)
    pair = arrays["test_y"], np.stack([found[f"value_{i}"] for i in range(3)], axis=1)
    record = job.records("eval")[-1]
    assert record["mae"] == pytest.approx(metrics.mean_absolute_error(*pair), rel=1e-12)
    assert record["r2"] == pytest.approx(metrics.r2_score(*pair), rel=1e-7)


@pytest.mark.parametrize(("metric", "best"), [("auc", max), ("r2", max), ("mae", min)])
def test_a_figure_picks_the_best_weights_and_stops_early(tmp_path, metric, best):
    save_arrays(tmp_path / "data", shape=(2,), test=60)
    keys = {"eval.metric": metric, "eval.patience": 3, "eval.every_steps": 1, "train.epochs": 50}
    target = "value" if metric in ("r2", "mae") else "class"
    job = Job(tmp_path, {**KEYS, **keys, "data.target": target, "optimizer.lr": 0.1})
    assert f"no better {metric} in 3 evaluations" in job.train(ranks=1).stdout
    figures = [record[metric] for record in job.records("eval")]
    assert len(set(figures)) > 2 and figures.index(best(figures)) == len(figures) - 4
    assert json.loads(job.run("eval", ranks=1).stdout)[metric] == pytest.approx(best(figures))
    if metric == "r2":
        found = predictions(job)["value"]
        expected = metrics.r2_score(np.load(tmp_path / "data/test_y.npy"), found)
        assert best(figures) == pytest.approx(expected, abs=1e-9)


def test_auc_of_very_many_logits_is_left_out(tmp_path):
    save_arrays(tmp_path / "data", train=4, test=130)
    job = Job(tmp_path, {"model.hidden": 1, "data.classes": 2**17})
    job.train(ranks=1)
    assert "f1" in job.records("eval")[0] and "auc" not in job.records("eval")[0]


def test_a_language_model_keeps_no_logits(tmp_path):
    (tmp_path / "data").write_text("some text " * 20)
    keys = {"model.name": "gpt", "model.width": 4, "model.context": 8, "data.format": "text"}
    job = Job(tmp_path, {**keys, "data.validation": 0.2, "eval.metric": "auc"})
    assert 'must be one of loss, accuracy, not "auc"' in job.refusal("train", ranks=1)
