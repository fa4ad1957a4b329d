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
    """Collective. The base of `SGD`, `Adam` and `AdamW`, which have torch.optim's formulas.

    These are subclasses of `torch.optim.Optimizer`, so schedulers work with them. Unlike torch's,
    they can be sharded: each rank then keeps the state of only its slice of the parameters, and
    updates only that.

    Args:
        replica: The replica to train, or its parameters as torch.optim takes them.
        params: Some of the replica's parameters, or groups of them. None stands for all.
        sharding: Whether to shard. "auto" does so on GPUs and on shared memory, if there are
            several ranks and the optimizer has all trainable parameters.
        others: The keywords of torch's optimizer that the subclass has no parameter for.
        **defaults: The options of the groups that do not set their own, such as `lr`.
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
        if replica._sharded:
            raise _core.Error(
                f"allstep.{type(self).__name__} cannot update a model after fully_shard(): use "
                f"torch.optim.{type(self).__name__}, whose state is then sharded too"
            )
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
        """Adds parameters of the same replica to those that are trained. Call it on every rank.

        Args:
            param_group: A dict with the parameters as "params", and any options of their own.
        """
        for option in ("amsgrad", "maximize"):
            if param_group.get(option):
                raise ValueError(f"allstep's optimizers have no {option}: use torch.optim's")
        super().add_param_group(param_group)

    @property
    def sharded(self) -> bool:
        """Whether each rank keeps the state of, and updates, only its slice of the parameters."""
        return self._core.sharded

    @property
    def state_bytes(self) -> int:
        """The size in bytes of this rank's momentum and moment estimates."""
        return self._core.state_bytes

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates the parameters. If the optimizer is sharded, this is collective.

        Args:
            closure: A function that computes the gradients first, and returns the loss.

        Returns:
            What the closure has returned, or None.
        """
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
        """Collective. Collects the sharded state, so that `state_dict()` works until the next step.

        Args:
            to: The rank that will call `state_dict()`. None stands for all ranks.
        """
        group = self._replica.group
        if to is not None and not 0 <= to < group.size:
            raise ValueError(f"there is no rank {to} among {group.size}")
        self._state.flush()
        self._core.consolidate(to is None or to == group.rank)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state and the options. Call it on every rank, with the same state.

        Args:
            state_dict: What `state_dict()` has returned, here or in torch's optimizer of the same
                name.
        """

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
    """Collective. Stochastic gradient descent as in `torch.optim.SGD`, which can be sharded.

    Args:
        replica: The replica to train, or its parameters as torch.optim takes them.
        params: Some of the replica's parameters, or groups of them. None stands for all.
        lr: The learning rate.
        momentum: The factor by which the running sum of gradients decays in each step.
        dampening: The part of each gradient that is kept out of that sum.
        weight_decay: The factor by which the weights are added to their gradients.
        nesterov: Whether to use Nesterov's momentum.
        master_weights: Whether half-precision parameters are updated through float32 copies.
        sharding: Whether each rank updates only its slice of the parameters: see `Optimizer`.
        **others: torch's further keywords. `fused` and `foreach` are ignored, and one that allstep
            does not implement, such as `maximize=True`, raises an error.
    """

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
    """Collective. Adam as in `torch.optim.Adam`, which can be sharded.

    Args:
        replica: The replica to train, or its parameters as torch.optim takes them.
        params: Some of the replica's parameters, or groups of them. None stands for all.
        lr: The learning rate.
        betas: The factors by which the running means of the gradient and of its square decay.
        eps: What is added to the denominator of the update, to keep it from 0.
        weight_decay: The factor by which the weights are added to their gradients. None stands for
            0.
        master_weights: Whether half-precision parameters are updated through float32 copies.
        sharding: Whether each rank updates only its slice of the parameters: see `Optimizer`.
        **others: torch's further keywords. `fused` and `foreach` are ignored, and one that allstep
            does not implement, such as `amsgrad=True`, raises an error.
    """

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
    """Collective. Adam with decoupled weight decay as in `torch.optim.AdamW`, which can be sharded.

    Args:
        replica: The replica to train, or its parameters as torch.optim takes them.
        params: Some of the replica's parameters, or groups of them. None stands for all.
        lr: The learning rate.
        betas: The factors by which the running means of the gradient and of its square decay.
        eps: What is added to the denominator of the update, to keep it from 0.
        weight_decay: Each step shrinks the weights by this times `lr`. None stands for 0.01.
        master_weights: Whether half-precision parameters are updated through float32 copies.
        sharding: Whether each rank updates only its slice of the parameters: see `Optimizer`.
        **others: torch's further keywords, as for `Adam`.
    """

    _algorithm = "adamw"
    _default_decay = 1e-2
