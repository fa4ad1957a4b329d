"""All that a replica uses of FSDP2 beyond its documented interface.

A unit is the parameters of one call of fully_shard(), which FSDP2 gathers together, and whose
gradients it sums together. FSDP2 expects all ranks to do so for the same units in the same order.
A `Unit` lets any rank take part in either at any time, without disturbing its own pass.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# The gradients of a unit's whole parameters, by their places in it.
Gradients = dict[int, Tensor]


def is_sharded(module: nn.Module) -> bool:
    """Whether fully_shard() was called on the module itself."""
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and isinstance(module, package.FSDPModule)


def states_in(module: nn.Module) -> dict[str, Any]:
    """FSDP2's state for each call of fully_shard(), by its first module's path, outermost first."""
    paths: dict[Any, str] = {}
    for path, part in module.named_modules():
        if is_sharded(part):
            paths.setdefault(part._get_fsdp_state(), path)
    return {path: state for state, path in paths.items()}


def start(state: Any) -> None:
    """Does what the first forward pass would, which a rank without samples does not run."""
    state._lazy_init()


@contextmanager
def _swapped(owner: Any, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name, None) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def _copy_with(original: Any, **values: object) -> Any:
    changed = copy.copy(original)
    vars(changed).update(values)
    return changed


class Unit:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._stock = type(group)
        self._hooks: dict[str, Callable[..., None]] = {}

    @classmethod
    def all_of(cls, state: Any) -> "list[Unit]":
        if hasattr(state, "_fsdp_param_groups"):
            return [*map(cls, state._fsdp_param_groups)]
        return [cls(state._fsdp_param_group)] if state._fsdp_param_group else []  # torch 2.11

    def __len__(self) -> int:
        return len(self._group.fsdp_params)

    @property
    def sharded(self) -> list[Any]:
        """The DTensors that an optimizer has."""
        return [it.sharded_param for it in self._group.fsdp_params]

    @property
    def gathered(self) -> list[Tensor | None]:
        """The leaves that forward sees in their place. They exist from the first gather on."""
        return [getattr(it, "_unsharded_param", None) for it in self._group.fsdp_params]

    @property
    def mesh(self) -> Any:
        return self._group.mesh_info.mesh

    @property
    def is_tensor_parallel(self) -> bool:
        return any(it.is_dtensor for it in self._group.fsdp_params)

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return bool(self._group._use_post_forward_mesh)

    @property
    def sums_after_each_backward(self) -> bool:
        """False after set_requires_gradient_sync(False)."""
        return bool(self._group.reduce_grads)

    @property
    def sum_type(self) -> torch.dtype:
        trained = (it for it in self._group.fsdp_params if it.sharded_param.requires_grad)
        first = next(trained, self._group.fsdp_params[0])
        dtype: torch.dtype = first.reduce_dtype or first.param_dtype or first.orig_dtype
        return dtype

    def intercept(
        self, before_gather: Callable[[bool], None], after_backward: Callable[[Gradients], None]
    ) -> None:
        """`before_gather` is told whether the gather is for backward. `after_backward` is given
        this rank's gradients, in place of FSDP2's sum of them."""

        def unshard(async_op: bool = False) -> None:
            group = self._group
            for_backward = group._training_state.name == "PRE_BACKWARD"
            is_wanted = group.unshard_in_backward or not for_backward
            if is_wanted and group._all_gather_result is None and not group.is_unsharded:
                before_gather(for_backward)
            self._stock.unshard(group, async_op)

        def post_backward(*_: object) -> None:
            own, state = self.take_gradients(), self._group._training_state
            self._run_post_backward()  # Without gradients it only frees the gathered parameters.
            with _swapped(self._group, _training_state=state):
                after_backward(own)

        self._hooks = {"unshard": unshard, "post_backward": post_backward}
        vars(self._group).update(self._hooks)

    def release(self) -> None:
        """Undoes intercept(), unless a later replica has the unit."""
        for name, hook in self._hooks.items():
            if vars(self._group).get(name) is hook:
                delattr(self._group, name)
        self._hooks = {}

    def serve_gather(self) -> None:
        """Collective. Sends this rank's shards, and keeps nothing of the result."""
        group = self._group
        state = type(group._sharded_state).SHARDED
        spare = _copy_with(
            group,
            fsdp_params=[_copy_with(it, sharded_state=state) for it in group.fsdp_params],
            _sharded_state=state,
            _training_state=type(group._training_state).IDLE,
            _all_gather_result=None,
        )
        self._stock.unshard(spare)

    def take_gradients(self) -> Gradients:
        """What backward has given this rank's gathered parameters."""
        taken = {}
        for place, parameter in enumerate(self.gathered):
            if parameter is not None and parameter.grad is not None:
                taken[place], parameter.grad = parameter.grad.to_dense(), None
        return taken

    def sum_gradients(self, places: list[int], own: Gradients, targets: list[Any]) -> None:
        """Collective. Adds this rank's shard of the sum over the ranks to each target's `grad`.

        All ranks give the same `places`. This one adds zeros where it has no gradient of its `own`,
        which is emptied so that FSDP2 can free them early.
        """
        group = self._group
        dtype = next(iter(own.values())).dtype if own else self.sum_type
        parameters = []
        for place in places:
            parameter = group.fsdp_params[place]
            if place not in own:
                shape = parameter.sharded_param.shape
                own[place] = torch.zeros(shape, dtype=dtype, device=group.device)
            gathered = SimpleNamespace(grad=own.pop(place))
            parameters.append(
                _copy_with(parameter, _unsharded_param=gathered, sharded_param=targets[place])
            )
        self._run_post_backward(
            fsdp_params=parameters,
            reshard_after_backward=False,
            gradient_divide_factor=1.0,
            force_sum_reduction_for_comms=True,
            all_reduce_grads=True,
            _training_state=group._training_state,
        )

    def _run_post_backward(self, **settings: object) -> None:
        with _swapped(
            self._group, reduce_grads=True, reduce_scatter_unused_params=False, **settings
        ):
            self._stock.post_backward(self._group)

    def end_pass(self) -> None:
        self._group._to_sharded()
        self._group._training_state = type(self._group._training_state).POST_BACKWARD


def end_passes(states: list[Any], units: list[Unit]) -> None:
    """Leaves FSDP2 as a complete backward does, whether the last pass had one, had none, or failed.

    The current stream then waits for all sums. Parameters that stayed gathered would miss the next
    update.
    """
    for unit in units:
        unit.end_pass()
    for state in states:
        state._modules_to_run_forward.clear()
    for root in (state for state in states if state._is_root):
        root._state_ctx.iter_forward_root = None
        with _swapped(root._state_ctx, is_last_backward=True):
            root._root_post_backward_final_callback()
