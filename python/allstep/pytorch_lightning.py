"""The strategy of `allstep.lightning`, for scripts that `import pytorch_lightning`."""

import pytorch_lightning
from pytorch_lightning.strategies import DDPStrategy

from allstep._integrations import private_names
from allstep._integrations.lightning_strategy import StrategyMixin

__all__ = ["AllstepStrategy"]

private_names.require("pytorch_lightning", private_names.LIGHTNING, extra="lightning")


class AllstepStrategy(StrategyMixin, DDPStrategy):  # type: ignore[misc]
    """The same as `allstep.lightning.AllstepStrategy`, for the package pytorch_lightning.

    Args:
        split_stream: Whether all ranks read the same IterableDataset, as in that class.
        **options: The keywords of DDPStrategy and of `allstep.Replica`, as in that class.
    """

    _package = pytorch_lightning
