from collections.abc import Iterator

from torch import Tensor, nn

from allstep import _core


class Buffers:
    """A module's buffers. Calling it lists those of the state dict, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self) -> list[tuple[str, Tensor]]:
        return list(self._named(persistent=True))

    def broadcast_constants(self, group: _core.Group) -> None:
        """Collective. The other buffers are constants and caches, which are sent only once."""
        for name, buffer in self._named(persistent=False):
            group.broadcast(buffer, label=name)

    def _named(self, persistent: bool) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._module.named_modules(remove_duplicate=False):
            for name, buffer in module._buffers.items():
                kept = name not in module._non_persistent_buffers_set
                if buffer is not None and kept == persistent:
                    yield (f"{prefix}.{name}" if prefix else name), buffer
