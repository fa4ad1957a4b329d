"""A model and its data, for `allstep train` and its sibling commands."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn
from torch.utils import data

from allstep import _core

Split = Literal["train", "validation", "test"]
Losses = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
Weights = SupportsFloat | Sequence[SupportsFloat] | Mapping[str, SupportsFloat]

_REQUIRED: Any = object()


class InputError(_core.Error):
    """Something that the user must correct. The trainer prints it once, and exits with code 2."""


class Settings:
    """The config's [task] table. A key that is never asked for is reported as misspelt."""

    def __init__(self, table: _core.TaskSettings) -> None:
        self._table = table

    def __contains__(self, key: str) -> bool:
        return self._table.has(key)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Without a default the key is required. With a bool, int, float or str it has its type."""
        if default is not _REQUIRED and key not in self:
            return default
        is_plain = type(default) in (bool, int, float, str)
        return self._table.read(key, type(default).__name__ if is_plain else "any")

    def path(self, key: str, default: Any = _REQUIRED) -> Any:
        """A Path. A relative one starts where those of the built-in keys do."""
        if default is not _REQUIRED and key not in self:
            return default
        return self._table.read(key, "path")


@dataclass(frozen=True)
class TaskContext:
    """What a task is made from."""

    group: _core.Group
    settings: Settings
    dtype: torch.dtype  # Of the model's weights, and so of floating-point inputs.
    input: Path | None  # --input of eval and predict, which the task should take for its test data.


@dataclass
class Outcome:
    """Losses, and figures to report: each a mean over the samples, or a (mean, weight) pair."""

    losses: Losses
    metrics: Mapping[str, SupportsFloat | tuple[SupportsFloat, SupportsFloat]] = field(
        default_factory=dict
    )


class Task(ABC):
    """Name a subclass in task.program. The trainer does the rest: loop, checkpoints, reports."""

    model: Any  # What build_model() gave, on the device.

    def __init__(self, context: TaskContext) -> None:
        self.context = context

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Called once, with the random generators seeded. The trainer converts and moves it."""

    @abstractmethod
    def dataset(self, split: Split) -> data.Dataset[Any] | Sequence[Any] | None:
        """None for a split that the task does not have. A sample that is None is skipped."""

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch. Like weights(), it may run in a worker, which has no model."""
        return data.default_collate(samples)

    def weights(self, batch: Any) -> Weights | None:
        """What the losses will be means over: one number, or one for each.

        With None, training reads that from their graphs, and evaluation goes by the samples.
        """
        return None

    @abstractmethod
    def compute(self, batch: Any) -> Losses | Outcome:
        """Runs the model, in training and in evaluation. The sum of the losses is minimised."""

    def predict(self, batch: Any) -> Mapping[str, Any]:
        """For allstep predict: named columns, each a tensor or a list with an entry per sample."""
        raise InputError(f"{type(self).__name__} has no predict()")

    def name(self, split: Split, index: int) -> str | None:
        """What predictions call a sample, in place of its index."""
        return None

    def collective(self) -> bool:
        """Whether compute() holds collectives other than SyncBatchNorm's.

        A rank without samples then computes a batch of zero rows.
        """
        return False

    def costs(self) -> Tensor | Sequence[float] | None:
        """What each training sample costs, such as its length. The ranks split a batch's cost."""
        return None

    def fingerprint(self) -> str | None:
        """Text that changes when the data does. None stands for the number of training samples."""
        return None

    def save_with_model(self, folder: Path) -> None:  # noqa: B027
        """Writes what belongs beside model.safetensors. Only rank 0 calls it."""
