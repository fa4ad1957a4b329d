"""Gives a prepared model what scripts expect of DistributedDataParallel."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

_ORIGINAL = "_allstep_original"


def view_of(model: nn.Module, no_sync: Callable[[], AbstractContextManager[None]]) -> nn.Module:
    """An object with the model's class name and very attributes, and with `module` and `no_sync`.

    A wrapper would change the names in state_dict(). And if the model itself had `module`, code
    that unwraps models would never come to an end.
    """
    if isinstance(model, torch.jit.ScriptModule):
        return model
    kind = type(model)
    members: dict[str, Any] = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),  # As type(model)() would.
        "__call__": lambda _, *args, **kwargs: model(*args, **kwargs),
        "__reduce_ex__": lambda *_: (operator.getitem, ([model], 0)),  # Opens as the model.
        _ORIGINAL: property(lambda _: model),
    }
    added = {"module": property(lambda _: model), "no_sync": staticmethod(no_sync)}
    members |= {name: member for name, member in added.items() if not hasattr(model, name)}
    view: nn.Module = object.__new__(type(kind.__name__, (kind,), members))
    object.__setattr__(view, "__dict__", vars(model))
    return view


def original_of(model: nn.Module) -> nn.Module:
    return getattr(model, _ORIGINAL) if hasattr(type(model), _ORIGINAL) else model
