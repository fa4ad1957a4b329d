"""Tells the verifier what goes into and comes out of each module in training."""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from allstep import _core
from allstep._replica import stock_optimizers


@dataclass
class _Call:
    """A module's forward that has begun."""

    path: str  # Such as "encoder.norm".
    name: str  # Such as "encoder.norm (LayerNorm)".
    numbers: dict[str, float]  # Its attributes before the call.
    is_training: bool


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.counts: Counter[str] = Counter()  # Of each layer's calls, in the outermost one.


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if type(value) is Tensor:
        is_plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
        is_real = not value.is_complex() and not value.is_quantized
        if is_plain and is_real and not torch._C._functorch.is_functorch_wrapped_tensor(value):
            yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)


def _numbers_of(module: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if type(value) in (int, float)}


def _numpy_checksum() -> int:
    state = np.random.get_state(legacy=False)["state"]
    return zlib.crc32(state["key"], state["pos"])


class LayerWatch:
    """Its hooks are torch's global ones, so the modules stay as they are for a copy or a pickle."""

    def __init__(self, verifier: _core.Verifier) -> None:
        self._verifier = verifier
        self._stack = _Stack()
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._numpy = _numpy_checksum()

    def register(self) -> None:
        hooks.register_module_forward_pre_hook(self._before)
        hooks.register_module_forward_hook(self._after, always_call=True)

    def _path_of(self, module: nn.Module) -> str:
        if module not in self._paths:
            roots = [replica.module for replica in stock_optimizers.live_replicas()]
            for number, root in enumerate(roots, 1):
                model = "model" if len(roots) == 1 else f"model{number}"
                self._paths.update({part: path for path, part in root.named_modules(prefix=model)})
        if module not in self._paths:
            for path, part in module.named_modules(prefix=type(module).__name__):
                self._paths.setdefault(part, path)
        return self._paths[module]

    def _before(self, module: nn.Module, arguments: Any) -> None:
        calls, counts = self._stack.calls, self._stack.counts
        if not calls:
            counts.clear()
            self._look_at_numpy()
        path = self._path_of(module)
        counts[path] += 1
        kind = type(module).__name__ + (f", call {counts[path]}" if counts[path] > 1 else "")
        is_training = calls[0].is_training if calls else module.training or torch.is_grad_enabled()
        call = _Call(path, f"{path} ({kind})", _numbers_of(module), is_training)
        caller = calls[-1].name if calls else ""
        calls.append(call)
        self._add(call, "input", arguments, caller)

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        call = self._stack.calls.pop()
        self._add(call, "output", output, call.name)
        for name, value in _numbers_of(module).items():
            if value != call.numbers.get(name):
                self._verifier.set_attribute(f"{call.path}.{name}", value)
        if not self._stack.calls:
            self._look_at_numpy()

    def _add(self, call: _Call, side: str, value: Any, source: str) -> None:
        if not call.is_training or torch._C._is_tracing():
            return
        for number, tensor in enumerate(_tensors_in(value), 1):
            which = f"the {side}" if number == 1 else f"{side} {number}"
            self._verifier.add_tensor(f"{which} of {call.name}", source, tensor)

    def _look_at_numpy(self) -> None:
        if (checksum := _numpy_checksum()) != self._numpy:
            self._numpy = checksum
            self._verifier.set_generator("numpy.random", checksum)
