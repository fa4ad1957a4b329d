"""Gives the batch norm layers of a replica's module the global batch, without replacing them."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401  TorchScript resolves a stock forward's names here.
from torch import Tensor, nn  # noqa: F401
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from allstep import _core
from allstep._nn.sync_batch_norm import (
    Link,
    SyncBatchNorm,
    forward_over_ranks,
    has_own_statistics,
    is_scripted_batch_norm,
    stock_forward_over_ranks,
)

_ATTRIBUTE = "_allstep_takeover"
_STOCK_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


class _Takeover:
    """Stands in for one layer's forward. The latest of the replicas that have the layer decides.

    The layer keeps its class, which scripts compare. It gets attributes of its own, and one of
    them, `__getstate__`, keeps them all out of its copies and pickles.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.links: list[Link] = []
        self.forward = layer.forward
        self.is_stock = getattr(self.forward, "__func__", None) in _STOCK_FORWARDS
        self._layer = layer
        self._own = {name: vars(layer)[name] for name in vars(layer).keys() & {"forward"}}
        self._stand_in = types.MethodType(_stand_in_for(self.forward), layer)

    @classmethod
    def of(cls, layer: nn.Module) -> "_Takeover":
        if _ATTRIBUTE not in vars(layer):
            takeover = cls(layer)
            vars(layer).update({_ATTRIBUTE: takeover, "__getstate__": takeover._state})
        found: _Takeover = vars(layer)[_ATTRIBUTE]
        return found

    @property
    def is_on(self) -> bool:
        return bool(self.links) and self.links[-1].is_on

    def update(self) -> None:
        """Call it when the links have changed."""
        attributes = vars(self._layer)
        if not self.is_on:
            self._restore_forward(attributes)
        elif attributes.get("forward") is self._own.get("forward"):
            attributes["forward"] = self._stand_in
        if not self.links:
            del attributes[_ATTRIBUTE], attributes["__getstate__"]

    def _restore_forward(self, attributes: dict[str, Any]) -> None:
        if attributes.get("forward") is self._stand_in:  # Else the user has wrapped it since.
            del attributes["forward"]
            attributes.update(self._own)

    def _state(self) -> dict[str, Any]:
        state = dict(type(self._layer).__getstate__(self._layer))  # type: ignore[no-untyped-call]
        self._restore_forward(state)
        del state[_ATTRIBUTE], state["__getstate__"]
        return state


def _train_over_ranks(layer: Any, *args: Any, **kwargs: Any) -> Any:
    takeover: _Takeover = vars(layer)[_ATTRIBUTE]
    if takeover.is_stock:
        layer._check_input_dim(*args, **kwargs)
        return stock_forward_over_ranks(takeover.links[-1], layer, *args, **kwargs)
    return forward_over_ranks(takeover.links[-1], layer, takeover.forward, *args, **kwargs)


@functools.cache
def _uncompiled_training() -> Callable[..., Any]:
    """Made only when a layer needs it, since importing Dynamo takes seconds."""
    reason = 'BatchNorm waits for the other ranks: one graph needs batch_norm="local"'
    disable: Callable[..., Callable[..., Any]] = torch.compiler.disable
    return disable(_train_over_ranks, reason=reason)


def _stand_in_for(own: Callable[..., Any]) -> Callable[..., Any]:
    train = _uncompiled_training()

    @functools.wraps(getattr(own, "__func__", own))
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_exported = torch.compiler.is_exporting() or torch._C._is_tracing()
        if layer.training and not is_exported and hasattr(layer, _ATTRIBUTE):
            return train(layer, *args, **kwargs)
        return own(*args, **kwargs)

    return forward


def _is_batch_norm(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    return isinstance(layer, _BatchNorm) or (
        has_own_statistics(layer) and not isinstance(layer, _NormBase)
    )


def _is_always_synced(layer: nn.Module) -> bool:
    """Whether the user has asked for the global batch by the layer's class."""
    return isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm)


def has_batch_norm(module: nn.Module) -> bool:
    return any(map(_is_batch_norm, module.modules()))


def sees_global_batch(layer: nn.Module) -> bool:
    takeover = vars(layer).get(_ATTRIBUTE)
    return isinstance(layer, SyncBatchNorm) or (takeover is not None and takeover.is_on)


def _release(links: dict[nn.Module, Link], layers: list[nn.Module] | None = None) -> None:
    for layer in [*links] if layers is None else layers:
        link = links.pop(layer)
        takeover = vars(layer).get(_ATTRIBUTE)
        if takeover is not None and link in takeover.links:
            takeover.links.remove(link)
            takeover.update()


class BatchNorms:
    """A module's batch norm layers. Calling it is the runtime's `Model::sync_layers`.

    When it is released or collected, the layers are as they were before.
    """

    def __init__(self, module: nn.Module) -> None:
        self.is_on_filler: Callable[[], bool] = bool
        self._module = module
        self._links: dict[nn.Module, Link] = {}
        self._paths: dict[nn.Module, str] = {}
        self._names: set[str] = set()
        self._has_listed = False
        weakref.finalize(self, _release, self._links).atexit = False

    def __call__(
        self, group: _core.Group, replica: int, stock_too: bool
    ) -> list[_core.SyncedLayer]:
        self._group, self._replica, self._stock_too = group, replica, stock_too
        self._paths = {}
        late = self._adopt("", self._module)
        _release(self._links, [layer for layer in self._links if layer not in self._paths])
        if stock_too:
            _watchers().add(self)
        had_listed, self._has_listed = self._has_listed, True
        return [
            _core.SyncedLayer(
                link.name,
                layer._buffers.get("running_mean"),
                layer._buffers.get("running_var"),
                layer._buffers.get("num_batches_tracked"),
                had_listed and layer in late,
            )
            for layer, link in self._links.items()
            if link.is_on
        ]

    def release(self) -> None:
        _release(self._links)
        self._paths = {}

    def notice(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if parent in self._paths:
            self._adopt(f"{self._paths[parent]}.{name}".lstrip("."), child)

    def _adopt(self, prefix: str, module: nn.Module) -> list[nn.Module]:
        """Follows the layers in `module`, and returns the training ones that were local so far."""
        late = []
        for path, layer in module.named_modules(prefix=prefix):
            self._paths[layer] = path
            if self._stock_too and is_scripted_batch_norm(layer) and layer.training:
                raise _core.Error(
                    f"BatchNorm layer {path} is scripted, so allstep cannot give it the global "
                    'batch: leave torch.jit out, or make the Replica with batch_norm="local"'
                )
            if not _is_batch_norm(layer):
                continue
            if layer not in self._links:
                self._links[layer] = self._new_link(path)
                if layer.training and not sees_global_batch(layer):
                    late.append(layer)
            self._apply(layer, self._links[layer])
        return late

    def _new_link(self, path: str) -> Link:
        name = f"{path} of replica {self._replica}".lstrip()
        if name in self._names:  # A layer that was there before keeps its name.
            name += f", addition {len(self._names)}"
        self._names.add(name)
        this = weakref.ref(self)
        return Link(
            self._group, name, lambda: (norms := this()) is not None and norms.is_on_filler()
        )

    def _apply(self, layer: nn.Module, link: Link) -> None:
        link.is_on = self._stock_too or _is_always_synced(layer)
        if isinstance(layer, SyncBatchNorm):
            link.group = layer.group
            layer._link = link
        elif link.is_on or _ATTRIBUTE in vars(layer):
            takeover = _Takeover.of(layer)
            if link not in takeover.links:
                takeover.links.append(link)
            takeover.update()


@functools.cache
def _watchers() -> "weakref.WeakSet[BatchNorms]":
    """Who hears of each module that is added to another, which torch tells only to a global hook.

    A step would find a new layer only after its first forward pass.
    """
    watchers: weakref.WeakSet[BatchNorms] = weakref.WeakSet()

    def tell(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and not torch.compiler.is_compiling():
            for norms in watchers:
                norms.notice(parent, name, child)

    nn.modules.module.register_module_module_registration_hook(tell)
    return watchers
