"""Where a module's checkpoint has more, or less, than the tensors that a Replica saves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._checkpoint.state_dicts import renamed_for, uncompiled_name
from allstep._replica.replica import Replica
from allstep._util.slabs import is_dtensor


class ExtraState:
    """What get_extra_state() and state dict hooks add."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def is_empty(self) -> bool:
        """Whether no module has anything of the kind, and so none can come to have it."""
        return not any(
            type(layer).get_extra_state is not nn.Module.get_extra_state
            or type(layer).state_dict is not nn.Module.state_dict
            or type(layer)._save_to_state_dict is not nn.Module._save_to_state_dict
            or layer._state_dict_hooks
            for layer in self._module.modules()
        )

    def state_dict(self) -> dict[str, Any]:
        tensors = (*self._module.parameters(), *self._module.buffers())
        known = {id(tensor) for tensor in tensors}
        names = {name for name, _ in self._module.named_parameters(remove_duplicate=False)}
        names.update(name for name, _ in self._module.named_buffers(remove_duplicate=False))
        return {
            name: value
            for name, value in self._module.state_dict(keep_vars=True).items()
            if name not in names and not (isinstance(value, Tensor) and id(value) in known)
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved:
            # Modules expect to be given all of their state at once.
            whole = self._module.state_dict()
            whole.update(renamed_for(self._module, saved))
            self._module.load_state_dict(whole)


class FrozenWeights:
    """The parameters that are frozen now. One that is thawed or changed later is saved."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._first = self._fingerprints()

    def _fingerprints(self) -> dict[str, str]:
        """Collective if the model is sharded, so that they do not depend on the ranks."""
        named = dict(self._replica.module.named_parameters(remove_duplicate=False))
        if self._replica._sharded:
            named.update(self._replica._sharded.named_parameters())
        return {
            name: _core.fingerprint(it.full_tensor() if is_dtensor(it) else it)  # type: ignore[attr-defined]
            for name, it in named.items()
            if not it.requires_grad
        }

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        self._replica._leave_out(dict(self._fingerprints().items() & self._first.items()))
        try:
            yield
        finally:
            self._replica._leave_out({})


class LateBuffers:
    """The buffers that forward has registered or removed, and that a fresh module has not."""

    def __init__(self, module: nn.Module, first_names: set[str]) -> None:
        self._module = module
        self._first_names = {uncompiled_name(name) for name in first_names}

    def state_dict(self) -> dict[str, Any]:
        now = {
            uncompiled_name(f"{path}.{name}" if path else name): buffer.dtype
            for path, module in self._module.named_modules(remove_duplicate=False)
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        return {
            "added": {name: now[name] for name in sorted(now.keys() - self._first_names)},
            "removed": sorted(self._first_names - now.keys()),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        modules = self._module.named_modules(remove_duplicate=False)
        owners = {uncompiled_name(path): module for path, module in modules}
        device = next((parameter.device for parameter in self._module.parameters()), None)
        for full_name in (*saved["added"], *saved["removed"]):
            path, _, name = full_name.rpartition(".")
            if (owner := owners.get(path)) is None:
                continue  # The Replica names it.
            if full_name in saved["removed"]:
                if name in owner._buffers:
                    owner._buffers[name] = None
            elif owner._buffers.get(name) is None:
                # The Replica gives it its shape and values.
                vars(owner).pop(name, None)
                empty = torch.empty(0, dtype=saved["added"][full_name], device=device)
                owner.register_buffer(name, empty)
