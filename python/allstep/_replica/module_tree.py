from itertools import chain
from operator import attrgetter, is_, methodcaller

from torch import nn

_keys_of = methodcaller("keys")  # A scripted module's tables cannot be iterated.
_values_of = methodcaller("values")


class ModuleTree:
    """A module's named_modules(), with a quick way to tell whether they still are what they were.

    `tables` names the dicts of each module that are watched, such as "_modules".
    """

    def __init__(self, module: nn.Module, *tables: str) -> None:
        named = list(module.named_modules(remove_duplicate=False))
        self.paths: list[str] = [path for path, _ in named]
        self.modules: list[nn.Module] = [part for _, part in named]
        self._getters = [attrgetter(table) for table in tables]
        self._names, self._members = self._contents()

    def is_current(self) -> bool:
        names, members = self._contents()
        return names == self._names and all(map(is_, members, self._members))

    # This runs at every step, so its loops over the modules are not Python's.
    def _contents(self) -> tuple[list[str], list[object]]:
        every = chain.from_iterable(map(getter, self.modules) for getter in self._getters)
        tables = [*filter(None, every)]
        names = [*chain.from_iterable(map(_keys_of, tables))]
        return names, [*chain.from_iterable(map(_values_of, tables))]
