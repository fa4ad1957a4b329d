"""Reads CSV, JSON Lines and Parquet files with DuckDB. Every cell comes out as text.

No path, column name or cell becomes a part of a query: they are all passed as parameters.
"""

import csv
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from allstep._trainer.tables.files import JSON_SUFFIXES, PARQUET_SUFFIXES
from allstep._trainer.tables.request import counted, fold, quoted, short_path
from allstep._trainer.task import InputError

_MOST_TITLE_LINES = 30
_SNIFFED_LINES = 500
_MOST_ROW_BYTES = 4 << 20
# DuckDB would make a column of a folder such as runs/lr=0.01.
_FILE = "$file, hive_partitioning = false"


class Reader(ABC):
    """One file. `folder` is empty, and the reader's own."""

    names: list[str]
    nested: frozenset[int] = frozenset()  # The columns that hold lists, objects or bytes.
    omits_empty_columns = False

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self.name = short_path(path)
        self.warnings: list[str] = []
        # DuckDB takes any name for a pattern, so brackets and stars in it are escaped.
        self._source = folder / "table"
        self._database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "temp_directory": "",
                "threads": 1,
            }
        )
        self._pattern = "".join(f"[{it}]" if it in "[*?" else it for it in str(self._source))

    @abstractmethod
    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """All records, with a column of text for each of `names`."""

    @abstractmethod
    def locate(self, record: int) -> str:
        """Where a record is in the file, such as "line 12". It is slow, and only for messages."""

    def close(self) -> None:
        self._database.close()
        self._source.unlink(missing_ok=True)

    def _query(self, query: str, **parameters: Any) -> Any:
        """A relation, which streams its rows. execute() would hold them all in memory."""
        return self._database.sql(query, params={"file": self._pattern, **parameters})


class _TextReader(Reader):
    def _open(self) -> TextIO:
        return open(self.path, encoding="utf-8-sig")

    def _copy(self, first_line: int = 0) -> None:
        """DuckDB reads a copy, which has no byte order mark and one kind of line end."""
        with self._open() as text, open(self._source, "w", encoding="utf-8") as copy:
            for _ in range(first_line):
                text.readline()
            shutil.copyfileobj(text, copy)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quote: str
    escape: str

    def records(self, lines: Any) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            escapechar=None if self.escape == self.quote else self.escape,
            skipinitialspace=True,
        )


@dataclass(frozen=True)
class _Header:
    dialect: _Dialect
    names: list[str]
    first_line: int  # Both count from 0, and the end is the first line after the header.
    end_line: int
    heads_a_table: bool  # Unlike a title, it fills most cells and is as wide as the next row.

    @classmethod
    def at(cls, line: int, lines: list[str], dialect: _Dialect) -> "_Header":
        records = dialect.records(lines[line:])
        names = [name.strip() for name in next(records)]
        end = line + records.line_num
        below = next((row for row in records if any(map(str.strip, row))), names)
        is_filled = sum(map(bool, names)) > max(len(names) / 2, 1)
        return cls(dialect, names, line, end, is_filled and len(below) == len(names))


class CsvReader(_TextReader):
    def __init__(self, path: Path, folder: Path, wanted: list[str]) -> None:
        super().__init__(path, folder)
        csv.field_size_limit(max(csv.field_size_limit(), _MOST_ROW_BYTES))
        with self._open() as text:
            head = [*islice(text, _MOST_TITLE_LINES + _SNIFFED_LINES)]
        for number, line in enumerate(head, 1):
            if len(line.encode()) > _MOST_ROW_BYTES:
                raise InputError(
                    f"{self.name}, line {number} is longer than a row's limit of 4 MiB"
                )
        self._header = self._find_header(head, {*map(fold, wanted)})
        self.names = self._header.names
        self.delimiter = self._header.dialect.delimiter
        above = [line.strip(self.delimiter + " \t\n") for line in head[: self._header.first_line]]
        if any(above):
            self.warnings.append(
                f"{self.name}: the header is on line {len(above) + 1}; leaving out what is above "
                f"it, which begins {quoted(next(filter(None, above)))}"
            )

    def _sniff(self, lines: list[str]) -> _Dialect:
        sample = "".join(lines)
        self._source.write_text(sample, encoding="utf-8")
        ((delimiter, quote, escape),) = self._query(
            f"SELECT Delimiter, Quote, Escape FROM sniff_csv({_FILE}, all_varchar = true, "
            "header = true, skip = 0, comment = '', ignore_errors = true, max_line_size = $size)",
            size=_MOST_ROW_BYTES,
        ).fetchall()
        # Many tab-separated files have no quoting, and their quotation marks are text.
        if delimiter == "\t" and quote != '"' and '"' in sample:
            return _Dialect(delimiter, "", "")
        return _Dialect(delimiter, '"', "\\" if escape == "\\" else '"')

    def _find_header(self, head: list[str], wanted: set[str]) -> _Header:
        """The first row that has the wanted names, or else the first that is not a title."""
        rows = []
        for number, line in enumerate(head[:_MOST_TITLE_LINES]):
            if line.isspace():
                continue
            dialect = self._sniff(head[number:])
            rows.append(row := _Header.at(number, head, dialect))
            if not wanted and row.heads_a_table:
                return row
            # Decimal commas and commas in the names can outnumber the semicolons between them.
            for it in (row, _Header.at(number, head, replace(dialect, delimiter=";"))):
                if wanted and wanted <= {*map(fold, it.names)}:
                    return it
        if not rows:
            raise InputError(f"{self.name} is empty")
        return next((row for row in rows if row.heads_a_table), rows[0])

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        self._copy(self._header.end_line)
        dialect = self._header.dialect
        first = 0
        for batch in self._query(
            f"FROM read_csv({_FILE}, auto_detect = false, header = false, columns = $columns, "
            "delim = $delimiter, quote = $quote, escape = $escape, store_rejects = true, "
            "max_line_size = $size, buffer_size = $size)",
            columns={f"c{number}": "VARCHAR" for number in range(len(self.names))},
            delimiter=dialect.delimiter,
            quote=dialect.quote,
            escape=dialect.escape,
            size=_MOST_ROW_BYTES,
        ).to_arrow_reader(rows):
            if dialect.delimiter == "\t":
                self._refuse_joined_rows(batch, first)
            first += batch.num_rows
            yield batch
        self._refuse_rejected_rows()

    def _refuse_joined_rows(self, batch: pa.RecordBatch, first: int) -> None:
        """In a file that quotes nothing, two quotation marks in its text may seem to be a pair."""
        for name, column in zip(self.names, batch.columns, strict=True):
            spans_rows = pc.match_substring_regex(column, r"(?s)\t.*\n|\n.*\t")
            if (row := spans_rows.index(True).as_py()) >= 0:
                raise InputError(
                    f"{self.name}, {self.locate(first + row)}, column {quoted(name)}: a quotation "
                    "mark begins a cell with tabs and line ends, which may be several rows. Save "
                    "the table as CSV with commas, as JSON Lines or as Parquet."
                )

    def _refuse_rejected_rows(self) -> None:
        rejected = self._database.execute(
            "SELECT line_byte_position, error_type, csv_line FROM reject_errors "
            "WHERE trim(csv_line, ?) != '' ORDER BY line_byte_position LIMIT 1",
            [self.delimiter + " \t\n"],
        ).fetchone()
        if rejected is None:
            return
        position, kind, text = rejected
        line = self._header.end_line
        with open(self._source, "rb") as copy:
            for content in copy:
                line, position = line + 1, position - len(content)
                if position < 0 and not content.isspace():
                    break
        text = text.lstrip("\n")
        if kind in ("MISSING COLUMNS", "TOO MANY COLUMNS"):
            cells = len(next(self._header.dialect.records(text.splitlines(keepends=True))))
            problem = (
                f"has {counted(cells, 'cell')}, but the header on line "
                f"{self._header.first_line + 1} has {len(self.names)}. A cell that holds "
                f"{quoted(self.delimiter)} must be in quotes"
            )
        elif kind == "UNQUOTED VALUE":
            problem = "has a quote that is not closed at the end of its cell"
        else:
            problem = f"cannot be read ({kind.lower()})"
        raise InputError(f"{self.name}, line {line}: the row {quoted(text)} {problem}")

    def locate(self, record: int) -> str:
        line = skipped = self._header.end_line
        with self._open() as text:
            records = self._header.dialect.records(islice(text, skipped, None))
            for cells in records:
                # A blank line is a record only in a table of one column.
                record -= max(len(cells), 1) >= len(self.names)
                if record < 0:
                    break
                line = skipped + records.line_num
        return f"line {line + 1}"


class JsonReader(_TextReader):
    omits_empty_columns = True
    _OBJECTS = f"read_ndjson_objects({_FILE}, ignore_errors = true)"

    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path, folder)
        self._copy()
        keys = self._query(
            "SELECT key, bool_or(type IN ('ARRAY', 'OBJECT')) FROM (SELECT unnest(keys) AS key, "
            "unnest(types) AS type, generate_subscripts(keys, 1) AS place FROM (SELECT "
            f"json_keys(json) AS keys, json_type(json, '$.*') AS types FROM {self._OBJECTS} "
            "WHERE json_type(json) = 'OBJECT')) GROUP BY key ORDER BY max(place), key"
        ).fetchall()
        # A key is one column however each record spells it.
        spellings: dict[str, list[str]] = {}
        for key, _ in keys:
            spellings.setdefault(fold(key), []).append(key)
        self._spellings = [*spellings.values()]
        self.names = [spelt[0].strip() for spelt in self._spellings]
        nested = {fold(key) for key, is_nested in keys if is_nested}
        self.nested = frozenset(at for at, name in enumerate(spellings) if name in nested)
        # Reading a file without keys names its first line that is no object.
        if not keys and not [*self.batches(1024)]:
            raise InputError(f"{self.name} is empty")

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        keys = [key for spelt in self._spellings for key in spelt]
        place = {key: f"cells[{number + 1}]" for number, key in enumerate(keys)}
        columns = [f"[{', '.join(place[key] for key in spelt)}]" for spelt in self._spellings]
        clash = " OR ".join(
            f"list_count({column}) > 1" for column in columns if column.count("cells") > 1
        )
        cells = "".join(f", coalesce({column[1:-1]})" for column in columns)
        first = 0
        for batch in self._query(
            "SELECT CASE WHEN type IS DISTINCT FROM 'OBJECT' THEN 'is not one JSON object, as each "
            f"line of a JSON Lines file must be' WHEN {clash or 'false'} THEN 'has two keys that "
            f"differ only in case or spacing' END{cells} FROM (SELECT json_type(json) AS type, "
            f"json_extract_string(json, $pointers) AS cells FROM {self._OBJECTS})",
            pointers=["/" + key.replace("~", "~0").replace("/", "~1") for key in keys or [""]],
        ).to_arrow_reader(rows):
            if batch[0].null_count < batch.num_rows:
                row = batch[0].is_valid().index(True).as_py()
                raise InputError(f"{self.name}, {self.locate(first + row)} {batch[0][row]}")
            first += batch.num_rows
            yield batch.remove_column(0)

    def locate(self, record: int) -> str:
        with self._open() as text:
            filled = (number for number, line in enumerate(text, 1) if line.strip(" \t\n\v\f"))
            return f"line {next(islice(filled, record, None))}"


class ParquetReader(Reader):
    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path, folder)
        self._source.symlink_to(path.absolute())
        self._database.execute("SET TimeZone = 'UTC'")
        schema = self._query(f"FROM read_parquet({_FILE}) LIMIT 0").to_arrow_reader().schema
        # pandas stores its index under such a name, as it does under none in a CSV file.
        self.names = ["" if it.startswith("__index_level_") else it.strip() for it in schema.names]
        self.nested = frozenset(
            number
            for number, kind in enumerate(schema.types)
            if pa.types.is_nested(kind) or pa.types.is_binary(kind)
        )

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        cells = ", ".join(
            "NULL::VARCHAR" if number in self.nested else f"#{number + 1}::VARCHAR"
            for number in range(len(self.names))
        )
        yield from self._query(f"SELECT {cells} FROM read_parquet({_FILE})").to_arrow_reader(rows)

    def locate(self, record: int) -> str:
        return f"row {record + 1}"


def open_reader(path: Path, folder: Path, wanted: list[str]) -> Reader:
    """Goes by the extension. `wanted` names columns that a CSV file's header must have."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return ParquetReader(path, folder)
    return JsonReader(path, folder) if suffix in JSON_SUFFIXES else CsvReader(path, folder, wanted)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Turns what the libraries raise about a file into an error that names it."""
    try:
        yield
    except UnicodeDecodeError:
        with open(path, encoding="utf-8", errors="replace") as text:
            line = next(number for number, it in enumerate(text, 1) if "\ufffd" in it)
        raise InputError(
            f"{short_path(path)}, line {line} is not UTF-8 text. Save the table as CSV in UTF-8, "
            "as JSON Lines or as Parquet."
        ) from None
    except (duckdb.Error, csv.Error, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"cannot convert {short_path(path)}: {cause}") from None
