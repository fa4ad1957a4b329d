"""Prepares a process that `allstep verify` has started."""

import random
from typing import Any

import numpy as np
from torch.optim import optimizer

from allstep import _core
from allstep._replica import stock_optimizers
from allstep._verify.layers import LayerWatch

# Meta-learning updates the weights on each rank alone, but not this often before its first step.
_MOST_UPDATES_WITHOUT_REPLICA = 100


def prepare() -> None:
    verifier = _core.active_verifier()
    if verifier is None:
        return
    if (seed := verifier.seed_if_unseeded()) is not None:
        random.seed(seed)
        np.random.seed(seed)
    LayerWatch(verifier).register()
    updates = 0

    def count_update(*_: Any) -> None:
        nonlocal updates
        updates += 1
        if updates == _MOST_UPDATES_WITHOUT_REPLICA and not stock_optimizers.live_replicas():
            verifier.give_up("its optimizer steps without a Replica or one of allstep's adapters")

    optimizer.register_optimizer_step_post_hook(count_update)
