"""What can be told of, and done to, a collated batch of any structure."""

import copy
import dataclasses
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _fields(batch: Any) -> list[str]:
    is_instance = dataclasses.is_dataclass(batch) and not isinstance(batch, type)
    return [field.name for field in dataclasses.fields(batch)] if is_instance else []


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, list | tuple):
        parts = list(batch)
    else:
        parts = [getattr(batch, name) for name in _fields(batch)]
        if not parts:
            yield batch
    for part in parts:
        yield from leaves(part)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def count_rows(batch: Any) -> int:
    """The size of a batch that came ready-made: the first dimension of its first tensor."""
    if batch is None:
        return 0
    first = next(filter(_is_array, leaves(batch)), None)
    if first is not None:
        return len(first)
    return len(batch) if isinstance(batch, list) else 1


def digest(value: Any, rows: int | None = None) -> int:
    """A checksum of a value's tensors, numbers and strings, or of each tensor's first `rows`."""
    result = 0
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            part = leaf[:rows] if leaf.ndim else leaf
            data = part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = (leaf[:rows] if leaf.ndim else leaf).tobytes()
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            data = repr(leaf).encode()
        else:
            continue
        result = zlib.crc32(data, result)
    return result


def without_rows(batch: Any, rows: int) -> Any:
    """The same structure, types and other dimensions, with none of the `rows` samples."""
    if _is_array(batch):
        if rows not in batch.shape:
            return batch
        return batch[(slice(None),) * list(batch.shape).index(rows) + (slice(0),)]
    if isinstance(batch, MutableMapping):
        emptied = copy.copy(batch)
        emptied.update({key: without_rows(part, rows) for key, part in batch.items()})
        return emptied
    if isinstance(batch, list | tuple):
        parts = [without_rows(part, rows) for part in batch]
        if hasattr(batch, "_fields"):
            return type(batch)(*parts)
        has_one_per_sample = len(batch) == rows and not all(
            _is_array(part) and len(part) == rows for part in batch
        )
        return type(batch)(() if has_one_per_sample else parts)
    if names := _fields(batch):
        parts = [without_rows(getattr(batch, name), rows) for name in names]
        return dataclasses.replace(batch, **dict(zip(names, parts, strict=True)))
    return batch
