"""Between the state of allstep's optimizers and the state dicts of torch.optim's."""

from typing import Any

import torch

from allstep._core import ParameterState

Options = dict[str, Any]

# These say how an update is computed, not what it is, so a loaded optimizer keeps its own.
_METHODS = ("foreach", "fused", "capturable", "differentiable", "master_weights")
_MASTER = "master_weight"


def _moments(algorithm: str) -> set[str]:
    return {"momentum_buffer"} if algorithm == "sgd" else {"exp_avg", "exp_avg_sq"}


def entry_of(state: ParameterState, algorithm: str) -> dict[str, Any]:
    if algorithm == "sgd":
        return state.kinds
    return {"step": torch.tensor(float(state.steps), dtype=torch.float32), **state.kinds}


def complete(group: Options, algorithm: str) -> None:
    """Gives a group the options that it would have in torch.optim."""
    usual: Options = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
    if algorithm != "sgd":
        usual.update(amsgrad=False, capturable=False, decoupled_weight_decay=algorithm == "adamw")
    for option, value in usual.items():
        group.setdefault(option, value)
    if not group.get("master_weights"):
        group.pop("master_weights", None)


def _read_options(saved: Options, own: Options, algorithm: str) -> Options:
    for option in ("amsgrad", "maximize"):
        if saved.get(option):
            raise ValueError(
                f"the state is of an optimizer with {option}, which allstep's have not: use "
                "torch.optim's"
            )
    rule = ("momentum", "dampening") if algorithm == "sgd" else ("betas", "eps")
    if missing := [option for option in ("lr", "weight_decay", *rule) if option not in saved]:
        raise ValueError(f"the state is of another kind of optimizer: it has no {missing[0]}")
    options = {option: value for option, value in saved.items() if option not in _METHODS}
    options.update({option: own[option] for option in _METHODS if option in own})
    if algorithm == "adamw":
        options["decoupled_weight_decay"] = True
    return options


def read_entry(entry: dict[str, Any], parameter: torch.Tensor, algorithm: str) -> ParameterState:
    steps = 1 if algorithm == "sgd" else entry.get("step")
    kinds = {kind: value for kind, value in entry.items() if kind != "step"}
    moments = kinds.keys() - {_MASTER}
    if steps is None or (moments != _moments(algorithm) and (moments or algorithm != "sgd")):
        raise ValueError(f"the state is of another kind of optimizer: it has {', '.join(entry)}")
    # SGD's momentum is sparse if the gradients were.
    return ParameterState(parameter, int(steps), {k: v.to_dense() for k, v in kinds.items()})


def read(
    saved: dict[str, Any], groups: list[Options], algorithm: str
) -> tuple[list[Options], list[ParameterState]]:
    """The options and the state that a state dict has for `groups`. Raises if it does not fit."""
    if "state" not in saved or "param_groups" not in saved:
        raise ValueError("an optimizer's state dict has the keys 'state' and 'param_groups'")
    theirs, ours = ([len(it["params"]) for it in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(f"the state has groups of {theirs} parameters, but the optimizer {ours}")
    options, state = [], []
    for group, own in zip(saved["param_groups"], groups, strict=True):
        options.append(_read_options(group, own, algorithm))
        for key, parameter in zip(group["params"], own["params"], strict=True):
            entry = {k: v for k, v in saved["state"].get(key, {}).items() if v is not None}
            if entry:
                state.append(read_entry(entry, parameter, algorithm))
    return options, state
