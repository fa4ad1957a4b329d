from collections.abc import Iterator
from itertools import compress
from operator import attrgetter

from torch import Tensor, nn

from allstep import _core
from allstep._replica.module_tree import ModuleTree
from allstep._replica.parameters import ignored_names

Named = list[tuple[str, Tensor]]


class Buffers:
    """A module's buffers. Calling it lists those that the ranks share and save, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tree = ModuleTree(module, "_modules")
        self._ignored = ignored_names(module)
        self.first_names = {name for name, _, _, persistent in self._all() if persistent}

    def __call__(self) -> Named:
        return self._shared(persistent=True)

    def compared(self) -> Named:
        """Batch norm's statistics are left out: they are global, or were asked to be local."""
        return [
            (name, buffer)
            for name, buffer, owner, _ in self._all()
            if name not in self._ignored and not isinstance(owner, nn.modules.batchnorm._BatchNorm)
        ]

    def local(self) -> Named:
        """The parameters and persistent buffers that DDP would leave alone."""
        if not self._ignored:
            return []
        named: Named = [*self._module.named_parameters(remove_duplicate=False)]
        named += [(name, buffer) for name, buffer, _, persistent in self._all() if persistent]
        return [(name, tensor) for name, tensor in named if name in self._ignored]

    def broadcast_constants(self, group: _core.Group) -> None:
        """Collective. Buffers that are not persistent are sent only once."""
        _core.broadcast_matching(group, self._shared(persistent=False))

    def _shared(self, persistent: bool) -> Named:
        return [
            (name, buffer)
            for name, buffer, _, is_persistent in self._all()
            if is_persistent == persistent and name not in self._ignored
        ]

    def _all(self) -> Iterator[tuple[str, Tensor, nn.Module, bool]]:
        if not self._tree.is_current():
            self._tree = ModuleTree(self._module, "_modules")
        named = zip(self._tree.paths, self._tree.modules, strict=True)
        for prefix, module in compress(named, map(attrgetter("_buffers"), self._tree.modules)):
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    persistent = name not in module._non_persistent_buffers_set
                    yield (f"{prefix}.{name}" if prefix else name), buffer, module, persistent
