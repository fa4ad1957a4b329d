"""Tells DTensors from other tensors, and finds the slice of one that this rank has."""

import sys
from collections.abc import Sequence
from typing import Any

import torch


def api() -> Any:
    """A program that has not imported it has no DTensor, and is spared the slow import."""
    return sys.modules.get("torch.distributed.tensor")


def may_exist() -> bool:
    return api() is not None


def is_dtensor(value: object) -> bool:
    return may_exist() and isinstance(value, api().DTensor)


def chunk_of(size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of a part, as torch.chunk() cuts them."""
    longest = -(-size // parts)
    start = min(index * longest, size)
    return start, min(longest, size - start)


def slab_of(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> tuple[int, ...] | None:
    """The dimension, start and length of this rank's part, if that is one slice of the tensor."""
    cuts = [(axis, it) for axis, it in enumerate(placements) if not it.is_replicate()]
    if not shape or any(type(it) is not api().Shard for _, it in cuts):
        return None
    dim, *others = {it.dim % len(shape) for _, it in cuts} or {0}
    if others:
        return None
    start, length = 0, shape[dim]
    for axis, _ in cuts:
        offset, length = chunk_of(length, mesh.size(axis), mesh.get_coordinate()[axis])
        start += offset
    return dim, start, length


def strides_of(shape: Sequence[int], outermost: int = 0) -> tuple[int, ...]:
    outline = torch.empty(tuple(shape), device="meta")
    if outermost == 0:
        return outline.stride()
    moved = torch.empty(outline.movedim(outermost, 0).shape, device="meta")
    return moved.movedim(0, outermost).stride()


def is_replica(tensor: Any) -> bool:
    """Whether an earlier rank of a DTensor's mesh has the same slice of it."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return any(placement.is_replicate() and place > 0 for placement, place in places)
