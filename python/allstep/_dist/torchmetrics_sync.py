"""Lets torchmetrics, which asks torch.distributed for the ranks, see those of a Group.

Initialising torch.distributed for it would break a script that does so itself later on.
"""

import functools
import importlib.abc
import importlib.util
import itertools
import sys
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor

from allstep import _core
from allstep._dist.process_group import NAME

_MODULE = "torchmetrics.metric"
_LABEL = "a torchmetrics metric (for one rank's alone, make it with sync_on_compute=False)"

# torchmetrics has no place for a group but its own class, so this is global too.
_groups: "list[weakref.ref[_core.Group]]" = []


def serve(group: _core.Group) -> None:
    """From now on metrics cover the ranks of the oldest group that is still alive."""
    _groups[:] = [*(other for other in _groups if other() is not None), weakref.ref(group)]
    _install()


@functools.cache
def _install() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing torchmetrics takes seconds, so it is extended only if the script imports it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            _extend(module)

        spec.loader.exec_module = execute_and_extend
        return spec  # type: ignore[no-any-return]


def _extend(module: ModuleType) -> None:
    sync, sync_dist = module.Metric.sync, module.Metric._sync_dist

    @functools.wraps(sync)
    def sync_over_group(
        metric: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        group = _oldest_group()
        by_default = (
            dist_sync_fn is None
            and distributed_available is None
            and metric.distributed_available_fn is module.jit_distributed_available
        )
        if by_default and group is not None and group.size > 1 and not dist.is_initialized():
            dist_sync_fn = functools.partial(_gather, group)
            distributed_available = functools.partial(bool, True)
        sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    @functools.wraps(sync_dist)
    def sync_lists_whole(metric: Any, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        """torchmetrics gathers such a list item by item, which needs equal numbers of samples."""
        group, lists = _oldest_group(), {}
        if dist.is_initialized():
            group = _core.Group.from_process_group() if dist.get_backend() == NAME else None
        if group is not None and not (process_group or metric.process_group):
            for name, reduction in metric._reductions.items():
                if reduction is None and isinstance(getattr(metric, name), list):
                    lists[name] = _gather_items(group, getattr(metric, name), metric.device)
                    setattr(metric, name, [])
        sync_dist(metric, *args, process_group=process_group, **kwargs)
        vars(metric).update(lists)

    module.Metric.sync, module.Metric._sync_dist = sync_over_group, sync_lists_whole


def _oldest_group() -> _core.Group | None:
    return next(filter(None, (reference() for reference in _groups)), None)


def _gather_items(group: _core.Group, own: list[Any], device: Any) -> list[Any]:
    """Items that are no tensors are left to the metric's class, as torchmetrics leaves them."""
    has_tensors = all(isinstance(item, Tensor) for item in own)
    ranks = _core.gather_each(group, own if has_tensors else None, label=_LABEL)
    if any(items is None for items in ranks):
        return own
    in_turns = itertools.chain(*itertools.zip_longest(*ranks))
    return [item.to(own[0].device if own else device) for item in in_turns if item is not None]


def _gather(ranks: _core.Group, own: Tensor, group: object = None) -> list[Tensor]:
    parts: list[Tensor] = _core.gather_each(ranks, own, label=_LABEL)
    # A rank without samples gives an empty tensor of the default type, which would spread.
    dtype = next((part.dtype for part in parts if part.numel() > 0), own.dtype)
    return [part.to(own.device, part.dtype if part.numel() > 0 else dtype) for part in parts]
