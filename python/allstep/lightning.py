"""PyTorch Lightning on allstep: `Trainer(strategy=allstep.lightning.AllstepStrategy())`."""

import importlib
import sys
from typing import Any

import lightning.pytorch
from lightning.pytorch.strategies import DDPStrategy

from allstep._integrations import private_names
from allstep._integrations.lightning_strategy import StrategyMixin

__all__ = ["AllstepStrategy"]

private_names.require("lightning.pytorch", private_names.LIGHTNING, extra="lightning")


class AllstepStrategy(StrategyMixin, DDPStrategy):
    """Makes N ranks get the result of one process whose batches are N times the loader's.

    What a loss is the mean over is read from its graph. Where that does not show it,
    `training_step` returns `{"loss": loss, "weight": count}`. It may return None on any rank.

    Args:
        split_stream: True says that all ranks read the same IterableDataset, of which each keeps
            its share. Otherwise a stream is each rank's own, and may end at any step.
        **options: The keywords of Lightning's DDPStrategy, such as `timeout`, and those of
            `allstep.Replica`, such as `batch_norm`.
    """

    _package = lightning.pytorch

    def __new__(cls, **options: Any) -> Any:
        # The package pytorch_lightning is a copy of all classes, and takes only its own.
        is_for_twin = _has_modules("pytorch_lightning") and not _has_modules("lightning.pytorch")
        if cls is AllstepStrategy and is_for_twin:
            return importlib.import_module("allstep.pytorch_lightning").AllstepStrategy(**options)
        return super().__new__(cls)

    def __repr__(self) -> str:
        """pytorch_lightning shows this as it refuses the strategy."""
        return "<AllstepStrategy for `import lightning`; allstep.pytorch_lightning has the other>"


def _has_modules(package: str) -> bool:
    """Whether the script has defined a LightningModule of that package."""
    return package in sys.modules and bool(sys.modules[package].LightningModule.__subclasses__())
