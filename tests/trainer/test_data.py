"""Data as NumPy saves it, in real jobs. data_test.cpp and its neighbours have the many cases."""

import json

import numpy as np
from safetensors.numpy import load_file
from trainer.jobs import Job, save_arrays


def test_a_table_in_an_archive_is_scaled_by_its_training_part(tmp_path):
    random = np.random.default_rng(0)
    # Large enough for the ranks to share one unpacked copy.
    x = random.normal([5e4, 0, -3], [1e3, 1e-3, 0], (50_000, 3))
    y = (x[:, 1] > 0).astype("u1")
    new = x[:5] * 1.5
    np.savez_compressed(tmp_path / "table.npz", x_train=x, y_train=y, x_test=new, y_test=y[:5])
    keys = {"data.path": "table.npz", "data.mean": "auto", "data.std": "auto"}
    keys |= {"model.hidden": [], "train.dtype": "float64", "train.max_steps": 2}
    job = Job(tmp_path, keys)
    job.train(ranks=3)
    stored = json.loads((job.out / "model.json").read_text())
    spread = [*x.std(0)[:2], 1]
    np.testing.assert_allclose(stored["mean"], x.mean(0), rtol=1e-10)
    np.testing.assert_allclose(stored["std"], spread, rtol=1e-10)
    assert not (job.out / "unpacked").exists()

    (tmp_path / "table.npz").unlink()
    np.savez(tmp_path / "new.npz", new)
    output = tmp_path / "new.safetensors"
    job.run("predict", "--input", tmp_path / "new.npz", "--output", output, ranks=1)
    weights = job.weights()
    expected = (new - x.mean(0)) / spread @ weights["layers.0.weight"].T + weights["layers.0.bias"]
    np.testing.assert_allclose(load_file(output)["logits"], expected, atol=1e-9)


def test_a_file_that_is_cut_off_in_mid_run_is_named(tmp_path):
    save_arrays(tmp_path / "data", train=5000)
    job = Job(tmp_path, {"model.hidden": [], "train.epochs": 10**6, "output.log_every": 1})
    with job.start() as running:
        job.wait_for_step(3)
        (tmp_path / "data/train_x.npy").write_bytes(b"")
        _, message = running.communicate(timeout=120)
    assert running.returncode == 2, message
    assert message.count("train_x.npy was changed, cut off or lost") == 1, message
