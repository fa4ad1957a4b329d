"""model.python and data.tokenizer: the trainer's loop around what Python makes."""

import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from trainer.jobs import Job, largest_difference, read_csv, save_arrays, wait_for
from trainer.test_exact import BASE, SEED, Mlp, fit, start, tensors
from trainer.user_models import Awkward

MODELS = Path(__file__).with_name("user_models.py")
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.momentum": 0.5}
STOPPED = 75


def python_job(folder, name, keys=None, **arguments):
    shutil.copy(MODELS, folder / "net.py")
    arguments = {f"model.arguments.{key}": value for key, value in arguments.items()}
    return Job(folder, {"model.name": None, "model.python": name, **arguments, **(keys or {})})


def test_an_awkward_model_equals_one_process_through_a_lost_rank_and_ctrl_c(tmp_path):
    arrays = save_arrays(tmp_path / "data", shape=(2, 3))
    torch.manual_seed(SEED)
    model = Awkward(3).double()
    published = Awkward(7).double().state_dict()
    save_file({k: v.clone() for k, v in published.items()}, tmp_path / "start.safetensors")
    model.load_state_dict({k: v for k, v in published.items() if "head" not in k}, strict=False)
    keys = {**BASE, **SGD, "model.replace_head": True, "model.freeze": ["stem"]}
    keys |= {"data.threads": 2, "output.log_every": 1}
    keys |= {"train.epochs": None, "train.max_steps": 1e9, "checkpoint.every_steps": 1e9}
    job = python_job(tmp_path, "net.py:Awkward", keys, classes=3)

    log = tmp_path / "output.txt"
    with log.open("w") as file, job.start("--min-ranks=2", ranks=3, stdout=file, stderr=file) as it:
        wait_for(lambda: it.poll() is not None or job.logged_step() >= 10, "step 10")
        assert it.poll() is None, log.read_text()
        os.kill(max(pid for pid in job.processes() if pid != it.pid), signal.SIGKILL)
        job.wait_for_step(job.logged_step() + 10)
        it.send_signal(signal.SIGINT)
        assert it.wait(60) == STOPPED, log.read_text()
    assert "with 2 ranks" in log.read_text() and "Traceback" not in log.read_text()
    epochs = job.logged_step() // 6 + 2
    job.train(f"train.max_steps={epochs * 6}", ranks=1)

    model.train().stem.eval().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    x, y = tensors(arrays, "train")
    for epoch in range(epochs):
        order = torch.randperm(43, generator=torch.Generator().manual_seed(SEED + epoch))
        for batch in order.split([7] * 5 + [8]):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch])["logits"], y[batch]).backward()
            optimizer.step()
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9
    x, y = tensors(arrays, "test")
    loss = F.cross_entropy(model.eval()(x)["logits"], y).item()
    assert job.records("eval")[-1]["loss"] == pytest.approx(loss, abs=1e-9)


def test_a_rank_without_samples_runs_no_python_model_and_serves_its_batch_norm(tmp_path):
    save_arrays(tmp_path / "data", train=44)
    job = python_job(tmp_path, "net.py:Viewing", {**BASE, **SGD, "model.init": None})
    job.train(ranks=3)
    alone = job.twin("alone")
    alone.train(ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9


def test_a_resumed_job_draws_what_it_would_have_drawn(tmp_path):
    """Each second batch has one sample, which BatchNorm alone would refuse."""
    save_arrays(tmp_path / "data")
    keys = {"train.precision": "bf16", "train.max_steps": 4, "checkpoint.every_steps": 2}
    keys["train.sync_batch_norm"] = False
    job = python_job(
        tmp_path, "net:Drawing", {**keys, "train.batch_size": 42, "checkpoint.keep": 9}
    )
    drawn = re.findall("^drew (.*) (.*) (.*) torch.bfloat16$", job.train(ranks=1).stdout, re.M)
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [4, 4, 4]
    for step in (3, 4):
        shutil.rmtree(job.out / "checkpoints" / f"step-{step:09}", ignore_errors=True)
    assert re.findall("^drew (.*) (.*) (.*) ", job.train(ranks=1).stdout, re.M) == drawn[2:]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_traceback_is_shown_once(tmp_path, phase):
    save_arrays(tmp_path / "data")
    job = python_job(tmp_path, "net.py:Failing", phase=phase)
    message = job.refusal("train")
    assert message.count("Traceback") == message.count("KeyError:") == 1, message
    assert 'net.py", line' in message and "_trainer" not in message


def test_an_output_that_does_not_fit_the_data_is_refused(tmp_path):
    save_arrays(tmp_path / "data")
    job = python_job(tmp_path, "torch.nn:Linear", in_features=6, out_features=1000)
    assert re.search(r"Linear gives \[43, 1000\].* 3 classes needs \[43, 3\]", job.refusal("check"))
    message = job.refusal("check", env={"PYTHON_EXEC": "/no/python"})
    assert "model.python needs Python: PYTHON_EXEC=/no/python is not a program" in message


def test_class_weights_weigh_the_global_batch_and_need_no_python(tmp_path):
    arrays = save_arrays(tmp_path / "data")
    model = start(tmp_path, lambda: Mlp(6, 11, 3))
    weights = [0.2, 1, 5]
    loss = nn.CrossEntropyLoss(torch.tensor(weights, dtype=torch.float64), label_smoothing=0.1)
    fit(model, torch.optim.SGD(model.parameters(), 0.02, 0.5), *tensors(arrays, "train"), loss)
    keys = {"data.class_weights": weights, "train.label_smoothing": 0.1, "train.accumulate": 2}
    job = Job(tmp_path, {**BASE, **SGD, **keys, "model.hidden": [11]})
    job.train(ranks=3, env={"PYTHON_EXEC": "/no/python"})
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9
    x, y = tensors(arrays, "test")
    last = job.records("eval")[-1]
    assert last["loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), abs=1e-9)
    assert last["accuracy"] == pytest.approx(np.mean((model(x).argmax(1) == y).tolist()))
    assert "must be above 0" in job.refusal("check", "data.class_weights=0,1,1")


def test_a_tokenizers_package_with_another_interface_is_named(tmp_path):
    (tmp_path / "tokenizers.py").write_text('__version__ = "1.0.1"')
    (tmp_path / "data").write_text("words " * 100)
    job = Job(tmp_path, {"model.name": "gpt", "data.format": "text", "data.tokenizer": "t.json"})
    message = job.refusal("train", env={"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    assert "cannot use tokenizers 1.0.1" in message and "'tokenizers<1'" in message


def test_text_goes_in_and_comes_out_through_a_tokenizer(tmp_path):
    """It has 256 ids, but is no model of bytes."""
    words = ["▁zwölf", "▁Boxer", "▁jagen", "▁Eva", "▁quer", "▁<end>"]
    vocabulary = {word: 255 - index for index, word in enumerate(words)}
    vocabulary |= {f"unused{index}": index for index in range(250)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="unused0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["▁<end>"])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "data").write_text(" ".join(["zwölf Boxer jagen Eva quer <end>"] * 40))
    (tmp_path / "prompts.txt").write_text("zwölf\nBoxer jagen\n")
    text = {"data.format": "text", "data.tokenizer": "tokenizer.json", "data.sequence_length": 7}
    text["eval.continuation"] = 3
    sizes = {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.context": 8}
    recipe = {"train.max_steps": 60, "train.batch_size": 8, "optimizer.lr": 0.02}
    job = Job(tmp_path, {"model.name": "gpt", **text, **sizes, **recipe})
    job.train(ranks=1)

    # transformers' model has the same names, so it can predict with these weights.
    shutil.copy(job.out / "model.safetensors", tmp_path / "published.safetensors")
    sizes = {"vocab_size": 256, "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8}
    other = python_job(tmp_path, "net.py:gpt2", {**text, "output.dir": "other"}, **sizes)
    files = ("--weights", tmp_path / "published.safetensors", "--input", tmp_path / "prompts.txt")
    other.run("predict", *files, ranks=1)
    assert [
        (row["input"], row["continuation"]) for row in read_csv(other.out / "predictions.csv")
    ] == [
        ("zwölf", " Boxer jagen Eva"),
        ("Boxer jagen", " Eva quer"),
    ]
