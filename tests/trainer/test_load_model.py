"""An output folder opens with allstep.load_model(), and with transformers if it is theirs."""

import copy
import runpy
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
from sklearn.metrics import f1_score, mean_absolute_error, r2_score, roc_auc_score
from trainer.jobs import Job, read_csv, save_arrays, write_arrays
from trainer.table_jobs import TableJob, run_forked, save_tokenizer, write_csv, write_jsonl

torch.set_num_threads(1)
HERE = Path(__file__).parent
TEXT = "Each rank holds a replica of the model, and reads its own share of every batch. "


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def forked_job(folder, keys):
    """Its ranks are forked from the test, and so need not import torch."""
    return TableJob(
        folder, {"data.format": "npy", "data.path": "data", "output.dir": "out", **keys}
    )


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
    job = Job(tmp_path, {**keys, "data.std": "auto", "model.dropout": 0.2, "optimizer.name": "sgd"})
    job.train(ranks=1)
    expected = predicted(job)["logits"]
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(job.out / "checkpoints")
    model = allstep.load_model(job.out.rename(tmp_path / "moved"))
    assert_close(copy.deepcopy(model)(arrays["test_x"]), expected, 1e-5)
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


def test_a_table_job_of_release_0_2_0_predicts_as_it_did_and_goes_on(tmp_path):
    shutil.copytree(HERE / "fixtures/table-0.2.0", tmp_path, dirs_exist_ok=True)
    expected = [float(row["value"]) for row in read_csv(tmp_path / "predicted.csv")]
    model = allstep.load_model(tmp_path / "out")
    assert model(model.read(tmp_path / "data.csv")).flatten().tolist() == pytest.approx(expected)
    said = run_forked(tmp_path / "job.toml", "--set", "train.epochs=2", ranks=3).stdout
    assert "extending the job from step 3" in said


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
    job = forked_job(project, {**keys, "train.epochs": 99, "optimizer.lr": 0.3})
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


def test_a_tables_model_and_figures_are_in_the_labels_units(tmp_path):
    rows = [{"size": n, "town": "ab"[n % 2], "price": 9000 + 70 * n} for n in range(12)]
    table = write_csv(tmp_path / "data.csv", rows)
    keys = {"data.label": "price", "data.target": "value", "data.test_path": "test.csv"}
    write_csv(tmp_path / "test.csv", rows[::2])
    job = TableJob(tmp_path, {**keys, "model.hidden": 4, "train.epochs": 9, "optimizer.lr": 0.1})
    job.train(ranks=2)
    model = allstep.load_model(job.out)
    values = model(model.read(table)).detach().flatten()
    assert_close(values, predicted(job, "--input", table)["value"])
    pair, record = ([row["price"] for row in rows[::2]], values[::2]), job.records("eval")[-1]
    assert record["mae"] == pytest.approx(mean_absolute_error(*pair))
    assert record["r2"] == pytest.approx(r2_score(*pair)) and record["r2"] > 0.5
    with pytest.warns(UserWarning, match="town"):
        model.read(write_csv(tmp_path / "new.csv", [{"town": "c", "size": 1}]))


def text_job(folder, model, auto_class, keys):
    model.save_pretrained(folder / "start")
    save_tokenizer(folder / "tokenizer.json", like_bert="data.label" in keys)
    rows = [{"text": text, "y": 500 + 9 * len(text)} for text in ("a", "b c", "d e f g", "j i")]
    write_jsonl(folder / "data.jsonl", rows)
    keys |= {"model.name": None, "model.python": f"transformers:{auto_class}.from_pretrained"}
    keys |= {"model.arguments.pretrained_model_name_or_path": folder / "start"}
    keys |= {"data.path": "data.jsonl", "data.text": "text", "data.tokenizer": "tokenizer.json"}
    job = TableJob(folder, {**keys, "data.sequence_length": 5, "optimizer.lr": 0.05})
    assert "from_pretrained()" not in job.train().stderr
    return job, [row["text"] for row in rows]


def test_a_pipeline_gives_values_in_the_labels_units(tmp_path):
    sizes = {"vocab_size": 14, "dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 4}
    config = transformers.DistilBertConfig(**sizes, num_labels=1, pad_token_id=1)
    model = transformers.DistilBertForSequenceClassification(config)
    keys = {"data.label": "y", "data.target": "value"}
    job, texts = text_job(tmp_path, model, "AutoModelForSequenceClassification", keys)
    expected = predicted(job, "--input", tmp_path / "data.jsonl")["value"]
    shutil.rmtree(tmp_path / "start")
    pipeline = transformers.pipeline("text-classification", job.out)
    scores = [row["score"] for row in pipeline(texts, truncation=True, batch_size=4)]
    assert scores == pytest.approx(expected.tolist(), rel=1e-6)
    ids, mask = pipeline.tokenizer(
        texts, truncation=True, padding=True, return_tensors="pt"
    ).values()
    assert_close(allstep.load_model(job.out)(ids, attention_mask=mask).flatten(), expected)


def test_a_language_model_opens_with_tied_weights_and_continues_as_the_job_does(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 14}
    no_dropout = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}  # It must learn by heart.
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=2, eos_token_id=2)
    )
    keys = {"train.epochs": 30}
    job, _ = text_job(tmp_path, model, "AutoModelForCausalLM", keys)
    pipeline = transformers.pipeline("text-generation", job.out)
    assert pipeline.model.lm_head.weight is pipeline.model.transformer.wte.weight
    assert_close(pipeline.model.state_dict(), load_file(job.out / "model.safetensors"), 0)
    (answer,) = pipeline("d e", do_sample=False, return_full_text=False)
    assert answer["generated_text"] == "f g"

    (job.out / "config.json").unlink()
    assert "again" in job.train().stdout and (job.out / "config.json").is_file()
    (job.out / "model.files").unlink()
    (job.out / "config.json").write_text("mine")
    assert "config.json is not from this job" in job.train().stderr
    assert (job.out / "config.json").read_text() == "mine"


TASK = """
import allstep, peft, torch, transformers

def build():
    config = transformers.DistilBertConfig(vocab_size=9, dim=4, n_layers=1, n_heads=1, hidden_dim=4)
    model = transformers.DistilBertForSequenceClassification(config)
    return peft.get_peft_model(model, peft.LoraConfig("SEQ_CLS", target_modules=["v_lin"], r=2))

IDS = torch.arange(60).view(20, 3) * 7 % 9
LABELS = torch.arange(20) % 3 - 1

class Tuning(allstep.Task):
    def build_model(self):
        return build()

    def dataset(self, split):
        return None if split == "test" else [*zip(IDS, LABELS)]

    def compute(self, batch):
        logits = self.model(batch[0]).logits
        loss = torch.nn.functional.cross_entropy(logits, batch[1], ignore_index=-1)
        return allstep.Outcome(loss, outputs=logits[:, 1] - logits[:, 0], targets=batch[1])
"""


def test_a_tasks_peft_model_opens_merged_and_has_the_figures_that_it_logged(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    keys = dict.fromkeys(("model.name", "data.format", "data.path"))
    keys |= {"task.program": "task.py", "train.dtype": "float64", "train.batch_size": 7}
    job = forked_job(tmp_path, {**keys, "optimizer.lr": 0.1})
    task = runpy.run_path(str(tmp_path / "task.py"))
    job.train(ranks=1)
    with pytest.raises(allstep.InputError, match="was built by a task"):
        allstep.load_model(job.out)
    logits = allstep.load_model(job.out, task["build"]())(task["IDS"]).logits.detach()
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(job.out)
    assert_close(merged(task["IDS"]).logits, logits)
    assert (job.out / "adapter/adapter_model.safetensors").is_file()

    labels, logits = task["LABELS"][task["LABELS"] >= 0], logits[task["LABELS"] >= 0]
    record = job.records("eval")[-1]
    assert record["f1"] == pytest.approx(f1_score(labels, logits.argmax(1)))
    assert record["auc"] == pytest.approx(
        roc_auc_score(labels, logits.diff().flatten().round(decimals=12))
    )

    (job.out / "notes.json").write_text("mine")
    save_arrays(tmp_path / "data")
    Job(tmp_path, {"model.hidden": 1}).train("--restart", ranks=1)
    assert {file.name for file in job.out.rglob("*.json")} == {
        "model.json",
        "notes.json",
        "manifest.json",
    }
