"""Published weights give the logits of torchvision's and transformers' own models, and train."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torchvision.models import resnet18
from trainer.jobs import Job, largest_difference, read_csv, save_arrays, write_arrays
from transformers import GPT2Config, GPT2LMHeadModel

torch.set_num_threads(1)
TEXT = "Each rank holds a replica of the model, and reads its own share of every batch. "


@pytest.fixture(autouse=True)
def without_large_leftovers(tmp_path):
    yield
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()


def logits_of(job, *arguments, ranks):
    file = job.config.parent / "outputs.safetensors"
    job.run("predict", "--output", file, *arguments, ranks=ranks)
    return load_file(file)["logits"]


def test_resnet18(tmp_path):
    weights = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    arrays = save_arrays(tmp_path / "data", shape=(3, 64, 48), train=24, test=5)
    job = Job(tmp_path, {"model.name": "resnet18", "model.init": weights, "train.batch_size": 8})
    model = resnet18().eval()
    model.load_state_dict(load_file(weights))
    logits = logits_of(job, "--weights", weights, "data.classes=1000", ranks=2)
    assert (logits - model(torch.tensor(arrays["test_x"]))).abs().max() < 1e-4

    assert "model.replace_head = true" in job.refusal("train", ranks=1)
    job.train(
        "model.replace_head=true",
        "model.freeze=conv1,bn1",
        "train.sync_batch_norm=true",
        "train.epochs=3",
        "optimizer.lr=3e-3",
    )
    first, *_, last = (record["loss"] for record in job.records("train"))
    assert last < first / 2
    tuned = resnet18(num_classes=3)
    tuned.load_state_dict(load_file(job.out / "model.safetensors"))
    assert torch.equal(tuned.conv1.weight, model.conv1.weight)
    assert torch.equal(tuned.bn1.running_mean, model.bn1.running_mean)
    assert not torch.equal(tuned.layer1[0].bn1.running_mean, model.layer1[0].bn1.running_mean)


def test_a_step_of_resnet18_is_torchvisions(tmp_path):
    arrays = save_arrays(tmp_path / "data", shape=(3, 40, 33), train=5, test=1)
    torch.manual_seed(0)
    model = resnet18(num_classes=3).double()
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    logits = model(torch.tensor(arrays["train_x"]).double())
    torch.nn.functional.cross_entropy(logits, torch.tensor(arrays["train_y"])).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    keys = {"model.name": "resnet18", "model.init": "start.safetensors", "train.dtype": "float64"}
    keys |= {"train.sync_batch_norm": True, "optimizer.name": "sgd", "optimizer.lr": 0.1}
    job = Job(tmp_path, keys)
    job.train()
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9


def test_distilgpt2(tmp_path):
    name = "distilbert/distilgpt2"
    weights = Path(hf_hub_download(name, "model.safetensors"))
    ids = np.array(
        Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode(TEXT * 4).ids
    )
    prompts = torch.tensor(ids[:48].reshape(3, 16))
    write_arrays(tmp_path / "data", {"train": ids[:65].astype("u2"), "test": prompts.numpy()})
    keys = {"model.name": "gpt", "data.format": "text", "model.init": weights}
    keys |= {"model.layers": 6, "model.width": 768, "model.heads": 12, "model.context": 1024}
    keys |= {"model.vocabulary": 50257, "data.sequence_length": 16, "train.batch_size": 4}
    job = Job(tmp_path, {**keys, "optimizer.name": "sgd", "optimizer.lr": 5e-3})
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(name).eval()(prompts, labels=prompts)

    logits = logits_of(job, "--weights", weights, "--input", tmp_path / "data/test.npy", ranks=1)
    assert (logits - expected.logits[:, -1]).abs().max() < 1e-4
    before = json.loads(job.run("eval", "--weights", weights, ranks=1).stdout)["loss"]
    assert before == pytest.approx(expected.loss.item(), abs=1e-4)
    job.train("train.max_steps=2")
    assert job.records("eval")[-1]["loss"] < before - 0.2


def test_a_small_gpt_trains_and_continues_text_like_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 3, "n_positions": 10, "vocab_size": 256}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).double().eval()
    save_file(model.transformer.state_dict(), tmp_path / "start.safetensors")
    (tmp_path / "data").write_text(TEXT[:76])
    # The last sample is short, so ranks differ in tokens as well as in samples.
    tokens = torch.tensor(list(TEXT[:76].encode()))
    samples = [tokens[first : first + 9] for first in range(0, 75, 8)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-5)
    for batch in (samples[:4], samples[4:8], samples[8:]) * 2:
        optimizer.zero_grad()
        logits = torch.cat([model(sample[None, :-1]).logits[0] for sample in batch])
        torch.nn.functional.cross_entropy(logits, torch.cat([s[1:] for s in batch])).backward()
        optimizer.step()

    keys = {"model.name": "gpt", "data.format": "text", "model.init": "start.safetensors"}
    keys |= {"model.layers": 2, "model.width": 12, "model.heads": 3, "model.context": 10}
    keys |= {"data.sequence_length": 8, "data.shuffle": False, "train.dtype": "float64"}
    keys |= {"train.batch_size": 4, "train.epochs": 2, "optimizer.lr": 0.01, "optimizer.eps": 1e-5}
    job = Job(tmp_path, keys)
    job.train(ranks=3)
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9

    prompts = ["Each", "holds a replica of", "the"]
    (tmp_path / "prompts.txt").write_bytes("{}\r\n{}\r{}\n".format(*prompts).encode("utf-8-sig"))
    job.run("predict", "--input", tmp_path / "prompts.txt")
    for prompt, row in zip(prompts, read_csv(job.out / "predictions.csv"), strict=True):
        text = list(prompt.encode())
        for _ in range(64):
            text.append(model(torch.tensor([text[-8:]])).logits[0, -1].argmax().item())
        assert (row["input"], prompt + row["continuation"]) == (prompt, bytes(text).decode())


def test_a_hub_folder_of_shards_with_nanogpts_token_files(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 300}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(tmp_path / "hub", max_shard_size="10KB")
    assert len(list(tmp_path.glob("hub/model-*.safetensors"))) > 1
    ids = torch.randint(300, (9,))
    text = tmp_path / "data/input.txt"
    text.parent.mkdir()
    text.write_text(TEXT)
    for part in ("train", "val"):
        ids.numpy().astype("u2").tofile(tmp_path / f"data/{part}.bin")
    keys = {"model.name": "gpt", "data.format": "text", "model.init": "hub"}
    keys |= {"model.layers": 2, "model.width": 8, "model.heads": 2, "model.context": 8}
    job = Job(tmp_path, {**keys, "model.vocabulary": 300})
    expected = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:]).item()

    assert "is a model of 300 tokens" in job.refusal("train", f"data.path={text}", ranks=1)
    # A head of its own must not pass for the tied one, under a wrapper's prefix either.
    untied = {f"base.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    untied["base.lm_head.weight"] += 1
    save_file(untied, tmp_path / "untied.safetensors")
    init = f"model.init={tmp_path / 'untied.safetensors'}"
    assert "but this job's model ties them" in job.run("train", init, ranks=1, expect=2).stderr

    assert "leaving out input.txt" in job.train().stderr
    assert job.records("train")[0]["loss"] == pytest.approx(expected, abs=1e-5)
    assert "would be read as bytes" in job.refusal("predict", "--input", text, ranks=1)
