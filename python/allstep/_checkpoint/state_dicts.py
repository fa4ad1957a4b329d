"""State dicts as bytes that can be read back without running the code of whoever wrote them."""

import copy
import dataclasses
import hashlib
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from allstep import _core

_PLAIN = (type(None), bool, int, float, str)
_CONTAINERS = (dict, OrderedDict, list, tuple)
_USUAL_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64)


def _numpy_globals() -> list[Any]:
    """What NumPy's numbers and arrays of them are pickled with. Arrays of objects stay refused."""
    import numpy

    makers = [numpy.float64(0).__reduce__()[0], numpy.zeros(0).__reduce__()[0]]
    types = {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}
    return [*makers, numpy.ndarray, numpy.dtype, *types]


def to_bytes(state: object) -> Tensor:
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def from_bytes(saved: Tensor) -> Any:
    # Leaving the block withdraws what it was given, even if the user had allowed it before.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([it for it in _numpy_globals() if it not in allowed]):
        stream = io.BytesIO(saved.numpy().tobytes())
        return torch.load(stream, map_location="cpu", weights_only=True)


def copy_of(state: Any, device: str | None = None) -> Any:
    """Like deepcopy, but quick for what state dicts are made of, and without tensors' graphs."""
    kind = type(state)
    if kind in _PLAIN:
        return state
    if kind is dict or kind is OrderedDict:
        fields = copy.copy(state) if kind is OrderedDict else state.copy()  # With its _metadata.
        for key, value in state.items():
            if type(value) not in _PLAIN:
                fields[key] = copy_of(value, device)
        return fields
    if kind is list or kind is tuple:
        return kind([copy_of(item, device) for item in state])
    if isinstance(state, Tensor):
        return state.detach().to(device or state.device, copy=True)
    return copy.deepcopy(state)


def _check_readable(value: object, path: str) -> None:
    if type(value) in _PLAIN or type(value) in _CONTAINERS:
        return
    if isinstance(value, Tensor):
        ordinary = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if ordinary and value.dtype in _USUAL_TYPES:
            return
    try:
        from_bytes(to_bytes(value))
    except Exception as error:
        kind = f"tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
        raise _core.Error(
            f"{path or 'its state'} is a {kind}, which could not be read back: keep tensors, "
            "arrays, numbers and strings in lists, tuples and dicts, or allow the type with "
            "torch.serialization.add_safe_globals()"
        ) from error


def _key_name(key: object, index: int) -> str:
    """An address, or an object, is another key in each process."""
    stable = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**32)
    return str(key) if stable else f"entry {index}"


def with_leaves(
    state: Any,
    change: Callable[[Any, str], Any],
    path: str = "",
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """Applies `change(leaf, path)` to each leaf but numbers, and copies only what changes."""
    items: Any
    if isinstance(state, dict):
        items = state.items()
    elif isinstance(state, list | tuple) and not is_leaf(state):
        items = enumerate(state)
    elif dataclasses.is_dataclass(state) and not isinstance(state, type):
        items = ((field.name, getattr(state, field.name)) for field in dataclasses.fields(state))
    else:
        return change(state, path)
    changed = {}
    for index, (key, old) in enumerate(items):
        if type(old) is int or type(old) is float:
            continue
        if (new := with_leaves(old, change, f"{path}/{_key_name(key, index)}", is_leaf)) is not old:
            changed[key] = new
    if not changed:
        return state
    if isinstance(state, list | tuple):
        parts = [changed.get(index, old) for index, old in enumerate(state)]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    result = copy.copy(state)  # With its _metadata.
    for key, new in changed.items():
        if isinstance(result, dict):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor subclass with no memory of its own, which a fingerprint could read."""
    kind = type(value)
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def leaves(state: object, path: str = "") -> dict[str, Tensor | str]:
    """The state by path, in a form that ranks can compare. Raises if it could not be read back."""
    _check_readable(state, path)
    if isinstance(state, Mapping):
        for key in state:
            _check_readable(key, f"a key of {path or 'its state'}")
        items = [(_key_name(key, index), state[key]) for index, key in enumerate(state)]
    elif isinstance(state, list | tuple):
        items = [(str(index), item) for index, item in enumerate(state)]
    elif is_wrapper(state) and hasattr(state, "__tensor_flatten__"):
        items = [(name, getattr(state, name)) for name in state.__tensor_flatten__()[0]]
        items = [(name, item) for name, item in items if isinstance(item, Tensor)]
    elif isinstance(state, Tensor):
        return {path: to_bytes(state) if is_wrapper(state) else state}
    elif isinstance(state, set):
        return {path: repr(sorted(map(repr, state)))}
    elif isinstance(state, _PLAIN):
        return {path: repr(state)}
    else:
        return {path: hashlib.sha256(pickle.dumps(state)).hexdigest()[:16]}
    found: dict[str, Tensor | str] = {}
    for name, item in items:
        found.update(leaves(item, f"{path}/{name}" if path else name))
    return found


def uncompiled_name(name: str) -> str:
    """A name in a state dict without what torch.compile() adds to it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def renamed_for(module: nn.Module, saved: Any) -> Any:
    """A module's saved state under the names that it has now, compiled or not."""
    keys = {uncompiled_name(key): key for key in module.state_dict()}
    renamed: Any = OrderedDict((keys.get(uncompiled_name(key), key), saved[key]) for key in saved)
    if list(renamed) == list(saved):
        return saved
    versions = {uncompiled_name(path): it for path, it in getattr(saved, "_metadata", {}).items()}
    paths = (path for path, _ in module.named_modules(remove_duplicate=False))
    renamed._metadata = {path: versions.get(uncompiled_name(path), {}) for path in paths}
    return renamed
