"""Tables of text against transformers, which sees each row alone and so without padding."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.programs import SOURCE
from trainer.jobs import largest_difference, read_csv
from trainer.table_jobs import (
    WORDS,
    TableJob,
    ids_of,
    make_data,
    run_forked,
    save_tokenizer,
    write_csv,
    write_jsonl,
)
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DistilBertConfig,
    DistilBertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
)

FULL_SIZE = bool(os.environ.get("ALLSTEP_FULL_SIZE"))
PAD, CLS, END = 1, 2, 3
KEYS = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "data.shuffle": False, "train.batch_size": 5}
KEYS |= {"data.tokenizer": "tokenizer.json", "data.sequence_length": 8, "data.path": "data.jsonl"}
transformers.logging.disable_progress_bar()


def texts(count, longest, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, longest + 1))) for _ in range(count)]


def train_by_rows(model, samples, outputs_and_targets):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for first in range(0, len(samples), 5):
        outputs, targets = zip(*map(outputs_and_targets, samples[first : first + 5]), strict=True)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.cat(outputs), torch.cat(targets)).backward()
        optimizer.step()


def published(folder, model, auto_class):
    model.save_pretrained(folder / "start")
    return {
        "model.name": None,
        "model.python": f"transformers:{auto_class.__name__}.from_pretrained",
        "model.arguments.pretrained_model_name_or_path": folder / "start",
    }


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 14}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=END, eos_token_id=END))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_classifier_does_not_see_the_padding(tmp_path, ranks):
    save_tokenizer(tmp_path / "tokenizer.json", like_bert=True)
    rows = [{"text": it, "label": at % 2 == 0} for at, it in enumerate(texts(12, 9, seed=0))]
    write_jsonl(tmp_path / "data.jsonl", rows)
    torch.manual_seed(0)
    sizes = {"vocab_size": 14, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8}
    no_dropout = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    config = DistilBertConfig(**sizes, **no_dropout, pad_token_id=PAD, initializer_range=0.5)
    model = DistilBertForSequenceClassification(config)
    keys = KEYS | published(tmp_path, model, AutoModelForSequenceClassification)
    job = TableJob(tmp_path, {**keys, "data.text": "text", "data.label": "label"})

    def logits(row):
        return model(torch.tensor([[CLS, *ids_of(row["text"])[:6], END]])).logits

    train_by_rows(model.double(), rows, lambda row: (logits(row), torch.tensor([+row["label"]])))
    long = [at for at, row in enumerate(rows) if len(row["text"].split()) > 6]
    said = job.train(ranks=ranks).stderr
    assert f'line {long[0] + 1}, column "text"' in said and f"({len(long)} such rows)" in said
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9

    write_csv(tmp_path / "new.csv", [{"Text": row["text"]} for row in rows])
    job.run("predict", "--input", tmp_path / "new.csv", ranks=ranks)
    expected = [["false", "true"][logits(row).argmax()] for row in rows]
    assert [row["class"] for row in read_csv(job.out / "predictions.csv")] == expected


@pytest.mark.parametrize("ranks", [1, 3])
def test_only_completions_count_in_the_loss(tmp_path, ranks):
    save_tokenizer(tmp_path / "tokenizer.json", like_bert=False)
    pairs = [*zip(texts(12, 7, seed=1), texts(12, 4, seed=2), strict=True)]
    table = write_jsonl(tmp_path / "data.jsonl", [{"q": q, "a": a} for q, a in pairs])
    model = tiny_gpt()
    keys = KEYS | published(tmp_path, model, AutoModelForCausalLM)
    keys |= {"data.prompt": "q", "data.completion": "a", "eval.continuation": 3}
    job = TableJob(tmp_path, {**keys, "data.test_path": "test.jsonl"})
    (tmp_path / "test.jsonl").write_text(table.read_text())

    def of_completion(pair):
        answer = [*ids_of(pair[1]), END]
        ids = torch.tensor([(ids_of(pair[0]) + answer)[-9:-1]])
        return model(ids).logits[0, -len(answer) :], torch.tensor(answer)

    train_by_rows(model.double(), pairs, of_completion)
    job.train(ranks=ranks)
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9
    outputs, targets = map(torch.cat, zip(*map(of_completion, pairs), strict=True))
    loss = torch.nn.functional.cross_entropy(outputs, targets).item()
    assert job.records("eval")[-1]["loss"] == pytest.approx(loss, abs=1e-9)

    # Held-out rows, too, are continued from the prompt alone.
    job.run("predict", ranks=ranks)
    expected = [int(of_completion(pair)[0][0].argmax()) for pair in pairs]
    assert [int(row["token"]) for row in read_csv(job.out / "predictions.csv")] == expected
    write_jsonl(table, [{"q": "a", "a": "b"}, {"q": "a", "a": "b " * 8}])
    assert 'line 2, column "a": the completion takes 9 tokens' in job.refusal("check")


def test_a_language_model_predicts_each_token_of_long_rows_once(tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json", like_bert=False)
    rows = texts(7, 20, seed=3)
    write_jsonl(tmp_path / "data.jsonl", [{"text": text, "tags": ["unused"]} for text in rows])
    model = tiny_gpt()
    model.save_pretrained(tmp_path / "start")
    keys = {"model.name": "gpt", "model.init": "start", "model.layers": 1, "model.width": 8}
    job = TableJob(
        tmp_path, {**KEYS, **keys, "model.heads": 2, "model.context": 8, "data.text": "text"}
    )
    ended = [torch.tensor([*ids_of(text), END]) for text in rows]
    windows = [ids[at : at + 9] for ids in ended for at in range(0, len(ids) - 1, 8)]
    assert len(windows) > len(rows)
    train_by_rows(model.double(), windows, lambda ids: (model(ids[None, :-1]).logits[0], ids[1:]))
    job.train(ranks=3)
    assert largest_difference(job.weights(), model.state_dict()) < 1e-9
    job.run("predict", "--input", tmp_path / "data.jsonl")
    assert len(read_csv(job.out / "predictions.csv")) == len(rows)


def test_a_classifier_must_take_a_mask(tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json", like_bert=True)
    write_jsonl(tmp_path / "data.jsonl", [{"text": "a", "y": 0}, {"text": "b c", "y": 1}])
    keys = {**KEYS, "model.name": None, "model.python": "torch.nn:Identity"}
    job = TableJob(tmp_path, {**keys, "data.text": "text", "data.label": "y"})
    assert "must take the keyword attention_mask" in job.refusal("check")


def test_a_row_without_its_text_is_named(tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json", like_bert=True)
    write_jsonl(tmp_path / "data.jsonl", [{"text": "a", "y": 0}, {"review": "b c", "y": 1}])
    keys = {**KEYS, "model.name": None, "model.python": "torch.nn:Identity"}
    said = TableJob(tmp_path, {**keys, "data.text": "text", "data.label": "y"}).refusal("check")
    assert 'line 2, column "text"' in said and "is no text" in said


def train_example(folder, config, data, auto_class, name, tiny):
    """Trains on 3 ranks and on 1, and returns the latter's logits for the first rows, and those.

    In CI the model has the published one's kind and tokenizer, but it is tiny and starts afresh.
    """
    make_data(data, folder)
    (table,) = folder.glob("*.jsonl")
    keys = {"data.path": table, "train.device": "cpu"}
    if not FULL_SIZE:
        torch.manual_seed(0)
        auto_class.from_config(AutoConfig.from_pretrained(name, **tiny)).save_pretrained(
            folder / "start"
        )
        keys |= {"model.arguments.pretrained_model_name_or_path": folder / "start"}

    def run(command, output, *flags, ranks=1, **more):
        settings = {**keys, "output.dir": folder / output, **more}
        sets = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        run_forked("--command", command, SOURCE / "configs" / config, *sets, *flags, ranks=ranks)

    short = {"train.max_steps": 2, "data.validation": 0.03, "train.dtype": "float64"}
    for ranks in (3, 1):
        run("train", f"on-{ranks}", ranks=ranks, **short)
    weights = [load_file(folder / f"on-{ranks}/model.safetensors") for ranks in (1, 3)]
    assert max((weights[0][it] - weights[1][it]).abs().max() for it in weights[0]) < 1e-9

    output = "whole" if FULL_SIZE else "on-1"
    if FULL_SIZE:
        run("train", output)
    rows = [json.loads(line) for line in table.read_text().splitlines()[:4]]
    flags = (
        "--input",
        write_jsonl(folder / "new.jsonl", rows),
        "--output",
        folder / "l.safetensors",
    )
    run("predict", output, *flags, **{"eval.continuation": 0}, **({} if FULL_SIZE else short))
    return folder / output, rows, load_file(folder / "l.safetensors")["logits"]


def test_the_distilbert_example_reloads_with_the_same_outputs(tmp_path):
    auto_class = AutoModelForSequenceClassification
    tiny = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "num_labels": 4}
    name = "distilbert/distilbert-base-uncased"
    out, rows, logits = train_example(
        tmp_path,
        "distilbert-topics.toml",
        "topics",
        auto_class,
        name,
        tiny | {"initializer_range": 0.5},
    )
    model, tokenizer = auto_class.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert [*model.config.id2label.values()] == ["computers", "food", "politics", "startrek"]
    for row, ours in zip(rows, logits, strict=True):
        inputs = tokenizer(row["text"], truncation=True, max_length=64, return_tensors="pt")
        assert (model(**inputs).logits[0] - ours).abs().max() < 1e-4


def test_the_distilgpt2_example_reloads_with_the_same_outputs(tmp_path):
    auto_class = AutoModelForCausalLM
    tiny = {"n_embd": 4, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    name = "distilbert/distilgpt2"
    out, rows, logits = train_example(
        tmp_path, "distilgpt2-prompts.toml", "riddles", auto_class, name, tiny
    )
    model, tokenizer = auto_class.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    for row, ours in zip(rows, logits, strict=True):
        theirs = model(**tokenizer(row["prompt"], return_tensors="pt")).logits[0, -1]
        assert (theirs - ours).abs().max() < 1e-4
