"""torch's ZeroRedundancyOptimizer, whose own state_dict() needs all state sent to one rank."""

import sys
from typing import Any

import torch


def is_zero_optimizer(value: object) -> bool:
    package = sys.modules.get("torch.distributed.optim")
    return package is not None and isinstance(value, package.ZeroRedundancyOptimizer)


class LocalState:
    """The optimizer's state dict, with the state of this rank's parameters alone."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        own = self._optimizer.optim.state
        parameters = (it for group in self._optimizer.param_groups for it in group["params"])
        state = {index: own[it] for index, it in enumerate(parameters) if it in own}
        return {**torch.optim.Optimizer.state_dict(self._optimizer), "state": state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.optim.state.clear()
        self._optimizer.load_state_dict(saved)

    @staticmethod
    def merge(states: list[dict[str, Any]]) -> dict[str, Any]:
        merged = {index: it for state in states for index, it in state["state"].items()}
        return {**states[0], "state": merged}
