"""A file's rows, kept on disk as text for the passes that learn from them and encode them."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allstep._trainer.tables.formats import CsvReader, naming_failures, open_reader
from allstep._trainer.tables.request import counted, fold, quoted, with_nearest
from allstep._trainer.task import InputError

Mask = NDArray[np.bool_]

_CELLS_IN_BATCH = 1 << 21


def as_mask(flags: pa.Array) -> Mask:
    return np.asarray(flags.fill_null(False))


@dataclass(frozen=True)
class Cells:
    """A run of one column's cells."""

    table: "Table"
    name: str
    records: pa.Array  # Each cell's record in the file.
    raw: pa.Array  # As the file has them.

    @cached_property
    def trimmed(self) -> pa.Array:
        """Without the spaces around them. A missing cell is empty."""
        return pc.utf8_trim_whitespace(self.raw.fill_null(""))

    def shown(self, row: int) -> str:
        value = self.trimmed[row].as_py()
        return quoted(value) if value else "an empty cell"

    def where(self, row: int) -> str:
        place = self.table.reader.locate(self.records[row].as_py())
        return f"{self.table.name}, {place}, column {quoted(self.name)}"

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.where(row)}: {problem}")

    def refuse(self, bad: Mask, problem: str) -> None:
        """Raises about the first bad cell, if there is one. `problem` follows its value."""
        if bad.any():
            row = int(bad.argmax())
            raise self.error(row, f"{self.shown(row)} {problem}")


@dataclass(frozen=True)
class Rows:
    """A run of a table's rows."""

    table: "Table"
    batch: pa.RecordBatch  # The table's columns, and then the number of each record.

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def __getitem__(self, name: str) -> Cells:
        records = self.batch[self.batch.num_columns - 1]
        if not self.table.has(name):
            return Cells(self.table, name, records, pa.nulls(len(self), pa.string()))
        position = self.table.position(name)
        return Cells(self.table, self.table.names[position], records, self.batch[position])

    def filter(self, keep: Mask) -> "Rows":
        return Rows(self.table, self.batch.filter(keep))


class Table:
    def __init__(self, path: Path, scratch: Path, wanted: list[str], keep_empty_rows: bool) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._file = folder / "rows.arrow"
        with naming_failures(path), closing(open_reader(path, folder, wanted)) as self.reader:
            self.name = self.reader.name
            self.names = self.reader.names
            self.warnings = self.reader.warnings
            self.filled = np.zeros(len(self.names), bool)  # Whether each column has any value.
            self.size = 0
            self._store(keep_empty_rows)
        if self.size == 0:
            raise InputError(f"{self.name} has no rows")
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._positions.setdefault(fold(name), []).append(position)

    def _store(self, keep_empty_rows: bool) -> None:
        fields = [(str(position), pa.string()) for position in range(len(self.names))]
        schema = pa.schema([*fields, ("record", pa.int64())])
        records = 0
        with open(self._file, "wb") as file, pa.ipc.new_stream(file, schema) as stream:
            for batch in self.reader.batches(min(_CELLS_IN_BATCH // (len(fields) + 1) + 1, 8192)):
                keep = np.full(batch.num_rows, keep_empty_rows or bool(self.reader.nested))
                for position, column in enumerate(batch.columns):
                    filled = as_mask(pc.not_equal(pc.utf8_trim_whitespace(column), ""))
                    self.filled[position] |= filled.any()
                    keep |= filled
                numbers: Any = np.arange(records, records + batch.num_rows)
                stream.write(pa.record_batch([*batch.columns, numbers], schema=schema).filter(keep))
                records += batch.num_rows
                self.size += int(keep.sum())
        if records > self.size:
            rows = counted(records - self.size, "row")
            self.warnings.append(f"{self.name}: leaving out {rows} with only empty cells")

    @property
    def has_semicolons(self) -> bool:
        return isinstance(self.reader, CsvReader) and self.reader.delimiter == ";"

    def decimal_mark(self, given: str) -> str:
        """data.decimal for this file. JSON's and Parquet's own numbers always read with a point."""
        return given if given == "." or isinstance(self.reader, CsvReader) else ""

    def has(self, name: str) -> bool:
        return fold(name) in self._positions

    def position(self, name: str) -> int:
        return self._positions[fold(name)][0]

    def require(self, name: str, reason: str) -> None:
        """Raises unless exactly one column has the name, and holds single values."""
        if not self.has(name):
            raise InputError(
                f"{self.name} has no column {quoted(name)}, which {reason}. "
                f"Its columns are {with_nearest(name, self.names)}."
            )
        first, *others = self._positions[fold(name)]
        if others:
            raise InputError(
                f"{self.name}: columns {first + 1} and {others[0] + 1} of the header are both "
                f"named {quoted(name)}, whatever the case; rename one of them"
            )
        if first in self.reader.nested:
            raise InputError(
                f"{self.name}: column {quoted(name)}, which {reason}, holds lists, objects or "
                "bytes. A cell must be one number or one text."
            )

    def __iter__(self) -> Iterator[Rows]:
        with open(self._file, "rb") as file:
            yield from (Rows(self, batch) for batch in pa.ipc.open_stream(file) if batch.num_rows)
