"""Finds the code that a config names, and words its exceptions."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from allstep import _core
from allstep._trainer.task import InputError

_PACKAGE = Path(__file__).parents[1]


class DescribedError(Exception):
    """An error whose message already holds the traceback that is to be shown."""


class DeadWorkerError(DescribedError):
    """A loader process was killed, or has exited."""


# How the trainer treats an exception, by the first entry that fits. Only "machine" is restarted.
_KINDS: dict[str, tuple[type[BaseException], ...]] = {
    "peer": (_core.PeerError,),
    "mismatch": (_core.MismatchError,),
    "input": (_core.Error,),
    "machine": (DeadWorkerError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError),
    "code": (BaseException,),
}


@dataclass(frozen=True)
class Key:
    """A key of the config."""

    name: str
    value: str
    origin: str
    folder: Path  # Where a relative path starts.

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {self.name}: {problem}")

    def path(self, text: str) -> Path:
        return self.folder / Path(text).expanduser()


def import_place(key: Key, place: str) -> ModuleType:
    """Imports a module by name, or a file, which can import its neighbours as a script can."""
    if place.endswith(".py"):
        return _import_file(key, key.path(place))
    sys.path.append(str(key.folder))
    if not all(part.isidentifier() for part in place.split(".")):
        raise key.error(f"{place!r} is neither a .py file nor the name of a module")
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise key.error(f"{sys.executable} has no module {error.name}") from None


def _import_file(key: Key, file: Path) -> ModuleType:
    # The file may be named like a module that others need, as in torchvision.py.
    is_taken = not file.stem.isidentifier() or file.stem in sys.modules
    known = None if is_taken else importlib.util.find_spec(file.stem)
    is_taken = is_taken or (known is not None and known.origin not in (None, str(file)))
    name = "_allstep_job" if is_taken else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise key.error(f"there is no file {file}")
    sys.path.insert(len(sys.path) if is_taken else 0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_member(key: Key, module: ModuleType, name: str) -> Any:
    """The name may have dots, as in AutoModel.from_pretrained."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            nearest = difflib.get_close_matches(part, dir(found), n=1)
            owner = getattr(found, "__name__", "it")
            raise key.error(f"{owner} has no {part!r}" + "".join(f"; try {it}" for it in nearest))
        found = getattr(found, part)
    return found


def find_factory(key: Key) -> Callable[..., Any]:
    """What model.python names."""
    place, _, name = key.value.rpartition(":")
    make: Callable[..., Any] = find_member(key, import_place(key, place), name)
    if not callable(make) or isinstance(make, nn.Module):
        raise key.error(f"{name} must be a class or a function that makes the model")
    return make


def call_factory(key: Key, make: Callable[..., Any], arguments: dict[str, Any]) -> nn.Module:
    try:
        module = make(**arguments)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise key.error(f"{error}. Its keywords are those of [model.arguments].") from None
    if not isinstance(module, nn.Module):
        name = key.value.rpartition(":")[2]
        raise key.error(f"{name}() returns a {type(module).__name__}, which is no nn.Module")
    return module


def describe(error: BaseException) -> str:
    """allstep's own errors by their message, and others by their traceback without our frames."""
    if isinstance(error, _core.Error | DescribedError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if _PACKAGE not in Path(frame.filename).parents
        and not frame.filename.startswith("<frozen ")
    ]
    return "".join(report.format()).rstrip()


def explain(error: BaseException) -> tuple[str, str]:
    """An exception's kind and its text, from which the binding makes the trainer's own."""
    return next(kind for kind, types in _KINDS.items() if isinstance(error, types)), describe(error)
