"""Describes a process's code and modules, by which a job with --min-ranks checks its joiners."""

import functools
import inspect
import re
import sys
import zlib
from pathlib import Path

from torch import nn

from allstep import _core


@functools.cache
def _describe_source(file: str) -> str:
    """The first reading holds, since it is the nearest to what was imported."""
    try:
        return f"a file with the checksum {zlib.crc32(Path(file).read_bytes()):08x}"
    except OSError:  # As in a zip archive.
        return "no readable file"


def describe_code(group: _core.Group) -> None:
    """Covers the modules that have been imported so far."""
    if not group._is_elastic:
        return
    facts = {}
    for name, module in sys.modules.copy().items():
        file = inspect.getattr_static(module, "__file__", None)  # getattr() wakes a lazy module.
        if isinstance(file, str) and file.endswith(".py"):
            facts[f"the module {name} ({Path(file).name})"] = _describe_source(file)
    group._describe(facts)


def describe_layers(group: _core.Group, name: str, model: nn.Module) -> None:
    """Covers what parameters do not show, such as an activation or a rate of dropout."""
    if not group._is_elastic:
        return
    facts = {}
    for path, layer in model.named_modules():
        options = re.sub(r"0x[0-9a-f]+", "", layer.extra_repr())
        children = len(layer._modules)
        text = f"{type(layer).__name__}({options})" + f" with {children} layers" * bool(children)
        facts[f'the layer {path} of "{name}"' if path else f'"{name}"'] = text
    group._describe(facts)
