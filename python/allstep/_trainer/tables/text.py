"""Turns columns of text into token ids."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allstep._trainer.tables.request import Request, counted, quoted
from allstep._trainer.tables.table import Cells, Rows
from allstep._trainer.tokenizer import END_TOKENS

_TEXTS_AT_ONCE = 256

# A sample's ids, and how many of them are given. A language model predicts the rest.
Sample = tuple[list[int], int]


class TextEncoder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._length = request.sequence_length
        self._tokenizer = request.tokenizer.copy()
        self._shortened = 0
        self._first_shortened = ""
        if request.label:
            if self._length <= self._tokenizer.num_special_tokens_to_add(False):
                raise request.error("data.sequence_length", "leaves no room for any text")
            self._tokenizer.enable_truncation(self._length)
        else:
            self.end_token = self._find_end_token()
            self._end = self._tokenizer.token_to_id(self.end_token)

    def _find_end_token(self) -> str:
        given = self._request.end_token
        for name in (given,) if given else END_TOKENS:
            if self._tokenizer.token_to_id(name) is not None:
                return name
        problem = f"is {quoted(given)}, but must" if given else "is missing; it must"
        raise self._request.error(
            "data.end_token", f"{problem} name the token of data.tokenizer that ends a text"
        )

    def _encode(self, cells: Cells, with_special_tokens: bool = True) -> Iterator[Any]:
        for first in range(0, len(cells.raw), _TEXTS_AT_ONCE):
            texts = cells.raw.slice(first, _TEXTS_AT_ONCE).fill_null("").to_pylist()
            yield from self._tokenizer.encode_batch_fast(
                texts, add_special_tokens=with_special_tokens
            )

    def _beginnings(self, cells: Cells) -> Iterator[list[int]]:
        """Each text as the model should go on from it: not ended, and with at least one token."""
        for encoding in self._encode(cells):
            ids = encoding.ids
            yield (ids[:-1] if ids[-1:] == [self._end] else ids) or [self._end]

    def _note_shortened(self, cells: Cells, row: int) -> None:
        self._shortened += 1
        self._first_shortened = self._first_shortened or cells.where(row)

    def _texts_to_classify(self, cells: Cells) -> Iterator[Sample]:
        for row, encoding in enumerate(self._encode(cells)):
            if not encoding.ids:
                raise cells.error(row, "the text has no tokens, so there is nothing to classify")
            if encoding.overflowing:
                self._note_shortened(cells, row)
            yield encoding.ids, len(encoding.ids)

    def _texts_to_continue(self, cells: Cells) -> Iterator[Sample]:
        for row, ids in enumerate(self._beginnings(cells)):
            if len(ids) > self._length:
                self._note_shortened(cells, row)
            yield ids[-self._length :], min(len(ids), self._length)

    def _windows(self, cells: Cells) -> Iterator[Sample]:
        """A long text makes several samples, so that each token but its first is predicted once."""
        for ids in self._beginnings(cells):
            ids.append(self._end)
            for first in range(0, len(ids) - 1, self._length):
                yield ids[first : first + self._length + 1], 1

    def _completions(self, prompts: Cells, completions: Cells) -> Iterator[Sample]:
        completions.refuse(np.asarray(completions.trimmed) == "", "is no completion")
        pairs = zip(self._beginnings(prompts), self._encode(completions, False), strict=True)
        for row, (prompt, encoding) in enumerate(pairs):
            answer = encoding.ids + ([] if encoding.ids[-1:] == [self._end] else [self._end])
            room = self._length + 1 - len(answer)
            if room < 1:
                raise completions.error(
                    row,
                    f"the completion takes {counted(len(answer), 'token')}, but "
                    f"data.sequence_length is {self._length}; raise that",
                )
            if len(prompt) > room:
                self._note_shortened(prompts, row)
            yield prompt[-room:] + answer, min(len(prompt), room)

    def encode(self, rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids of all samples, and a row for each: its number of ids, and of given ones."""
        request = self._request
        cells = rows[request.text or request.prompt]
        if request.label or (request.prompt and request.labelled):
            cells.refuse(np.asarray(cells.trimmed) == "", "is no text, and every row needs one")
        if request.label:
            samples = self._texts_to_classify(cells)
        elif not request.labelled:
            samples = self._texts_to_continue(cells)
        elif request.prompt:
            samples = self._completions(cells, rows[request.completion])
        else:
            samples = self._windows(cells)
        packed, counts = array("i"), []
        for ids, given in samples:
            packed.extend(ids)
            counts.append((len(ids), given))
        return np.array(packed, np.int32), np.array(counts, np.int64)

    def finish(self, warnings: list[str]) -> None:
        if self._shortened:
            warnings.append(
                f"{self._first_shortened}: the text does not fit into data.sequence_length = "
                f"{self._length} tokens, so its {'end' if self._request.label else 'start'} is cut "
                f"off ({counted(self._shortened, 'such row')})"
            )
