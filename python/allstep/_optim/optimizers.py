from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from allstep import _core
from allstep._optim import state_format
from allstep._optim.state import State
from allstep._replica import stock_optimizers
from allstep._replica.replica import Replica

Sharding = Literal["auto", "on", "off"]

# How torch.optim computes an update is its own affair. The others are refused if they are set.
_IGNORED = ("fused", "foreach")
_READ_BY_THE_CORE = (
    "amsgrad",
    "maximize",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
)


def _find_replica(params: list[Any]) -> Replica:
    def tensors() -> Iterator[Tensor]:
        for entry in params:
            for item in entry["params"] if isinstance(entry, dict) else [entry]:
                yield item[1] if isinstance(item, tuple) else item

    replicas = stock_optimizers.replicas_of(tensors)
    if len(replicas) != 1:
        raise _core.Error(
            "allstep's optimizers work on the parameters of one Replica: make "
            "replica = allstep.Replica(group, model) first, and pass that"
        )
    return replicas[0]


def _listed(params: ParamsT | nn.Module) -> list[Any]:
    """The same groups, in lists that can be read twice."""
    if isinstance(params, nn.Module):
        return [*params.parameters()]
    if isinstance(params, Tensor | set):
        raise TypeError(f"an optimizer takes parameters in a list, not a {type(params).__name__}")
    entries: list[Any] = [*params]
    for entry in entries:
        if isinstance(entry, dict) and not isinstance(entry["params"], set):
            own = entry["params"]
            entry["params"] = [own] if isinstance(own, Tensor) else [*own]
    return entries


class Optimizer(torch.optim.Optimizer):
    """The base of SGD, Adam and AdamW, whose names, defaults and formulas are torch.optim's.

    Collective. The first argument is a replica, for all of its parameters unless `params` names
    groups; or parameters of a replica, as torch.optim takes them.

    When sharded, each rank keeps the state of, and updates, only its slice, and `step()` is
    collective. With `master_weights`, half-precision parameters are updated through float32 copies.
    """

    _algorithm: ClassVar[str]

    def __init__(
        self,
        replica: Replica | ParamsT | None,
        params: ParamsT | float | None,
        sharding: Sharding,
        others: dict[str, Any] | None = None,
        **defaults: Any,
    ) -> None:
        for option, value in (others or {}).items():
            if option in _READ_BY_THE_CORE:
                defaults[option] = value
            elif option not in _IGNORED:
                raise TypeError(f"allstep.{type(self).__name__} has no option {option}")
        if isinstance(params, int | float) or (isinstance(params, Tensor) and params.ndim == 0):
            defaults["lr"], params = params, None
        if isinstance(replica, Replica):
            groups = _listed(replica.module if params is None else params)
        else:
            groups = _listed((params or []) if replica is None else replica)
            replica = _find_replica(groups)
        super().__init__(groups, defaults)
        self._replica = replica
        self._core = _core.Optimizer(replica, self._algorithm, self.param_groups, sharding)
        self._state = State(self._core, self._algorithm)

    @property
    def state(self) -> Any:
        """Each parameter's moments, as in torch.optim. Reading an entry copies all of them."""
        return vars(self).get("_state", {})

    @state.setter
    def state(self, entries: Any) -> None:
        if "_state" in vars(self) and entries is not self._state:
            self._state.replace(dict(entries))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle has no replica, so it is torch.optim's optimizer of the same name."""
        if self.defaults.get("master_weights"):
            raise _core.Error(
                "an optimizer with master_weights cannot be pickled or copied: use state_dict()"
            )
        groups = [dict(group) for group in self.param_groups]
        for options in (*groups, defaults := dict(self.defaults)):
            state_format.complete(options, self._algorithm)
        fields = {
            "defaults": defaults,
            "state": defaultdict(dict, self.state),
            "param_groups": groups,
        }
        stock = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
        return object.__new__, (stock[self._algorithm],), fields

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for option in ("amsgrad", "maximize"):
            if param_group.get(option):
                raise ValueError(f"allstep's optimizers have no {option}: use torch.optim's")
        super().add_param_group(param_group)

    @property
    def sharded(self) -> bool:
        return self._core.sharded

    @property
    def state_bytes(self) -> int:
        """The size of this rank's momentum and moment estimates."""
        return self._core.state_bytes

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._state.flush()
        self._core.step(self.param_groups)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state on the CPU, in torch.optim's format. Never collective.

        If the state is sharded among ranks that share no memory, this raises unless
        `consolidate_state_dict()` has been called since the last step.
        """
        held = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        entries = {key: entry for key, entry in self._state.on_cpu().items() if id(key) in held}
        view, vars(self)["_state"] = self._state, entries
        try:
            state = super().state_dict()
        finally:
            self._state = view
        for group in state["param_groups"]:
            state_format.complete(group, self._algorithm)
        return state

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Collective. Lets `state_dict()` work on rank `to`, or on all, until the next step."""
        group = self._replica.group
        if to is not None and not 0 <= to < group.size:
            raise ValueError(f"there is no rank {to} among {group.size}")
        self._state.flush()
        self._core.consolidate(to is None or to == group.rank)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict()` gave here or in torch.optim. Call it on every rank."""

        # The last of the hooks, since torch.optim would round the state to its parameter's type.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, state = state_format.read(saved, self.param_groups, self._algorithm)
            self._state.forget_copy()
            self._core.load_whole(state)
            return {"state": {}, "param_groups": groups}

        with self.register_load_state_dict_pre_hook(take_state):
            super().load_state_dict(state_dict)
        self._core.set_groups(self.param_groups)


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if that is given."""

    _algorithm = "sgd"

    def __init__(
        self,
        replica: Replica | ParamsT | None = None,
        params: ParamsT | float | None = None,
        *,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        master_weights: bool = False,
        sharding: Sharding = "auto",
        **others: Any,
    ) -> None:
        super().__init__(
            replica,
            params,
            sharding,
            others,
            master_weights=master_weights,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient."""

    _algorithm = "adam"
    _default_decay: ClassVar[float] = 0.0

    def __init__(
        self,
        replica: Replica | ParamsT | None = None,
        params: ParamsT | float | None = None,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        master_weights: bool = False,
        sharding: Sharding = "auto",
        **others: Any,
    ) -> None:
        decay = self._default_decay if weight_decay is None else weight_decay
        super().__init__(
            replica,
            params,
            sharding,
            others,
            master_weights=master_weights,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=decay,
        )


class AdamW(Adam):
    """Adam with decoupled weight decay, by default 0.01."""

    _algorithm = "adamw"
    _default_decay = 1e-2
