"""allstep init --kind table: works out a job from a table's columns."""

import json
import tempfile
from pathlib import Path
from typing import Any

from allstep._trainer.tables.columns import FEW_CATEGORIES, MOST_CATEGORIES, Survey
from allstep._trainer.tables.request import fold, short_path
from allstep._trainer.tables.table import Table
from allstep._trainer.task import InputError

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_PAIR_NAMES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
)
_IDENTIFIER_NAMES = ("id", "index", "unnamed: 0")
_CLASSIFIER = "distilbert/distilbert-base-uncased"
_LANGUAGE_MODEL = "distilbert/distilgpt2"


def _holds_images(survey: Survey) -> bool:
    names = survey.categories
    return bool(names) and all(name.lower().endswith((".png", ".jpg", ".jpeg")) for name in names)


def _words_in_a_cell(survey: Survey) -> float:
    return sum(len(text.split()) for text in survey.categories) / max(len(survey.categories), 1)


def _is_no_feature(survey: Survey) -> bool:
    if survey.numbers.prevail or survey.dates.prevail:
        return fold(survey.name) in _IDENTIFIER_NAMES
    return survey.objection() is not None


def _fine_tuning(kind: str, model: str, **arguments: Any) -> dict[str, Any]:
    arguments["pretrained_model_name_or_path"] = model
    return {
        "model.python": f"transformers:AutoModelFor{kind}.from_pretrained",
        **{f"model.arguments.{name}": value for name, value in arguments.items()},
        "data.tokenizer": model,
        "train.epochs": 3,
        "train.batch_size": 32,
        "train.micro_batch_size": 8,
        "optimizer.lr": 5e-5,
    }


def _choose_keys(surveys: dict[str, Survey], nested: list[str], label: str) -> dict[str, Any]:
    language_model = _fine_tuning("CausalLM", _LANGUAGE_MODEL, use_cache=False)
    for prompt, completion in () if label else _PAIR_NAMES:
        if prompt in surveys and completion in surveys:
            names = surveys[prompt].name, surveys[completion].name
            return {**language_model, "data.prompt": names[0], "data.completion": names[1]}

    wordiest = max(surveys.values(), key=_words_in_a_cell)
    text = surveys.get("text") or (wordiest if _words_in_a_cell(wordiest) >= 5 else None)
    image = next(filter(_holds_images, surveys.values()), None)
    others = [it for it in surveys.values() if it not in (text, image)]
    named = [surveys[name] for name in (fold(label), *_LABEL_NAMES) if name in surveys]
    fit = [it for it in reversed(others) if not (_is_no_feature(it) or it.dates.prevail)]
    target = next(iter(named + fit), None)
    if target is None:
        if text is None:
            raise InputError("no column looks like a label; name it with --set data.label=COLUMN")
        return {**language_model, "data.text": text.name}

    numbers = target.numbers
    is_value = numbers.prevail and (
        len(target.categories) > FEW_CATEGORIES or not numbers.are_whole
    )
    keys: dict[str, Any] = {
        "data.label": target.name,
        "data.target": "value" if is_value else "class",
    }
    if image:
        return {**keys, "model.name": "cnn", "data.image": image.name, "data.resize": [32, 32]}
    features = [it for it in others if it is not target and not _is_no_feature(it)]
    if text and text is not target and (len(features) < 3 or fold(text.name) == "text"):
        outputs = 1 if is_value else len(target.categories)
        model = _fine_tuning("SequenceClassification", _CLASSIFIER, num_labels=outputs)
        return {**keys, **model, "data.text": text.name}
    unfit = [it.name for it in surveys.values() if it is not target and _is_no_feature(it)]
    return {**keys, "model.name": "mlp", "data.ignore": unfit + nested, "train.batch_size": 64}


def suggest(file: Path, label: str, decimal: str) -> str:
    """The keys of a job for the file, as TOML. `label` and `decimal` may be empty."""
    if not file.is_file():
        raise InputError(f"there is no file {short_path(file)}")
    with tempfile.TemporaryDirectory() as scratch:
        table = Table(file, Path(scratch), [label] if label else [], keep_empty_rows=False)
        if label:
            table.require(label, "data.label names")
        nested = [table.names[position] for position in sorted(table.reader.nested)]
        surveys = {
            fold(name): Survey(name, table, decimal, MOST_CATEGORIES)
            for name in table.names
            if name and name not in nested
        }
        if not surveys:
            raise InputError(f"{table.name} has no named column of numbers or text")
        for rows in table:
            for survey in surveys.values():
                survey.add(rows[survey.name])
    keys = {"data.format": "table", "data.validation": 0.1 if table.size >= 10 else 0}
    keys |= {"train.epochs": 20, **_choose_keys(surveys, nested, label)}
    return "".join(f"{key} = {json.dumps(it, ensure_ascii=False)}\n" for key, it in keys.items())
