"""torch.compile, with each graph cut where a bucket ends."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx, nn
from torch._dynamo.backends.distributed import Bucket, DDPOptimizer

from allstep import _core

_FULL = 1 << 60
# Small parameters are often registered in another order than they are used in.
_NEARLY = 0.95


class _Cutter(DDPOptimizer):
    """PyTorch's splitter walks a graph backwards and cuts at one size. This one follows a list."""

    def __init__(self, sizes: Sequence[int], compiler: Callable[..., Any]) -> None:
        super().__init__(_FULL, compiler, _FULL)
        ends = itertools.accumulate(sizes)
        self._cuts = [end - (1 - _NEARLY) * size for end, size in zip(ends, sizes, strict=True)]
        self._bytes = 0

    def add_param(self, bucket: Bucket, param: nn.Parameter, name: str) -> None:
        super().add_param(bucket, param, name)
        before, self._bytes = self._bytes, self._bytes + param.numel() * param.element_size()
        if any(before < cut <= self._bytes for cut in self._cuts):
            bucket.size += _FULL


class _Backend:
    def __init__(self, compiler: Any, replica: weakref.ref[_core.Replica]) -> None:
        self._compiler = compiler
        self._replica = replica
        self.__name__ = compiler.compiler_name

    def __call__(self, graph: fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        replica = self._replica()
        sizes = replica._overlapping_bucket_bytes() if replica is not None else []
        return _Cutter(sizes, self._compiler).compile_fn(graph, inputs)

    def reset(self) -> None:
        self._compiler.reset()


def compile_in_parts(
    module: nn.Module, replica: weakref.ref[_core.Replica], options: dict[str, Any]
) -> nn.Module:
    backend = options.pop("backend", "inductor")
    settings = options.pop("mode", None), options.pop("options", None), options.get("dynamic")
    if backend == "inductor":
        compiler: Any = torch._TorchCompileInductorWrapper(*settings)
    else:
        compiler = torch._TorchCompileWrapper(backend, *settings)
    return cast(nn.Module, torch.compile(module, backend=_Backend(compiler, replica), **options))
