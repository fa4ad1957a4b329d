"""Whole jobs on several ranks reach the weights that one plain PyTorch process reaches."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from trainer.jobs import Job, largest_difference, read_csv, save_arrays, write_arrays

torch.set_num_threads(1)
SEED = 5
BASE = {
    "model.init": "start.safetensors",
    "train.dtype": "float64",
    "train.seed": SEED,
    "train.epochs": 3,
    # Shares are uneven, and the last batch of each epoch has 1 of the 43 samples.
    "train.batch_size": 7,
    "distributed.bucket_mb": 1e-4,
}


class Mlp(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x)


def cnn(batch_norm):
    layers = OrderedDict()
    for i, (channels, wider) in enumerate([(3, 32), (32, 64)], start=1):
        layers[f"conv{i}"] = nn.Conv2d(channels, wider, 3, padding=1)
        layers[f"bn{i}"] = nn.BatchNorm2d(wider) if batch_norm else nn.Identity()
        layers[f"pool{i}"] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(64 * 2 * 1, 128))
    layers.update(bn3=nn.BatchNorm1d(128) if batch_norm else nn.Identity())
    layers.update(relu=nn.ReLU(), fc2=nn.Linear(128, 3))
    return nn.Sequential(layers)


def start(folder, make, dtype=torch.float64):
    torch.manual_seed(0)
    model = make().to(dtype)
    save_file(model.state_dict(), folder / "start.safetensors")
    return model


def tensors(arrays, part, dtype=torch.float64):
    return torch.tensor(arrays[f"{part}_x"], dtype=dtype), torch.tensor(arrays[f"{part}_y"])


def fit(model, optimizer, x, y, loss=F.cross_entropy, rate=None, clip=None, merge_last=False):
    """Returns each epoch's mean training loss."""
    step, losses = 0, []
    for epoch in range(3):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(SEED + epoch))
        losses.append(0)
        for batch in order.split([7] * 5 + [8] if merge_last else 7):
            for group in optimizer.param_groups:
                group["lr"] = rate(step) if rate else group["lr"]
            optimizer.zero_grad()
            mean = loss(model(x[batch]), y[batch])
            mean.backward()
            if clip:
                assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip or step > 0
            optimizer.step()
            step += 1
            losses[-1] += mean.item() * len(batch) / len(x)
    model.eval()
    return losses


def assert_reaches(job, model, tolerance=1e-9):
    assert largest_difference(job.weights(), model.state_dict()) < tolerance


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_adamw_weights_and_metrics(tmp_path, ranks):
    arrays = save_arrays(tmp_path / "data")
    model = start(tmp_path, lambda: Mlp(6, 11, 5, 3))
    losses = fit(model, torch.optim.AdamW(model.parameters(), 0.02), *tensors(arrays, "train"))
    job = Job(tmp_path, {**BASE, "model.hidden": [11, 5], "optimizer.lr": 0.02})
    job.train(ranks=ranks)

    assert_reaches(job, model)
    assert [record["loss"] for record in job.records("train")] == pytest.approx(losses, abs=1e-9)
    assert [record["samples"] for record in job.records()] == [43, 17] * 3
    x, y = tensors(arrays, "test")
    last = job.records()[-1]
    del last["f1"], last["auc"]  # test_scores.py has their references.
    assert last == {
        "event": "eval",
        "epoch": 3,
        "step": 21,
        "samples": 17,
        "loss": pytest.approx(F.cross_entropy(model(x), y).item(), abs=1e-9),
        "accuracy": pytest.approx((model(x).argmax(1) == y).double().mean().item(), abs=1e-12),
    }


def test_uneven_shares(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    model = start(tmp_path, lambda: Mlp(6, 11, 3))
    fit(model, torch.optim.AdamW(model.parameters(), 0.02), *tensors(arrays, "train"))
    keys = {"distributed.shares": [3, 0, 1], "distributed.balance": True, "data.threads": 2}
    job = Job(tmp_path, {**BASE, **keys, "model.hidden": [11], "optimizer.lr": 0.02})
    assert "distributed.shares needs a number for each of the 2 ranks" in job.refusal("train")
    job.train("train.accumulate=2", ranks=3)
    assert_reaches(job, model)
    assert [record["samples"] for record in job.records()] == [43, 17] * 3


@pytest.mark.parametrize(("ranks", "shard"), [(2, True), (5, False)])
def test_sgd_in_float32_on_bytes_with_accumulation(tmp_path, ranks, shard):
    arrays = save_arrays(tmp_path / "data")
    for name in ("train_x", "test_x"):
        arrays[name] = (arrays[name] * 40 + 128).clip(0, 255).astype("u1")
    write_arrays(tmp_path / "data", arrays)
    model = start(tmp_path, lambda: Mlp(6, 11, 3), torch.float32)
    x, y = tensors(arrays, "train", torch.float32)
    fit(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), x / 255, y)
    keys = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0.9}
    keys |= {"train.dtype": "float32", "train.accumulate": 3, "distributed.shard": shard}
    job = Job(tmp_path, {**BASE, **keys, "model.hidden": [11]})
    job.train(ranks=ranks)
    assert_reaches(job, model, 1e-5)


def test_a_whole_recipe(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    model = start(tmp_path, lambda: Mlp(6, 11, 5, 3))
    model.layers[0].requires_grad_(False)
    groups = [
        {"params": [layer.weight for layer in model.layers[1:]], "weight_decay": 0.3},
        {"params": [layer.bias for layer in model.layers[1:]], "weight_decay": 0},
    ]

    def rate(step):
        cosine = 0.01 + 0.02 * (1 + math.cos(math.pi * (step - 4) / 17))
        return 0.05 * (step + 1) / 4 if step < 4 else cosine

    x, y = tensors(arrays, "train")
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-6)
    fit(model, optimizer, (x - 0.5) / 2, y, smoothed, rate, clip=0.05)
    keys = {
        "model.hidden": [11, 5],
        "model.freeze": ["layers.0"],
        "data.mean": 0.5,
        "data.std": 2,
        "data.threads": 2,
        "train.clip_norm": 0.05,
        "train.label_smoothing": 0.1,
        "optimizer.lr": 0.05,
        "optimizer.betas": [0.8, 0.9],
        "optimizer.eps": 1e-6,
        "optimizer.weight_decay": 0.3,
        "optimizer.decay_norms_and_biases": False,
        "schedule.name": "cosine",
        "schedule.warmup_steps": 4,
        "schedule.min_lr": 0.01,
    }
    job = Job(tmp_path, {**BASE, **keys})
    job.train(ranks=3)
    assert_reaches(job, model)


@pytest.mark.parametrize(("batch_norm", "ranks"), [(False, 2), (True, 3), (True, 8)])
def test_cnn(tmp_path, batch_norm, ranks):
    arrays = save_arrays(tmp_path / "data", shape=(3, 9, 6))
    model = start(tmp_path, lambda: cnn(batch_norm))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.5, weight_decay=0.1, nesterov=True)
    fit(model, optimizer, *tensors(arrays, "train"), merge_last=batch_norm)
    keys = {"optimizer.name": "sgd", "optimizer.lr": 0.01, "optimizer.momentum": 0.5}
    keys |= {"optimizer.nesterov": True, "optimizer.weight_decay": 0.1, "model.name": "cnn"}
    job = Job(tmp_path, {**BASE, **keys, "model.batch_norm": batch_norm})
    job.train(ranks=ranks)
    assert_reaches(job, model)


def test_regression_on_arrays_as_numpy_writes_them(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    for part in ("train", "test"):
        arrays[f"{part}_y"] = arrays[f"{part}_x"][:, :2].astype("f8") ** 2
    write_arrays(tmp_path / "data", {k: np.asfortranarray(v, ">f8") for k, v in arrays.items()})
    model = start(tmp_path, lambda: Mlp(6, 11, 2))
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.1)
    fit(
        model,
        optimizer,
        *tensors(arrays, "train"),
        F.mse_loss,
        lambda step: 0.02 / 2 ** (step // 7),
    )
    keys = {"model.hidden": [11], "data.target": "value", "optimizer.name": "adam"}
    keys |= {"optimizer.lr": 0.02, "optimizer.weight_decay": 0.1, "schedule.name": "step"}
    job = Job(tmp_path, {**BASE, **keys, "schedule.every_epochs": 1, "schedule.gamma": 0.5})
    job.train(ranks=3)
    assert_reaches(job, model)

    x, y = tensors(arrays, "test")
    assert job.records()[-1]["mae"] == pytest.approx(F.l1_loss(model(x), y).item(), abs=1e-9)
    job.run("predict")
    rows = [[row["value_0"], row["value_1"]] for row in read_csv(job.out / "predictions.csv")]
    assert np.array(rows, float) == pytest.approx(model(x).detach().numpy(), abs=1e-9)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_a_step_in_mixed_precision(tmp_path, precision, dtype):
    x, y = tensors(save_arrays(tmp_path / "data"), "train", torch.float32)
    model = start(tmp_path, lambda: Mlp(6, 11, 3), torch.float32)
    full = F.cross_entropy(model(x), y).item()
    with torch.autocast("cpu", dtype):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    torch.optim.SGD(model.parameters(), 1).step()
    keys = {"train.dtype": "float32", "train.precision": precision, "train.batch_size": 43}
    keys |= {"train.epochs": 1, "optimizer.name": "sgd", "optimizer.lr": 1}
    job = Job(tmp_path, {**BASE, **keys, "model.hidden": [11]})
    job.train()
    # Each rank rounds its own part of the gradient.
    assert_reaches(job, model, norm * torch.finfo(dtype).eps)
    assert abs(job.records()[0]["loss"] - loss.item()) < abs(full - loss.item()) / 4
