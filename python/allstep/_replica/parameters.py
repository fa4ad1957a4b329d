from torch import Tensor, nn

from allstep import _core
from allstep._replica.module_tree import ModuleTree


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
        if self._tree.is_current():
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
        self._tree = ModuleTree(self._module, "_parameters", "_modules")
