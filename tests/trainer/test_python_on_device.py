"""A Python model in the trainer ends on a device as it does on one CPU rank."""

from pathlib import Path

import pytest
from support.hardware import gpu_count, need_the_device, on_gpus
from trainer.jobs import Job, largest_difference, save_arrays


def test_it_trains_and_resumes(tmp_path):
    need_the_device()
    save_arrays(tmp_path / "data", shape=(2, 3))
    models = Path(__file__).with_name("user_models.py").read_text()
    (tmp_path / "net.py").write_text(f"{models}\nimport support.standin\n")
    keys = {"model.name": None, "model.python": "net.py:Awkward", "model.arguments.classes": 3}
    keys |= {"train.dtype": "float64", "train.batch_size": 7, "train.epochs": 2}
    keys |= {"train.sync_batch_norm": True, "train.clip_norm": 1, "optimizer.eps": 1e-4}
    job = Job(tmp_path, keys)
    ranks = min(gpu_count(), 2) if on_gpus() else 2
    job.train("train.epochs=1", ranks=ranks)
    assert "(nccl)" in job.train(ranks=ranks).stdout
    alone = job.twin("alone", {"train.device": "cpu"})
    alone.train(ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9
    assert job.records()[-1] == pytest.approx(alone.records()[-1], abs=1e-9)
