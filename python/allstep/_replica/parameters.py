from itertools import chain
from operator import attrgetter, is_, methodcaller

from torch import Tensor, nn

from allstep import _core

_tables_of = attrgetter("_parameters", "_modules")
_keys_of = methodcaller("keys")  # A scripted module's tables cannot be iterated.
_values_of = methodcaller("values")


def ignored_names(module: nn.Module) -> frozenset[str]:
    """What the module, or a part of it, tells DistributedDataParallel to leave alone."""
    return frozenset(
        f"{path}.{name.lstrip('.')}" if path else name.lstrip(".")
        for path, part in module.named_modules(remove_duplicate=False)
        for name in vars(part).get("_ddp_params_and_buffers_to_ignore", ())
    )


class Parameters:
    """A module's parameters. Calling it lists them if they have changed since the last time."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._ignored = ignored_names(module)
        self._list()

    def __call__(self) -> list[tuple[str, Tensor]] | None:
        names, members = self._contents()
        if names == self._names and all(map(is_, members, self._members)):
            return None
        # Within functional_call() and its like, the module holds results in their place.
        if not all(parameter.is_leaf for parameter in self._module.parameters()):
            return None
        self._list()
        return self.named

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._identities

    def leaves_alone(self, tensor: Tensor) -> bool:
        return id(tensor) in self._local

    def _list(self) -> None:
        named: list[tuple[str, Tensor]] = [*self._module.named_parameters(remove_duplicate=False)]
        for name, parameter in named:
            if isinstance(parameter, nn.parameter.UninitializedParameter):
                raise _core.Error(
                    f"parameter {name} of a lazy module is uninitialised: run the model on one "
                    "batch, on all ranks, before making the Replica"
                )
        self.named = [(name, tensor) for name, tensor in named if name not in self._ignored]
        self._identities = {id(parameter) for _, parameter in self.named}
        self._local = {id(parameter) for _, parameter in named} - self._identities
        self._modules = list(self._module.modules())
        self._names, self._members = self._contents()

    # This runs at every step, so none of its loops is Python's.
    def _contents(self) -> tuple[list[str], list[object]]:
        tables = list(chain.from_iterable(map(_tables_of, self._modules)))
        names = [*chain.from_iterable(map(_keys_of, tables))]
        return names, [*chain.from_iterable(map(_values_of, tables))]
