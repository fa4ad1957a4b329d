"""DTensors, such as FSDP2's: each rank saves its shard, and reads the one that it has now."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from allstep import _core
from allstep._checkpoint import state_dicts
from allstep._util.slabs import api, chunk_of, is_dtensor, may_exist, slab_of, strides_of

_MARK = "allstep: a DTensor beside the state "

# Takes a key, strides, a first element and a count, and gives those elements.
Read = Callable[[str, Sequence[int], int, int], Tensor]


class Shard(NamedTuple):
    """A tensor's elements from `begin` on, in the order that memory with `strides` has."""

    key: str
    elements: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    begin: int
    local: Tensor


class Split(NamedTuple):
    """A state with references in place of its DTensors, their shards, and its other tensors."""

    outline: Any
    shards: list[Shard]
    unsharded: list[tuple[str, Tensor]]


def _shard_of(key: str, tensor: Any) -> Shard:
    shape, mesh, local = tensor.shape, tensor.device_mesh, tensor.to_local()
    if mesh.get_coordinate() is None:
        return Shard(key, local.new_empty(0), shape, strides_of(shape), 0, local)
    if slab := slab_of(shape, mesh, tensor.placements):
        dim, start, _ = slab
        elements, strides = local.movedim(dim, 0).reshape(-1), strides_of(shape, dim)
        return Shard(key, elements, shape, strides, start * (shape.numel() // shape[dim]), local)
    # Blocks and partial sums are no range of elements, so the ranks cut the whole tensor anew.
    place = mesh.mesh.flatten().tolist().index(mesh.get_rank())
    begin, count = chunk_of(shape.numel(), mesh.size(), place)
    elements = tensor.full_tensor().reshape(-1)[begin : begin + count].clone()
    return Shard(key, elements, shape, strides_of(shape), begin, local)


def _layout(mesh: Any, placements: Sequence[Any]) -> str:
    return f"{list(mesh.shape)} {list(placements)}"


def _reference(key: str, tensor: Tensor, **placement: object) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _MARK + json.dumps({"key": key, "shape": tensor.shape, "dtype": dtype, **placement})


def split_own(state: Any) -> tuple[Any, list[Shard]]:
    """Takes out tensors that this rank alone has, each as one shard. Single numbers stay."""
    shards: list[Shard] = []

    def take_out(value: Any, path: str) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.numel() <= 1:
            return value
        key, shape = path[1:], value.shape
        shards.append(Shard(key, value.detach().reshape(-1), shape, strides_of(shape), 0, value))
        return _reference(key, value, dims=[], on_all_ranks=False)

    return state_dicts.with_leaves(state, take_out), shards


def split(state: Any) -> Split:
    """Collective over a tensor's mesh, unless each rank has one slice of it."""
    if not may_exist():
        return Split(state, [], [])
    shards: dict[str, Shard] = {}
    unsharded: dict[str, Tensor] = {}

    def take_out(value: Any, path: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        key = path[1:] or "value"
        while key in shards or key in unsharded:
            key += "'"
        if not is_dtensor(value):
            if not (state_dicts.is_wrapper(value) or value.is_quantized or value.is_meta):
                unsharded[key] = value
            return value
        tensor: Any = value.detach()
        mesh, placements = tensor.device_mesh, tensor.placements
        if tensor.numel() > 0:
            shards[key] = _shard_of(key, tensor)
        else:
            unsharded[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        return _reference(
            key,
            tensor,
            dims=[getattr(it, "dim", None) for it in placements],
            layout=_layout(mesh, placements),
            device=mesh.device_type,
            on_all_ranks=mesh.shape == (torch.distributed.get_world_size(),),
        )

    outline = state_dicts.with_leaves(state, take_out)
    if not shards:
        return Split(state, [], [])
    return Split(outline, [*shards.values()], [*unsharded.items()])


def tensors_by_path(state: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def note(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            found[_plain_path(path)] = value
        return value

    state_dicts.with_leaves(state, note)
    return found


def _plain_path(path: str) -> str:
    return "/".join(map(state_dicts.uncompiled_name, path.split("/")))


def _distribute(whole: Tensor, mesh: Any, placements: Sequence[Any]) -> Any:
    summed = [api().Replicate() if it.is_partial() else it for it in placements]
    return api().distribute_tensor(whole, mesh, summed, src_data_rank=None)


class Joiner:
    """Gives the tensors of a saved state the placements that the object's `current` ones have.

    One that the object has not made yet goes by the one above it, as a moment by its parameter.
    """

    def __init__(
        self, current: dict[str, Tensor], read: Read | None, own: dict[str, Tensor]
    ) -> None:
        self._current, self._read, self._own = current, read, own

    def join(self, outline: Any) -> Any:
        return state_dicts.with_leaves(outline, self._put_back)

    def _like(self, path: str) -> Tensor | None:
        while path not in self._current and path:
            path = path.rpartition("/")[0]
        return self._current.get(path)

    def _put_back(self, value: Any, path: str) -> Any:
        path = _plain_path(path)
        like: Any = self._like(path)
        if isinstance(value, str) and value.startswith(_MARK):
            return self._read_dtensor(json.loads(value.removeprefix(_MARK)), like)
        if type(value) is Tensor and is_dtensor(like) and value.ndim and value.shape == like.shape:
            return _distribute(value, like.device_mesh, like.placements)
        return value

    def _mesh_for(self, saved: dict[str, Any], like: Any) -> Any:
        """None if the program no longer shards the tensor."""
        if like is not None:
            return like.device_mesh if is_dtensor(like) else None
        meshes = {it.device_mesh for it in self._current.values() if is_dtensor(it)}  # type: ignore[attr-defined]
        if len(meshes) == 1:
            return meshes.pop()
        if not torch.distributed.is_initialized():
            return None
        if not saved["on_all_ranks"]:
            raise _core.Error(
                f"{saved['key']} was saved as a DTensor, and its mesh is not known: make the "
                "tensor, with any values, before resume()"
            )
        from torch.distributed.device_mesh import init_device_mesh

        return init_device_mesh(saved["device"], (torch.distributed.get_world_size(),))

    def _read_dtensor(self, saved: dict[str, Any], like: Any) -> Any:
        key, shape, mesh = saved["key"], torch.Size(saved["shape"]), self._mesh_for(saved, like)
        placements = () if mesh is None else _placements_for(saved, like, mesh)
        assert self._read is not None
        if key in self._own:
            if mesh is None or _layout(mesh, placements) != saved["layout"]:
                raise _core.Error(
                    f"{key} was saved for each rank, as their parts make up no one tensor. Resume "
                    f"with the mesh and placements that it had: {saved['layout']}"
                )
            local = self._own[key]
        elif mesh is not None and mesh.get_coordinate() is None:
            local = torch.empty(0, dtype=getattr(torch, saved["dtype"]))
        elif mesh is not None and shape.numel() > 0 and (slab := slab_of(shape, mesh, placements)):
            dim, start, length = slab
            others = shape[:dim] + shape[dim + 1 :]
            row = math.prod(others)
            elements = self._read(key, strides_of(shape, dim), start * row, length * row)
            local = elements.view(length, *others).movedim(0, dim).contiguous()
        else:
            whole = self._read(key, strides_of(shape), 0, shape.numel()).view(shape)
            return whole if mesh is None else _distribute(whole, mesh, placements)
        return api().DTensor.from_local(
            local, mesh, placements, shape=shape, stride=strides_of(shape)
        )


def _placements_for(saved: dict[str, Any], like: Any, mesh: Any) -> Sequence[Any]:
    if like is not None and list(like.shape) == saved["shape"]:
        return tuple(like.placements)
    dims = saved["dims"] if len(saved["dims"]) == mesh.ndim else [None] * mesh.ndim
    return [api().Replicate() if dim is None else api().Shard(dim) for dim in dims]
