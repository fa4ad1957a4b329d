"""Copies values between spawn() and its ranks, with the code that no module has."""

import marshal
import sys
from collections.abc import Collection
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import torch


def _main_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def classes_of_main() -> list[str]:
    members = vars(sys.modules["__main__"]).items()
    return [name for name, value in members if isinstance(value, type) and value.__name__ == name]


def save(value: Any, file: Path, readers_classes: Collection[str] = ()) -> None:
    """`readers_classes` go by name, since loading a copy would overwrite the reader's methods."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, CodeType):  # cloudpickle drops the file, which errors must name.
                return marshal.loads, (marshal.dumps(item),)
            is_from_main = isinstance(item, type) and item.__module__ == "__main__"
            if is_from_main and item.__qualname__ in readers_classes:
                return _main_class, (item.__qualname__,)
            return super().reducer_override(item)

    unfinished = file.with_name(f"unfinished-{file.name}")
    module = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    torch.save(value, unfinished, pickle_module=module, pickle_protocol=4)
    unfinished.rename(file)


def load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=False)
