from torch import Tensor, nn

from allstep import _core
from allstep._replica import fsdp_checks
from allstep._replica.fsdp import ShardedModel
from allstep._replica.module_tree import ModuleTree


def ignored_names(module: nn.Module) -> frozenset[str]:
    """What the module, or a part of it, tells DistributedDataParallel to leave alone."""
    return frozenset(
        f"{path}.{name.lstrip('.')}" if path else name.lstrip(".")
        for path, part in module.named_modules(remove_duplicate=False)
        for name in vars(part).get("_ddp_params_and_buffers_to_ignore", ())
    )


class Parameters:
    """A module's parameters. Calling it lists them if they have changed since the last time.

    Those that are `sharded` are not listed.
    """

    def __init__(self, module: nn.Module, sharded: ShardedModel | None = None) -> None:
        self._sharded = sharded
        self._module = module
        self._ignored = ignored_names(module)
        self._list()

    def __call__(self) -> list[tuple[str, Tensor]] | None:
        # FSDP2 keeps swapping the two forms of its parameters.
        if (
            self._tree.differs_only_in(self._is_sharded)
            if self._sharded
            else self._tree.is_current()
        ):
            return None
        # Within functional_call() and its like, the module holds results in their place.
        if not all(parameter.is_leaf for parameter in self._module.parameters()):
            return None
        self._list()
        return self.named

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._identities

    def leaves_alone(self, tensor: Tensor) -> bool:
        return id(tensor) in self._local or self._is_sharded(tensor)

    def _is_sharded(self, tensor: object) -> bool:
        return self._sharded is not None and self._sharded.find(tensor) is not None

    def _list(self) -> None:
        named: list[tuple[str, Tensor]] = [*self._module.named_parameters(remove_duplicate=False)]
        for name, parameter in named:
            if isinstance(parameter, nn.parameter.UninitializedParameter):
                raise _core.Error(
                    f"parameter {name} of a lazy module is uninitialised: run the model on one "
                    "batch, on all ranks, before making the Replica"
                )
        sharded = self._sharded.numbers() if self._sharded else {}
        named = [(name, tensor) for name, tensor in named if id(tensor) not in sharded]
        states = self._sharded.states if self._sharded else []
        fsdp_checks.check_unknown_sharding(self._module, states, named)
        self.named = [(name, tensor) for name, tensor in named if name not in self._ignored]
        self._identities = {id(parameter) for _, parameter in self.named} | sharded.keys()
        self._local = {id(parameter) for _, parameter in named} - self._identities
        self._tree = ModuleTree(self._module, "_parameters", "_modules")
