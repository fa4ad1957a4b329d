"""An output folder opens with allstep.load_model(), and with transformers if it is theirs."""

import copy
import shutil
from pathlib import Path

import allstep
import numpy as np
import pytest
import torch
import transformers
from allstep._trainer.export import export
from PIL import Image
from safetensors.torch import load_file
from trainer.jobs import Job, save_arrays, write_arrays

torch.set_num_threads(1)
HERE = Path(__file__).parent
TEXT = "Each rank holds a replica of the model, and reads its own share of every batch. "


def predicted(job, *arguments):
    file = job.config.with_name("found.safetensors")
    job.run("predict", "--output", file, *arguments, ranks=1)
    return load_file(file)


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({"model.hidden": [5, 4], "model.batch_norm": True, "data.mean": "auto"}, (2, 3)),
        ({"model.name": "cnn", "model.batch_norm": True, "data.mean": 0.3}, (9, 10)),
        ({"model.name": "resnet18", "data.mean": [0.1, 0.2, 0.3]}, (3, 33, 20)),
    ],
    ids=["mlp", "cnn", "resnet18"],
)
def test_a_built_in_model_takes_the_data_as_it_is_stored(tmp_path, keys, shape):
    arrays = save_arrays(tmp_path / "data", shape=shape, train=6, test=3)
    arrays |= {name: (arrays[name] * 20 + 128).astype("u1") for name in ("train_x", "test_x")}
    write_arrays(tmp_path / "data", arrays)
    shared = {"data.std": "auto", "model.dropout": 0.2, "train.dtype": "float64"}
    job = Job(tmp_path, {**keys, **shared, "optimizer.name": "sgd"})
    job.train(ranks=1)
    expected = predicted(job)["logits"]
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(job.out / "checkpoints")
    model = allstep.load_model(job.out.rename(tmp_path / "moved"))
    assert_close(copy.deepcopy(model)(arrays["test_x"]), expected)
    assert (
        model.network.state_dict().keys() == load_file(tmp_path / "moved/model.safetensors").keys()
    )
    with pytest.raises(allstep.InputError, match=r"takes a batch of samples of the shape"):
        model(torch.zeros(2, 7))
    shutil.rmtree(tmp_path / "moved")


def test_gpt(tmp_path):
    (tmp_path / "data").write_text(TEXT)
    (tmp_path / "prompt.txt").write_text(TEXT[:6])
    keys = {"model.name": "gpt", "model.width": 8, "model.heads": 2, "model.context": 8}
    job = Job(tmp_path, {**keys, "data.format": "text", "train.dtype": "float64"})
    job.train("optimizer.lr=0.1", ranks=1)
    expected = predicted(job, "--input", tmp_path / "prompt.txt")["logits"]
    assert_close(allstep.load_model(job.out)([list(TEXT[:6].encode())])[:, -1], expected)


def test_the_first_releases_folder(tmp_path):
    shutil.copytree(HERE / "fixtures/first-release", tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "out/model.safetensors")
    loaded = allstep.load_model(tmp_path / "out").network.state_dict()
    assert_close(dict(loaded), weights, 0)
    with pytest.raises(allstep.Error, match="name the output.dir of a job that has finished"):
        allstep.load_model(tmp_path)


def test_images_are_read_and_prepared_for_a_pipeline_as_in_training(tmp_path):
    random = np.random.default_rng(0)
    for name, size in {"ant/a.png": (30, 20), "bee/b.png": (20, 25)}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        Image.fromarray(random.integers(256, size=(*size, 3), dtype="u1")).save(
            tmp_path / "data" / name
        )
    keys = {"data.format": "images", "data.resize": 12, "data.crop": [10, 8], "data.flip": True}
    job = Job(tmp_path, {**keys, "model.name": "cnn", "data.mean": "auto", "data.std": 0.5})
    job.train(ranks=1)
    model = allstep.load_model(job.out)
    expected = predicted(job, "--input", tmp_path / "data")["logits"]
    assert model.classes == ["ant", "bee"]
    assert_close(model(model.read(tmp_path / "data")), expected, 1e-6)

    sizes = {"hidden_sizes": [4], "depths": [1], "embedding_size": 4}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).eval()
    resnet.save_pretrained(tmp_path / "exported")
    export(resnet, job.out, tmp_path / "exported")
    pipeline = transformers.pipeline("image-classification", tmp_path / "exported")
    file = tmp_path / "data/ant/a.png"
    prepared = pipeline.image_processor(Image.open(file), return_tensors="pt").pixel_values
    # That processor rounds the resized image to bytes.
    assert_close(prepared, (model.read(file) - model.mean) / model.std, 1 / 255 / 0.5)
    assert {row["label"] for row in pipeline(str(file))} == {"ant", "bee"}


def test_a_python_model_is_found_again_or_given(tmp_path):
    project = tmp_path / "project"
    arrays = save_arrays(project / "data", shape=(2, 3))
    shutil.copy(HERE / "user_models.py", project / "awkward.py")
    keys = {"model.name": None, "model.python": "awkward.py:Awkward", "model.arguments.classes": 3}
    keys |= {"train.dtype": "float64", "data.mean": [1, 2, 3], "eval.patience": 2}
    job = Job(project, {**keys, "train.epochs": 99, "optimizer.lr": 0.3})
    assert "taking the best weights" in job.train(ranks=1).stdout

    def loss_of(model):
        logits = model(arrays["test_x"])
        return torch.nn.functional.cross_entropy(logits, torch.tensor(arrays["test_y"])).item()

    best = pytest.approx(min(record["loss"] for record in job.records("eval")), abs=1e-9)
    model = allstep.load_model(job.out)
    assert loss_of(model) == best and model.network.first.weight is model.network.second.weight
    moved = project.rename(tmp_path / "moved")
    assert loss_of(allstep.load_model(moved / "out")) == best
    (moved / "awkward.py").unlink()
    with pytest.raises(allstep.InputError, match=r"call load_model\(folder, network\)"):
        allstep.load_model(moved / "out")
    assert loss_of(allstep.load_model(moved / "out", type(model.network)(3))) == best
    with pytest.raises(allstep.InputError, match="not the network that was trained"):
        allstep.load_model(moved / "out", torch.nn.Linear(2, 2))


def test_a_language_model_opens_with_its_tokenizer_and_tied_weights(tmp_path):
    (tmp_path / "data").write_text(TEXT * 3)
    shutil.copy(HERE / "user_models.py", tmp_path / "models.py")
    keys = {"model.name": None, "model.python": "models.py:gpt2", "data.format": "text"}
    keys |= {f"model.arguments.{k}": v for k, v in {"n_layer": 1, "n_embd": 4, "n_head": 1}.items()}
    keys |= {"data.tokenizer": "distilbert/distilgpt2", "data.sequence_length": 8}
    job = Job(tmp_path, {**keys, "data.validation": 0.2, "optimizer.lr": 0.1})
    job.train(ranks=1)

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        job.out, output_loading_info=True
    )
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    assert_close(model.state_dict(), load_file(job.out / "model.safetensors"), 0)
    pipeline = transformers.pipeline("text-generation", job.out)
    ids = pipeline.tokenizer("Each rank", return_tensors="pt").input_ids
    assert ids.tolist() == [[10871, 4279]] and pipeline.tokenizer.eos_token_id == 50256
    logits = allstep.load_model(job.out)(ids)
    assert_close(logits, model(ids).logits, 0)
    (answer,) = pipeline("Each rank", max_new_tokens=1, do_sample=False)
    assert answer["generated_text"] == "Each rank" + pipeline.tokenizer.decode(
        logits[0, -1].argmax()
    )

    (job.out / "notes.json").write_text("mine")
    other = ("model.python=", "model.name=gpt", "model.width=4", "data.tokenizer=")
    job.train("--restart", *other, ranks=1)
    assert {file.name for file in job.out.glob("*.json")} == {"model.json", "notes.json"}
