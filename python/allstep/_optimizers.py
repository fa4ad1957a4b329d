from collections.abc import Callable
from typing import Any, ClassVar, Literal, NoReturn, overload

import torch
from torch.optim.optimizer import ParamsT

from allstep import _core
from allstep._replica import Replica

Sharding = Literal["auto", "on", "off"]


class Optimizer(torch.optim.Optimizer):
    """The base of SGD, Adam and AdamW, whose names, defaults and formulas are torch.optim's.

    When sharded, each rank keeps the state of, and updates, only its slice. `step()` is then
    collective and uses the gradients up, and reading `.grad` raises: clip through the replica.
    """

    _algorithm: ClassVar[str]

    def __init__(
        self, replica: Replica, params: ParamsT | None, sharding: Sharding, **defaults: Any
    ) -> None:
        super().__init__(replica.module.parameters() if params is None else params, defaults)
        self._core = _core.Optimizer(replica, self._algorithm, self.param_groups, sharding)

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
        self._core.step(self.param_groups)
        return loss

    def state_dict(self) -> NoReturn:
        raise _core.Error(
            "no rank has all of this optimizer's state: track it in allstep.Checkpoints"
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        self.state_dict()


class SGD(Optimizer):
    """Collective. For all of the replica's parameters, unless `params` names groups."""

    _algorithm = "sgd"

    def __init__(
        self,
        replica: Replica,
        params: ParamsT | None = None,
        *,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        sharding: Sharding = "auto",
    ) -> None:
        super().__init__(
            replica,
            params,
            sharding,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )


class Adam(Optimizer):
    """Collective. For all of the replica's parameters, unless `params` names groups."""

    _algorithm = "adam"
    _default_decay: ClassVar[float] = 0.0

    def __init__(
        self,
        replica: Replica,
        params: ParamsT | None = None,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        sharding: Sharding = "auto",
    ) -> None:
        decay = self._default_decay if weight_decay is None else weight_decay
        super().__init__(replica, params, sharding, lr=lr, betas=betas, eps=eps, weight_decay=decay)


class AdamW(Adam):
    """Adam with decoupled weight decay, by default 0.01."""

    _algorithm = "adamw"
    _default_decay = 1e-2
