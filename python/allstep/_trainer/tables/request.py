"""What the trainer asks to have converted, and the wording that all messages share."""

import difflib
import json
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allstep._trainer.task import InputError


@dataclass(frozen=True)
class Request:
    """The config's [data] keys, and what the command adds. Unset text is empty."""

    paths: dict[str, Path]  # By the key or flag that gave each: data.path, --input and so on.
    label: str
    target: str
    text: str
    prompt: str
    completion: str
    image: str
    ignore: list[str]
    categorical: list[str]
    decimal: str
    sequence_length: int
    end_token: str
    validation: float
    seed: int
    labelled: bool  # False if the table is only to be predicted, and so needs no answers.
    learnt: str  # The JSON that training stored in model.json, or nothing yet.
    tokenizer: Any = field(repr=False)
    # Gives a byte for each of so many training rows: 1 if data.validation holds it out.
    choose_held_out: Callable[[int], bytes] = field(repr=False)
    origin: Callable[[str], str] = field(repr=False)  # Where the config sets a key.

    def error(self, key: str, problem: str) -> InputError:
        where = "" if key.startswith("--") else f"{self.origin(key)}: "
        return InputError(f"{where}{key} {problem}")


def fold(name: str) -> str:
    """A column's name without its letter case, its spacing and the form of its accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def quoted(text: str) -> str:
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)


def some_of(names: Iterable[str], shown: int = 12) -> str:
    every = [*map(quoted, names)]
    more = f" and {len(every) - shown:,} more" if len(every) > shown else ""
    return ", ".join(every[:shown]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def with_nearest(name: str, names: list[str]) -> str:
    """Lists the names that there are, and the one that was perhaps meant."""
    nearest = difflib.get_close_matches(name, names, n=1)
    return some_of(names) + "".join(f"; the nearest is {quoted(it)}" for it in nearest)


def short_path(path: Path) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return str(shown).encode(errors="replace").decode()
