"""A Task as the trainer's loop calls it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from allstep._data import compare
from allstep._data.batch import change_leaves, leaves
from allstep._trainer.model import Placement, TrainedModel
from allstep._trainer.reading import Loaded, Selection, SplitReader
from allstep._trainer.task import InputError, Outcome, Split, Task
from allstep._trainer.workers import Workers
from allstep._util.rng import seed_beside_torch

Metric = tuple[str, Tensor, float]
# The losses, the metrics, and the names by which the ranks match losses that have no weights.
Terms = tuple[list[Tensor], list[Metric], list[str]]
# The same, and the outputs and targets to score.
Computed = tuple[list[Tensor], list[Metric], list[str], Tensor | None, Tensor | None]
# What was loaded, and its tensors on the device.
Arrived = tuple[Loaded, list[Tensor]]


def _is_plain_tensor(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided


def _as_mean(what: str, value: Any) -> Tensor:
    if isinstance(value, int | float | np.number) and not what.startswith("loss"):
        return torch.tensor(float(value), dtype=torch.float64)
    if isinstance(value, Tensor) and value.numel() == 1:
        mean = value if value.ndim == 0 else value.reshape(())
        return mean if mean.is_floating_point() else mean.double()
    found = (
        f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.60}"
    )
    raise InputError(f"the task's compute() must give means, as tensors, but its {what} {found}")


def _terms_of(losses: Any, loaded: Loaded) -> Terms:
    """A loss for each weight, if there are any, and those that have names as metrics."""
    weights, names = loaded.weights, []
    if isinstance(losses, Mapping):
        names = sorted(losses)
        means = [_as_mean(f"loss {name!r}", losses[name]) for name in names]
    else:
        listed = losses if isinstance(losses, list | tuple) else [losses]
        means = [_as_mean("loss", loss) for loss in listed]
    if not weights:
        own = [
            (name, mean, float(loaded.samples)) for name, mean in zip(names, means, strict=False)
        ]
        return means, [metric for metric in own if metric[0] != "loss"], names
    if loaded.terms is not None and loaded.terms != names:
        raise InputError(
            f"the task's weights() are for {loaded.terms}, so compute() must give a dict of just "
            f"those losses, not {names or 'losses without names'}"
        )
    if loaded.terms is None and len(weights) > 1 and names:
        raise InputError("the task's compute() names its losses, so weights() must name them too")
    shared = len(weights) == 1 and len(means) > 1
    each = weights * len(means) if shared else weights
    metrics = [it for it in zip(names, means, each, strict=False) if it[0] != "loss"]
    return [sum(means[1:], means[0])] if shared else means, metrics, []


class TaskRunner:
    def __init__(self, task: Task, placement: Placement, workers: int) -> None:
        self._task, self._placement = task, placement
        self._device = placement.group.device
        self._readers = {
            split: SplitReader(task, split, dataset, placement.seed)
            for split in get_args(Split)
            if (dataset := task.dataset(split)) is not None
        }
        self._comparisons = {split: compare.Comparison(placement.group) for split in self._readers}
        self._compared_epochs: dict[Split, int] = {}
        if all(reader.is_stream for reader in self._readers.values()):
            workers = min(workers, 1)  # Each further one would read the whole stream again.
        # Forked now, the workers have no copy of the model, and none of the job's locks.
        self._read = Workers(self._read_here, workers).read if workers else self._read_here
        for split, reader in self._readers.items():
            if placement.group._is_elastic and reader.size and not reader.may_differ:
                found = self._probe(split, 0, compare.Probe(compare.spread_indices(reader.size)))
                compare.describe_samples(placement.group, f"the task's {split} data", found)

    def _probe(self, split: Split, epoch: int, probe: compare.Probe) -> Any:
        return self._read(Selection(split, [], [], epoch, False, probe)).batch

    def _read_here(self, selection: Selection) -> Loaded:
        return self._readers[selection.split].read(selection)

    def size(self, split: Split) -> int:
        return self._readers[split].size if split in self._readers else 0

    def is_stream(self, split: Split) -> bool:
        return split in self._readers and self._readers[split].is_stream

    def build_model(self) -> TrainedModel:
        seed_beside_torch(self._placement.seed)
        module = self._task.model = self._task.build_model()
        if not isinstance(module, nn.Module):
            raise InputError(
                f"the task's build_model() must return an nn.Module, not {module!r:.60}"
            )
        self._model = TrainedModel(module, self._placement)
        self._is_always_collective = bool(self._task.collective())
        return self._model

    def collective(self) -> bool:
        return self._is_always_collective or self._model.collective

    def costs(self) -> Tensor | None:
        costs = self._task.costs()
        return None if costs is None else torch.as_tensor(costs)

    def load(
        self, split: Split, indices: Sequence[int], seeds: Sequence[int], epoch: int
    ) -> Loaded:
        loaded = self._read(Selection(split, indices, seeds, epoch, self.collective()))
        if self._compared_epochs.get(split) != epoch:
            self._compared_epochs[split] = epoch
            self._compare_with_other_ranks(split, epoch)
        return loaded

    def _compare_with_other_ranks(self, split: Split, epoch: int) -> None:
        reader, comparison = self._readers[split], self._comparisons[split]
        if self._placement.group.size == 1 or reader.may_differ or reader.size == 0:
            return
        probe = comparison.probe(compare.spread_indices(reader.size))
        found = self._probe(split, epoch, probe)
        comparison.declare(probe, found, f"the task's {split} data in epoch {epoch}")

    def tensors_to_move(self, loaded: Loaded) -> list[Tensor]:
        """On a CPU they stay, but show the trainer whether compute() has changed them in place."""
        if self._device.type == "cpu":
            return [*filter(_is_plain_tensor, leaves(loaded.batch))]
        found: list[Tensor] = []

        def note(leaf: Any) -> Any:
            if _is_plain_tensor(leaf):
                found.append(leaf)
            return leaf

        change_leaves(loaded.batch, note)
        return found

    def _on_device(self, loaded: Loaded, moved: list[Tensor]) -> Any:
        if self._device.type == "cpu":
            return loaded.batch
        tensors = iter(moved)

        def move(leaf: Any) -> Any:
            if _is_plain_tensor(leaf):
                return next(tensors)
            return leaf.to(self._device) if hasattr(leaf, "to") else leaf

        return change_leaves(loaded.batch, move)

    def _is_idle(self, loaded: Loaded) -> bool:
        """SyncBatchNorm needs all ranks only in training."""
        return not (loaded.samples or self._is_always_collective or self._model.module.training)

    def compute(self, arrived: Arrived) -> Computed:
        loaded = arrived[0]
        if self._is_idle(loaded):
            return [torch.zeros(())] * max(len(loaded.weights), 1), [], [], None, None
        result = self._model.call(self._task.compute, self._on_device(*arrived), loaded.samples)
        # transformers' outputs have their loss among other things.
        outcome = (
            result if isinstance(result, Outcome) else Outcome(getattr(result, "loss", result))
        )
        losses, metrics, names = _terms_of(outcome.losses, loaded)
        for name, figure in outcome.metrics.items():
            mean, weight = figure if isinstance(figure, tuple) else (figure, loaded.samples)
            metrics.append((name, _as_mean(f"metric {name!r}", mean), float(weight)))
        if not all(isinstance(it, Tensor | None) for it in (outcome.outputs, outcome.targets)):
            raise InputError("the task's compute() must give its outputs and targets as tensors")
        return losses, metrics, names, outcome.outputs, outcome.targets

    def predict(self, arrived: Arrived) -> dict[str, Any]:
        if self._is_idle(arrived[0]):
            return {}
        columns = self._task.predict(self._on_device(*arrived))
        if not isinstance(columns, Mapping):
            raise InputError(
                f"the task's predict() must give a dict of columns, not a {type(columns).__name__}"
            )
        return {str(name): [*it] if isinstance(it, tuple) else it for name, it in columns.items()}

    def name(self, split: Split, index: int) -> str | None:
        name = self._task.name(split, index)
        return None if name is None else str(name)

    def fingerprint(self) -> str | None:
        text = self._task.fingerprint()
        return None if text is None else str(text)

    def save_with_model(self, folder: Path) -> None:
        self._task.save_with_model(folder)
