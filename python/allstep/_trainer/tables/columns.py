"""Learns what each column holds from the training rows, and encodes cells by that."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from allstep._trainer.tables.request import counted, fold, quoted, some_of
from allstep._trainer.tables.table import Cells, Table
from allstep._trainer.tables.values import (
    DecimalMarks,
    Floats,
    Numbers,
    category_of,
    map_distinct,
    read_dates,
    read_numbers,
)
from allstep._trainer.task import InputError

FEW_CATEGORIES = 20
MOST_CATEGORIES = 1000
MOST_DECLARED_CATEGORIES = 100_000  # For a label, or a column in data.categorical.
_NO_LABEL = ("na", "n/a", "#n/a", "<na>", "null", "\\n")
_UNSEEN = -1
# How "12 kg", "$12", "USD 12", "31/01/2024" and "Jan 31, 2024" begin.
_AMOUNT = re.compile(r"(\W{0,2}|[A-Z]{3} )\d|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}")


@dataclass(frozen=True)
class Column:
    """What training has learnt about a column. model.json stores these fields."""

    name: str
    type: str  # "number", "date" or "category".
    has_missing: bool = False  # If so, one more input says whether the cell is missing.
    mean: float = 0.0
    std: float = 1.0
    categories: list[str] = field(default_factory=list)

    @cached_property
    def codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.categories)}

    def widths(self) -> list[int]:
        """For each stored value, how many one-hot inputs it becomes, or 0 if it is an input."""
        if self.type == "category":
            return [len(self.categories) + self.has_missing]
        return [0] * (1 + self.has_missing)


class _Moments:
    """Adds the values one by one, so the result does not depend on how the rows are batched."""

    def __init__(self) -> None:
        self.count = self.strays = 0
        self._origin = self._sum = self._squares = 0.0
        self.are_whole = True

    def add(self, numbers: Numbers) -> None:
        self.strays += int(numbers.stray.sum())
        values = numbers.values[~np.isnan(numbers.values)]
        if self.count == 0 and len(values):
            self._origin = float(values[0])  # Sums of distances lose nothing to a large offset.
        self.count += len(values)
        self.are_whole &= bool((values == np.floor(values)).all())
        with np.errstate(over="ignore", invalid="ignore"):
            distances = values - self._origin
            self._sum = float(np.cumsum(np.append(self._sum, distances))[-1])
            self._squares = float(np.cumsum(np.append(self._squares, distances**2))[-1])

    @property
    def prevail(self) -> bool:
        return self.count > 0 and self.count >= self.strays

    def mean_and_std(self) -> tuple[float, float]:
        shift = self._sum / self.count
        return self._origin + shift, math.sqrt(max(self._squares / self.count - shift * shift, 0))


def _in_order(categories: list[str]) -> list[str]:
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in categories):
        return sorted(categories, key=lambda name: (float(name), name))
    return sorted(categories)


class Survey:
    """Takes in one column's cells, and then tells what the column is."""

    def __init__(self, name: str, table: Table, decimal: str, most_categories: int) -> None:
        self.name = name
        self.subject = f"{table.name}: column {quoted(name)}"
        self.rows = 0
        self.numbers = _Moments()
        self.dates = _Moments()
        self.counts: Counter[str] = Counter()  # It stops growing once it has too many.
        self._decimal = decimal
        self._most_categories = most_categories

    def add(self, cells: Cells) -> None:
        self.rows += len(cells.raw)
        numbers = read_numbers(cells, self._decimal)
        self.numbers.add(numbers)
        self.dates.add(read_dates(cells) if numbers.stray.any() else _as_strays(numbers))
        if not self.has_too_many:
            texts, counts = cells.trimmed.value_counts().flatten()
            for text, count in zip(texts.to_pylist(), counts.to_numpy().tolist(), strict=True):
                self.counts[category_of(text)] += count

    @property
    def categories(self) -> list[str]:
        return [name for name in self.counts if name]

    @property
    def has_too_many(self) -> bool:
        return len(self.counts) - ("" in self.counts) > self._most_categories

    @property
    def rarely_repeats(self) -> bool:
        filled = self.rows - self.counts[""]
        return self.has_too_many or len(self.categories) > max(filled / 2, FEW_CATEGORIES)

    @property
    def is_constant(self) -> bool:
        return len(self.counts) == 1 and not (self.numbers.count and self.numbers.strays)

    def _values(self) -> str:
        count = f"over {self._most_categories:,}" if self.has_too_many else len(self.categories)
        return f"{count} different values, such as {some_of(self.categories[:3])}"

    def _unread_amounts(self) -> str | None:
        names = self.categories
        if sum(bool(_AMOUNT.match(name)) for name in names) <= len(names) / 2:
            return None
        return (
            f"has {self._values()}, which look like numbers or dates but cannot be read as such. "
            "Write numbers without units, and dates as 2024-01-31; for separators between "
            "thousands, set data.decimal"
        )

    def objection(self) -> str | None:
        """Why a column of words should not be taken for categories without being told to."""
        if len(self.categories) > FEW_CATEGORIES and (amounts := self._unread_amounts()):
            return amounts
        if self.rarely_repeats:
            return f"has {self._values()}, so it seems to hold identifiers or free text"
        return None

    def as_scaled(self) -> Column:
        is_date = self.dates.prevail and not self.numbers.prevail
        moments = self.dates if is_date else self.numbers
        mean, std = moments.mean_and_std()
        if not math.isfinite(mean + std):
            raise InputError(f"{self.subject} has numbers that are too large to square")
        kind = "date" if is_date else "number"
        return Column(self.name, kind, moments.count < self.rows, mean, std or 1.0)

    def as_categories(self, warnings: list[str]) -> Column:
        if self.has_too_many:
            raise InputError(f"{self.subject} has {self._values()}; that is too many categories")
        names = _in_order(self.categories)
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(fold(name).rstrip("."), []).append(name)
        if spellings := next((group for group in alike.values() if len(group) > 1), None):
            warnings.append(f"{self.subject} has {some_of(spellings)} as different categories")
        return Column(self.name, "category", "" in self.counts, categories=names)

    def as_feature(self, is_declared: bool, warnings: list[str]) -> Column:
        if not is_declared and (self.numbers.prevail or self.dates.prevail):
            return self.as_scaled()
        if not is_declared and (objection := self.objection()):
            raise InputError(
                f"{self.subject} {objection}.\nAdd it to data.ignore to leave it out, or to "
                "data.categorical if its values are categories."
            )
        # A few such values are as likely to be categories, such as 1st and 2nd.
        if not is_declared and (amounts := self._unread_amounts()):
            warnings.append(
                f"{self.subject} {amounts}. It is taken as categories; if that is right, add it to "
                "data.categorical."
            )
        return self.as_categories(warnings)

    def as_classes(self, is_declared: bool, warnings: list[str]) -> Column:
        are_amounts = self.numbers.prevail and not self.numbers.are_whole
        if not is_declared and (are_amounts or self.rarely_repeats):
            raise InputError(
                f'{self.subject} has {self._values()}.\nSet data.target = "value" to predict a '
                "number, or add the column to data.categorical if its values are classes."
            )
        column = self.as_categories(warnings)
        gaps = [it for it in column.categories if it.lower() in _NO_LABEL]
        if gaps and not is_declared:
            raise InputError(
                f"{self.subject} has {some_of(gaps)}, which usually marks a missing label.\nGive "
                "those rows a label, or add the column to data.categorical if that is a class."
            )
        if len(column.categories) < 2:
            found = (
                f"only the class {some_of(column.categories)}" if column.categories else "no class"
            )
            raise InputError(f"{self.subject} has {found}; a classifier needs at least two")
        return column

    def as_value(self) -> Column:
        if not self.numbers.prevail:
            raise InputError(
                f'{self.subject} must hold numbers, since data.target is "value", but it has '
                f"{self._values()}"
            )
        return self.as_scaled()


def _as_strays(numbers: Numbers) -> Numbers:
    """What read_dates() gives for cells that are all numbers or missing."""
    return Numbers(np.full_like(numbers.values, math.nan), numbers.missing)


class Encoder:
    """Turns the cells of one file into numbers. Call finish() after its last row."""

    def __init__(self, table: Table, decimal: str) -> None:
        self._decimal = table.decimal_mark(decimal)
        self._marks = DecimalMarks(table)
        self._unseen: dict[str, tuple[int, str]] = {}  # By column: how many, and the first.

    def numbers(self, cells: Cells, is_date: bool = False) -> Numbers:
        numbers = read_dates(cells) if is_date else read_numbers(cells, self._decimal)
        if numbers.stray.any():
            value = cells.trimmed[int(numbers.stray.argmax())].as_py()
            is_grouped = not is_date and re.fullmatch(r"[+-]?\d[\d.,'\s]+", value)
            cells.refuse(
                numbers.stray,
                f"is not a {'date' if is_date else 'number'} like the rest of the column.\n"
                + (
                    'If it has separators between thousands, set data.decimal to "." or ",".'
                    if is_grouped
                    else "Correct the cell, or make it empty. If the column holds categories, add "
                    "it to data.categorical for training."
                ),
            )
        if not is_date and not self._decimal:
            self._marks.see(cells)
        return numbers

    def features(self, column: Column, cells: Cells) -> list[Floats]:
        """An array for each of column.widths()."""
        if column.type != "category":
            numbers = self.numbers(cells, column.type == "date")
            scaled = np.where(numbers.missing, 0, (numbers.values - column.mean) / column.std)
            return [scaled, numbers.missing.astype(np.float64)][: 1 + column.has_missing]
        missing = len(column.categories) if column.has_missing else _UNSEEN
        codes = map_distinct(
            cells.trimmed,
            lambda text: column.codes.get(category_of(text), _UNSEEN) if text else missing,
        )
        if (unseen := codes == _UNSEEN).any():
            row = int(unseen.argmax())
            count, first = self._unseen.get(column.name) or (
                0,
                f"{cells.where(row)}: {cells.shown(row)}",
            )
            self._unseen[column.name] = count + int(unseen.sum()), first
        return [codes]

    def labels(self, column: Column, cells: Cells) -> Floats:
        no_label = "is no label, and every row needs one"
        if column.type != "category":
            numbers = self.numbers(cells)
            cells.refuse(numbers.missing, no_label)
            return (numbers.values - column.mean) / column.std
        texts = cells.trimmed
        cells.refuse(map_distinct(texts, lambda text: text in ("", "NaN", "nan")) > 0, no_label)
        codes = map_distinct(texts, lambda text: column.codes.get(category_of(text), _UNSEEN))
        problem = f"is not among the classes of the training data: {some_of(column.categories)}"
        cells.refuse(codes == _UNSEEN, problem)
        return codes

    def finish(self, warnings: list[str]) -> None:
        self._marks.check()
        for count, first in self._unseen.values():
            warnings.append(
                f"{first} is in no training row, so it counts as none of the column's categories "
                f"({counted(count, 'such cell')})"
            )
