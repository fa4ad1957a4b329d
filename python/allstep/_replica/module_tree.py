from collections.abc import Callable

from torch import nn

from allstep import _core


class ModuleTree:
    """A module's named_modules(), with a quick way to tell whether they still are what they were.

    `tables` names the dicts of each module that are watched, such as "_modules".
    """

    def __init__(self, module: nn.Module, *tables: str) -> None:
        named = list(module.named_modules(remove_duplicate=False))
        self.paths: list[str] = [path for path, _ in named]
        self.modules: list[nn.Module] = [part for _, part in named]
        self._tables = tables
        self._contents = _core.table_contents(self.modules, tables)

    def is_current(self) -> bool:
        return _core.tables_hold(self.modules, self._tables, self._contents)

    def differs_only_in(self, is_passed_over: Callable[[object], bool]) -> bool:
        """Whether each member that has changed is such a one, and was so before."""
        contents = _core.table_contents(self.modules, self._tables)
        return len(contents) == len(self._contents) and all(
            now is before or (is_passed_over(now) and is_passed_over(before))
            for now, before in zip(contents, self._contents, strict=True)
        )
