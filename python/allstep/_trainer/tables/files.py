"""Finds the files of each split."""

import functools
import operator
import re
from collections import Counter
from pathlib import Path

from allstep._trainer.tables.request import Request, short_path, some_of

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
_SUFFIXES_IN_FOLDERS = (".csv", ".tsv", ".jsonl", ".ndjson", *PARQUET_SUFFIXES)

_SPLIT_OF_KEY = {"data.validation_path": "validation", "data.test_path": "test"}
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def _expand(request: Request, key: str) -> tuple[Path, list[Path]]:
    """The files that a key names, and the folder that holds them all."""
    path = request.paths[key]
    if path.is_file():
        return path.parent, [path]
    if path.is_dir():
        folder = path
        found = [it for it in path.iterdir() if it.suffix.lower() in _SUFFIXES_IN_FOLDERS]
        problem = "holds no .csv, .tsv, .jsonl or .parquet file"
    else:
        # Brackets in the name of a folder that exists are not a part of the pattern.
        folder = next(parent for parent in path.parents if parent.is_dir())
        found = [*folder.glob(str(path.relative_to(folder)))]
        problem = "is not a regular file" if path.exists() else "matches no file"
    files = sorted(it for it in found if it.is_file() and not it.name.startswith((".", "~$")))
    if not files:
        raise request.error(key, f"{short_path(path)} {problem}")
    return folder, files


def _words_in(name: str) -> Counter[str]:
    return Counter(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))


def _split_by_name(folder: Path, files: list[Path], warnings: list[str]) -> dict[str, list[Path]]:
    words = {file: _words_in(str(file.relative_to(folder))) for file in files}
    # What all names have, as in blood_test_train.csv and blood_test_test.csv, tells none apart.
    shared = functools.reduce(operator.and_, words.values()) if files else Counter()
    named: dict[str, list[Path]] = {}
    for file in files:
        own = words[file] - shared
        split = next((_SPLIT_OF_WORD[word] for word in own if word in _SPLIT_OF_WORD), "")
        named.setdefault(split, []).append(file)
    if len(named) == 1:
        return {"train": files}
    if "train" not in named:
        named["train"] = named.pop("", [])
    if others := named.pop("", []):
        names = some_of(str(file.relative_to(folder)) for file in others)
        warnings.append(
            f"leaving out {names} in {short_path(folder)}: only files named like train, val or "
            "test are read there"
        )
    return named


def find_files(request: Request, warnings: list[str]) -> dict[str, list[Path]]:
    """The files by split. data.path leaves out those that the other keys name."""
    if "--input" in request.paths:
        return {"test": _expand(request, "--input")[1]}
    files = {
        split: _expand(request, key)[1]
        for key, split in _SPLIT_OF_KEY.items()
        if key in request.paths
    }
    folder, found = _expand(request, "data.path")
    taken = {file.resolve() for of_split in files.values() for file in of_split}
    rest = [file for file in found if file.resolve() not in taken]
    for split, of_split in _split_by_name(folder, rest, warnings).items():
        files[split] = files.get(split, []) + of_split
    if not files["train"]:
        raise request.error("data.path", "has only validation and test files, and none to train on")
    if request.validation > 0 and "validation" in files:
        own = short_path(files["validation"][0])
        raise request.error("data.validation", f"is set, but the validation data is in {own}")
    return {split: files[split] for split in ("train", "validation", "test") if split in files}
