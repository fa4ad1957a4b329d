"""Makes what a LightningModule logs the figure of all ranks' samples, each counted once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from allstep import _core
from allstep._integrations.figures import Figure, join_figures
from allstep._integrations.formulas import Formula, Formulas
from allstep._integrations.gathering import counts_a_filler, has_filler, rows_in
from allstep._integrations.local_batch import LocalBatch, Pass

_REDUCTIONS = ("mean", "sum", "max", "min")
_OWN_OPTIONS = ("batch_size", "sync_dist", "sync_dist_fn", "sync_dist_group", "reduce_fx")


@dataclass
class _Call:
    value: Any  # A tensor or a Metric.
    number: Tensor
    formula: Formula | None
    reduction: str
    options: dict[str, Any]


class Logs:
    """Holds back the calls of log() until the step or the epoch is over.

    Then every rank makes the calls that any has made, with the values of the global batch. So ranks
    may log different names, and Lightning's own sums over an epoch are those of one process.
    """

    def __init__(self, group: _core.Group, connector: Any) -> None:
        self.losses: list[_core.GlobalLoss] = []
        self.weight: float | None = None  # If the step has returned one.
        self.calls = 0  # The collectives that joining has taken.
        self._group, self._connector = group, connector
        self._full_rows = 0  # Of the largest share so far.
        self._batch: LocalBatch | None = None
        self._has_joined_epoch = False
        self._held: dict[str, _Call] = {}
        self._formulas: Formulas | None = None
        self._watches_training = True
        self._training_keys: set[str] = set()

    def begin_batch(self, batch: LocalBatch) -> None:
        self._batch, self.weight, self._has_joined_epoch = batch, None, False
        self._full_rows = max(self._full_rows, batch.rows)

    def end_batch(self) -> None:
        self._batch, self.losses = None, []

    @contextmanager
    def watching(self, is_training: bool) -> Iterator[None]:
        """Watching slows a step down, so it ends for a training step that logs only its loss."""
        if self._group.size == 1 or not self._batch or (is_training and not self._watches_training):
            yield
            return
        try:
            with Formulas(self._batch.rows) as self._formulas:
                yield
        finally:
            self._formulas = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(
        self, results: Any, log: Callable[..., None], fx: str, name: str, value: Any, **options: Any
    ) -> None:
        number = value if isinstance(value, Tensor) else value._forward_cache
        reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"])
        reduction = "mean" if reduction == "avg" else reduction
        is_at_epoch_end = fx.endswith("_epoch_end") and not self._has_joined_epoch
        has_number = isinstance(value, Tensor) or (options["on_step"] and torch.is_tensor(number))
        if (
            not (self._batch or is_at_epoch_end)
            or not (has_number and number.numel() == 1 and reduction in _REDUCTIONS)
            or options["rank_zero_only"]
            or options["sync_dist_group"] is not None
        ):
            return log(fx, name, value, **options)
        formula = self._formulas.of(value) if self._formulas else None
        options |= {"fx": fx, "name": name, "dataloader_idx": results.dataloader_idx}
        if self._batch is None:  # The next callback may read it before the ranks have joined it.
            self._connector._callback_metrics[name] = number
        repeats = sum(key.startswith(f"{fx}.{name} ") for key in self._held)
        self._held[f"{fx}.{name} {repeats}"] = _Call(value, number, formula, reduction, options)

    def join(self, results: Any) -> None:
        """Collective. For the batch at hand."""
        if self._group.size == 1 or (batch := self._batch) is None:
            return
        default = batch.rows if self.weight is None else self.weight
        calls = {} if batch.is_filler else self._held
        joined = self._join(results, calls, lambda call: call.reduction, default, batch.rows)
        means = {key: it.value for key, it in joined.items() if it.reduction == "mean"}
        if results.training and not means.keys() <= self._training_keys:
            self._watches_training = bool(self._training_keys) or not all(
                any(value.equal(loss.value) for loss in self.losses) for value in means.values()
            )
            self._training_keys |= means.keys()
        self.losses = []

    def join_epoch(self, results: Any, passes: list[Pass]) -> None:
        """Collective. A value that differs between the ranks is a figure of each one's samples."""
        self._has_joined_epoch = True
        if self._group.size == 1:
            return
        own = {key: float(call.number) for key, call in self._held.items()}
        ranks = _core.gather_each(self._group, (own, has_filler(passes)), label="logged values")
        reductions = {}
        for key in {key for values, _ in ranks for key in values}:
            differs = len({repr(values[key]) for values, _ in ranks if key in values}) > 1
            call = self._held.get(key)
            if call and (differs or call.options["sync_dist"]):
                reductions[id(call)] = call.reduction
            if (
                differs
                and call
                and call.reduction in ("mean", "sum")
                and any(it[1] for it in ranks)
            ):
                raise counts_a_filler(
                    f"what {call.options['fx']}() logs as {call.options['name']!r}",
                    "Log it in the step with on_epoch=True, or compute it from self.all_gather() "
                    "of one row for each sample. If it does not depend on the samples, log it with "
                    "rank_zero_only=True",
                )
        rows = rows_in(passes) or 1e-300  # A rank that had no samples may still be the only one.
        self._join(results, self._held, lambda call: reductions.get(id(call), "max"), rows, 1)

    def _part_of_global_size(self, size: float) -> float:
        """A constant batch_size counts a short batch in full, also for the ranks with fillers."""
        batch = self._batch
        if batch and batch.split_among and batch.rows != size == self._full_rows:
            return size * self._group.size / batch.split_among
        return float(size)

    def _join(
        self,
        results: Any,
        calls: dict[str, _Call],
        reduction_of: Callable[[_Call], str],
        weight: float,
        rows: int,
    ) -> dict[str, Figure]:
        own = {}
        for key, call in calls.items():
            size = call.options["batch_size"]
            shared = {name: it for name, it in call.options.items() if name not in _OWN_OPTIONS}
            details = shared | {"reduce_fx": call.reduction}, isinstance(call.value, Tensor)
            own[key] = Figure(
                call.number,
                weight if size is None else float(size),
                reduction_of(call),
                call.formula,
                details,
                samples=rows if size is None else self._part_of_global_size(size),
            )
        held, self._held, before = self._held, {}, self._group._calls
        joined = join_figures(self._group, own, self.losses)
        self.calls += self._group._calls - before
        for key, figure in joined.items():
            options, is_tensor = dict(figure.details[0]), figure.details[1]
            value: Any = figure.value
            if key not in held or held[key].number.dtype != torch.float64:
                value = value.to(torch.get_default_dtype())
            if not is_tensor:
                if key not in held:
                    continue
                held[key].value._forward_cache, value = value, held[key].value
            results.dataloader_idx = options.pop("dataloader_idx")
            # The value is global already, and Lightning would warn without sync_dist.
            options |= {"sync_dist": True, "sync_dist_fn": _as_it_is, "value": value}
            type(results).log(results, batch_size=round(figure.samples), **options)
        return joined


def _as_it_is(value: Tensor, **_: Any) -> Tensor:
    return value
