"""Keeps a state dict's large tensors out of its pickle, which would copy them on every rank."""

from typing import Any

import torch
from torch import Tensor

from allstep._checkpoint import state_dicts

_LEAST_BYTES = 1 << 16
_MARK = "allstep: a tensor beside the pickle"

Packed = Tensor | tuple[Tensor, dict[str, Tensor]]


def _is_reference(value: object) -> bool:
    return type(value) is tuple and len(value) == 5 and type(value[0]) is str and value[0] == _MARK


def _is_large_and_plain(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and value.dtype in state_dicts._USUAL_TYPES
        and not (value.requires_grad or value.is_meta or value.is_nested or value.is_neg())
        and not vars(value)
        and value.untyped_storage().nbytes() >= _LEAST_BYTES
    )


def pack(state: object) -> Packed:
    """The pickle, and the storages that it refers to, uncopied. Views of one stay views.

    A storage's name says where and how it is used, so ranks with equal states and equal names can
    each save some of the storages.
    """
    numbers: dict[tuple[torch.device, int, torch.dtype], int] = {}
    storages: list[Tensor] = []
    uses: list[list[str]] = []

    def take_out(value: Any, path: str) -> Any:
        if not _is_large_and_plain(value):
            return value
        storage = value.untyped_storage()
        number = numbers.setdefault((value.device, storage.data_ptr(), value.dtype), len(storages))
        if number == len(storages):
            storages.append(value.as_strided((storage.nbytes() // value.itemsize,), (1,), 0))
            uses.append([str(number)])
        uses[number].append(f"{path} {value.stride()} {value.storage_offset()}")
        return _MARK, number, tuple(value.shape), value.stride(), value.storage_offset()

    outline = state_dicts.with_leaves(state, take_out)
    if not storages:
        return state_dicts.to_bytes(state)
    return state_dicts.to_bytes(outline), dict(zip(map(" ".join, uses), storages, strict=True))


def unpack(saved: Packed) -> Any:
    if isinstance(saved, Tensor):
        return state_dicts.from_bytes(saved)
    storages = list(saved[1].values())

    def put_back(value: Any, _path: str) -> Any:
        return storages[value[1]].as_strided(*value[2:]) if _is_reference(value) else value

    return state_dicts.with_leaves(
        state_dicts.from_bytes(saved[0]), put_back, is_leaf=_is_reference
    )
