"""Writes the rows of each split as the bare arrays that trainer/data/table_format.cpp maps.

SPLIT.features  float64 [rows, stored values]: see Column.widths()
SPLIT.labels    float64 [rows]: the class's number, or the scaled value
SPLIT.tokens    int32 [ids]: the ids of all samples, end to end
SPLIT.spans     int64 [samples, 3]: where a sample's ids begin, how many, and how many are given
SPLIT.images    each image's path from the table's folder, ended by a zero byte
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from allstep._trainer.tables.columns import Encoder
from allstep._trainer.tables.plan import Plan, describe, learn, named_columns
from allstep._trainer.tables.request import Request, quoted
from allstep._trainer.tables.table import Mask, Rows, Table, as_mask
from allstep._trainer.tables.text import TextEncoder


class _Writer:
    def __init__(self, request: Request, plan: Plan, folder: Path) -> None:
        self._request = request
        self._plan = plan
        self._folder = folder
        self._text = TextEncoder(request) if request.tokenizer else None
        self._ids_written: Counter[str] = Counter()
        self.image_folders: dict[str, Path] = {}

    def _append(self, split: str, kind: str, content: Any) -> None:
        with open(self._folder / f"{split}.{kind}", "ab") as file:
            file.write(content)

    def _add_text(self, split: str, rows: Rows, text: TextEncoder) -> None:
        ids, counts = text.encode(rows)
        starts = self._ids_written[split] + np.cumsum(counts[:, 0]) - counts[:, 0]
        self._ids_written[split] += len(ids)
        self._append(split, "tokens", ids.tobytes())
        self._append(split, "spans", np.column_stack([starts, counts]).tobytes())

    def _add_images(self, split: str, rows: Rows) -> None:
        cells = rows[self._request.image]
        names = cells.trimmed
        cells.refuse(as_mask(pc.match_substring_regex(names, r"^$|\x00")), "is no file name")
        folder = self._request.paths.get("data.image_folder", rows.table.reader.path.parent)
        # A split's tables may lie in several folders. All paths start at the first of those.
        way = Path(os.path.relpath(folder, self.image_folders.setdefault(split, folder)))
        paths = (os.fsencode(way / name.replace("\\", "/")) for name in names.to_pylist())
        self._append(split, "images", b"".join(path + b"\0" for path in paths))

    def add(self, split: str, rows: Rows, encoder: Encoder) -> None:
        if len(rows) == 0:
            return
        if self._text:
            self._add_text(split, rows, self._text)
        elif self._request.image:
            self._add_images(split, rows)
        else:
            stored = [encoder.features(it, rows[it.name]) for it in self._plan.features]
            values = np.column_stack([array for arrays in stored for array in arrays])
            self._append(split, "features", values.tobytes())
        if self._plan.label and self._request.labelled:
            labels = encoder.labels(self._plan.label, rows[self._request.label])
            self._append(split, "labels", labels.tobytes())

    def finish(self, warnings: list[str]) -> None:
        if self._text:
            self._text.finish(warnings)


def _with_held_out(tables: list[Table], held_out: Mask | None) -> Iterator[tuple[Rows, Mask]]:
    first = 0
    for table in tables:
        for rows in table:
            end = first + len(rows)
            yield rows, np.zeros(len(rows), bool) if held_out is None else held_out[first:end]
            first = end


def _open(
    request: Request, plan: Plan | None, file: Path, scratch: Path, warnings: list[str]
) -> Table:
    named = named_columns(request)
    features = plan.features if plan else []
    wanted = [*named.values(), *(column.name for column in features)]
    table = Table(file, scratch, wanted, keep_empty_rows=not request.labelled)
    warnings.extend(table.warnings)
    for key, name in named.items():
        table.require(name, f"{key} names")
    for column in features:
        if column.has_missing and table.reader.omits_empty_columns and not table.has(column.name):
            warnings.append(f"{table.name}: no line has {quoted(column.name)}, so it is missing")
        else:
            table.require(column.name, "the model takes as a feature")
    return table


def write_arrays(
    request: Request, files: dict[str, list[Path]], folder: Path, scratch: Path
) -> dict[str, Any]:
    """Fills `folder`, and returns what the trainer must know to read it."""
    warnings: list[str] = []
    plan = Plan.from_json(request.learnt) if request.learnt else None
    training = [_open(request, plan, file, scratch, warnings) for file in files.get("train", [])]
    held_out = None
    if training and request.validation > 0:
        held_out = np.frombuffer(request.choose_held_out(sum(it.size for it in training)), bool)
    plan = plan or learn(request, training, _with_held_out(training, held_out), warnings)

    writer = _Writer(request, plan, folder)
    for split, paths in files.items():
        is_training = split == "train"
        tables = (
            training
            if is_training
            else [_open(request, plan, it, scratch, warnings) for it in paths]
        )
        encoders = {table: Encoder(table, request.decimal) for table in tables}
        for rows, held in _with_held_out(tables, held_out if is_training else None):
            writer.add(split, rows.filter(~held), encoders[rows.table])
            writer.add("validation", rows.filter(held), encoders[rows.table])
        for encoder in encoders.values():
            encoder.finish(warnings)
    writer.finish(warnings)

    label = plan.label
    return {
        "learnt": plan.to_json(),
        "widths": [width for column in plan.features for width in column.widths()],
        "classes": label.categories if label else [],
        "label_mean": label.mean if label else 0.0,
        "label_std": label.std if label else 1.0,
        "image_folders": {split: str(path) for split, path in writer.image_folders.items()},
        "description": describe(request, plan, training[0]) if training else "",
        "warnings": warnings,
    }
