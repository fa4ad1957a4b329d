"""Reads cells as numbers, dates or categories."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allstep._trainer.tables.table import Cells, Mask, Table, as_mask

Floats = NDArray[np.float64]

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "\\n")


@dataclass(frozen=True)
class Numbers:
    values: Floats  # NaN where the cell is missing or stray.
    missing: Mask

    @property
    def stray(self) -> Mask:
        return np.isnan(self.values) & ~self.missing


def _with_missing(values: Floats, texts: pa.Array) -> Numbers:
    unread = ~np.isfinite(values)
    missing = np.zeros_like(unread)
    words = pc.ascii_lower(texts.filter(unread))
    missing[unread] = as_mask(pc.is_in(words, pa.array(_NO_VALUE)))
    return Numbers(np.where(unread, math.nan, values), missing)


def _matches(texts: pa.Array, pattern: str) -> Mask:
    return as_mask(pc.match_substring_regex(texts, pattern))


def read_numbers(cells: Cells, decimal: str) -> Numbers:
    """Without `decimal`, a point and a comma are both decimal marks: see DecimalMarks."""
    plain = texts = cells.trimmed
    decimal = cells.table.decimal_mark(decimal)
    if decimal:
        gap = "[ '\u00a0\u202f" + ("." if decimal == "," else ",") + "]"
        grouped = _matches(texts, rf"^[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{decimal}]\d*)?$")
        plain = pc.if_else(grouped, pc.replace_substring_regex(texts, gap, ""), texts)
    if decimal == ",":
        plain = pc.replace_substring(plain, ".", " ")  # Any other point makes the cell stray.
    if decimal != ".":
        plain = pc.replace_substring(plain, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(plain, _NUMBER), plain, None)
    return _with_missing(np.asarray(numbers.cast(pa.float64())), texts)


def map_distinct(texts: pa.Array, convert: Callable[[str], float]) -> Floats:
    encoded = texts.dictionary_encode()
    converted = np.array([*map(convert, encoded.dictionary.to_pylist())], np.float64)
    values: Floats = converted[np.asarray(encoded.indices)]
    return values


def _days_since_1970(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() / 86400


def read_dates(cells: Cells) -> Numbers:
    texts = cells.trimmed
    dates = pc.if_else(pc.match_substring_regex(texts, _DATE), texts, "")
    return _with_missing(map_distinct(dates, _days_since_1970), texts)


@lru_cache(maxsize=4096)
def category_of(text: str) -> str:
    """One spelling for what programs write in several ways: accents, booleans and numbers."""
    if text.lower() in ("true", "false"):
        return text.lower()
    if re.fullmatch(r"-?\d+[.,]\d+", text):
        return text.replace(",", ".").removesuffix(".0")
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


class DecimalMarks:
    """Checks that a file's numbers have one decimal mark, and that it cannot separate thousands."""

    _ADVICE = (
        'Set data.decimal to the decimal mark, "." or ","; the other then separates thousands.'
    )

    def __init__(self, table: Table) -> None:
        self._first: dict[str, tuple[Cells, int]] = {}
        # The marks that are known to be decimal. Spreadsheets write semicolons where the comma is.
        self._decimal = {"," if table.has_semicolons else "."}

    def see(self, cells: Cells) -> None:
        for mark in ".,":
            if mark in self._first and mark in self._decimal:
                continue
            has = as_mask(pc.match_substring(cells.trimmed, mark))
            if not has.any():
                continue
            self._first.setdefault(mark, (cells, int(has.argmax())))
            thousands = rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
            if not _matches(cells.trimmed.filter(has), thousands).all():
                self._decimal.add(mark)

    def check(self) -> None:
        if len(self._first) == 2:
            (cells, row), (others, other) = self._first[","], self._first["."]
            raise cells.error(
                row,
                f"{cells.shown(row)} has a comma, but {others.shown(other)} in "
                f"{others.where(other)} has a point. {self._ADVICE}",
            )
        for mark, (cells, row) in self._first.items():
            if mark not in self._decimal:
                name = "comma" if mark == "," else "point"
                problem = f"may have a decimal {name}, or a {name} between thousands"
                raise cells.error(row, f"{cells.shown(row)} {problem}. {self._ADVICE}")
