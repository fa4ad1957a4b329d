"""What can be told of, and done to, a collated batch of any structure."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ELEMENTS_IN_A_DIGEST = 256
_DROPPED_BITS = 16  # Of the 23 in the mantissa of a float32.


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


def change_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure in new containers. A tuple with to(), as a PackedSequence, is a leaf."""
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update({key: change_leaves(part, change) for key, part in batch.items()})
        return changed
    if isinstance(batch, list | tuple) and not hasattr(batch, "to"):
        parts = [change_leaves(part, change) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if names := _fields(batch):
        record = copy.copy(batch)
        for name in names:
            object.__setattr__(record, name, change_leaves(getattr(batch, name), change))
        return record
    return change(batch)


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


def digest(value: Any, rounded: bool = True) -> int:
    """A checksum of a value's tensors, numbers and strings.

    It takes only some elements of a large tensor. If `rounded` it takes only the leading bits of a
    float, since hosts of different kinds round the same preprocessing differently.
    """
    result = 0
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            flat = leaf.detach().flatten()
            flat = flat[:: _stride(len(flat))].cpu()
            leaf = (
                flat.double().numpy() if flat.is_floating_point() else flat.resolve_conj().numpy()
            )
        elif isinstance(leaf, np.ndarray | np.number | float) and np.asarray(leaf).dtype != object:
            leaf = np.ravel(leaf)[:: _stride(np.size(leaf))]
        if rounded and isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            data = (leaf.astype(np.float32).view(np.uint32) >> _DROPPED_BITS).tobytes()
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = leaf.tobytes()
        elif isinstance(leaf, str | bytes | int | np.generic):
            data = repr(leaf).encode()
        else:
            continue
        result = zlib.crc32(data, result)
    return result


def _stride(elements: int) -> int:
    """Odd, so that it does not keep to one column of an image."""
    return elements // _ELEMENTS_IN_A_DIGEST | 1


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
