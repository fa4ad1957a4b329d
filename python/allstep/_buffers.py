from collections.abc import Iterator

from torch import Tensor, nn

from allstep import _core
from allstep._sync_batch_norm import SyncBatchNorm


class Buffers:
    """A module's buffers. Calling it lists those of the state dict, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.first_names = {name for name, _ in self._named(persistent=True)}
        for path, layer in module.named_modules():
            if isinstance(layer, SyncBatchNorm):
                layer._join_replica(path)

    def __call__(self) -> list[tuple[str, Tensor]]:
        return list(self._named(persistent=True))

    def broadcast_constants(self, group: _core.Group) -> None:
        """Collective. The other buffers are constants and caches, which are sent only once."""
        _core.broadcast_matching(group, list(self._named(persistent=False)))

    def _named(self, persistent: bool) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._module.named_modules(remove_duplicate=False):
            for name, buffer in module._buffers.items():
                kept = name not in module._non_persistent_buffers_set
                if buffer is not None and kept == persistent:
                    yield (f"{prefix}.{name}" if prefix else name), buffer
