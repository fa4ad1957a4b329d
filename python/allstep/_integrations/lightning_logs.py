"""Makes what a LightningModule logs the figure of all ranks' samples, each counted once."""

import math
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor

from allstep import _core

_STEPS = ("training_step", "validation_step", "test_step")
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


class Results(_ResultCollection):
    """Ranks join their values by name once the step is over, so they may log different ones."""

    def __init__(self, training: bool, group: _core.Group) -> None:
        super().__init__(training)
        self.is_on_filler = False
        self._group = group
        self._logging: dict[str, Any] | None = None
        self._of_step: dict[str, int | None] = {}  # With the batch size, if it was given.
        self._of_epoch: set[str] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        is_ours = (
            isinstance(value, Tensor)
            and self.batch is not None
            and (fx in _STEPS or not options["on_step"])
            and not options["rank_zero_only"]
            and options["sync_dist_group"] is None
        )
        self._logging = options if is_ours else None
        super().log(fx, name, value, **({**options, "sync_dist": False} if is_ours else options))

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        if (options := self._logging) is not None:
            if self.is_on_filler:
                neutral = _NEUTRAL[self[key].meta.reduce_fx.__name__]
                value, batch_size = torch.tensor(neutral, device=value.device), 0
            if options["on_step"] and options["sync_dist"]:
                self._of_step[key] = 0 if self.is_on_filler else options["batch_size"]
            if options["on_epoch"]:
                self._of_epoch.add(key)
        super().update_metrics(key, value, batch_size)

    def join_step(self, weight: float) -> None:
        """Collective. `weight` serves for the values that were logged without a batch size."""
        logged, self._of_step = self._of_step, {}
        if not self._group.any(bool(logged), label="the logs of a step"):
            return
        own = {}
        for key, size in logged.items():
            value, count = float(self[key]._forward_cache), weight if size is None else float(size)
            is_mean = self[key].meta.is_mean_reduction
            own[key] = ((value * count if count else 0.0) if is_mean else value, count)
        for metric, joined in self._join(own):
            metric._forward_cache = joined

    def join_epoch(self) -> None:
        """Collective."""
        logged, self._of_epoch = self._of_epoch, set()
        own = {
            key: (float(self[key].value), float(getattr(self[key], "cumulated_batch_size", 1)))
            for key in logged & self.keys()
        }
        for metric, joined in self._join(own):
            metric._computed = joined

    def _join(self, own: dict[str, tuple[float, float]]) -> list[tuple[Any, Tensor]]:
        """From each key's sum and count, or its extreme."""
        ranks = _core.gather_each(self._group, own, label="logged values")
        joined = []
        for key, metric in self.items():
            if not (parts := [logged[key] for logged in ranks if key in logged]):
                continue
            values, counts = torch.tensor(parts, dtype=torch.float64, device="cpu").unbind(1)
            meta = metric.meta
            value = (
                values.sum() / counts.sum() if meta.is_mean_reduction else meta.reduce_fx(values)
            )
            metric.has_reset = False
            joined.append((metric, value.to(metric.value)))
        return joined
