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
        """Returns the value of a key.

        Args:
            key: The key's name within the table.
            default: The result if the config lacks the key, which is required without it. If it is
                a bool, int, float or str, the config's value must have that type too.
        """
        if default is not _REQUIRED and key not in self:
            return default
        is_plain = type(default) in (bool, int, float, str)
        return self._table.read(key, type(default).__name__ if is_plain else "any")

    def path(self, key: str, default: Any = _REQUIRED) -> Any:
        """Returns the value of a key as a Path. A relative one starts where the built-in keys' do.

        Args:
            key: The key's name within the table.
            default: The result if the config lacks the key, which is required without it.
        """
        if default is not _REQUIRED and key not in self:
            return default
        return self._table.read(key, "path")


@dataclass(frozen=True)
class TaskContext:
    """What the trainer tells a `Task` when it makes it.

    Args:
        group: The ranks of the job.
        settings: The config's `[task]` table.
        dtype: The type of the model's weights, which floating-point inputs need too.
        input: The `--input` of `allstep eval` and `allstep predict`, which the task should take for
            its test data.
    """

    group: _core.Group
    settings: Settings
    dtype: torch.dtype
    input: Path | None


@dataclass
class Outcome:
    """What `Task.compute()` returns when it has figures to report beside its losses.

    Args:
        losses: A loss, or a list or dict of losses, whose sum is minimised.
        metrics: The figures by name. Each is a mean over the samples, or a pair of a mean and what
            that is the mean over.
        outputs: What evaluation compares with `targets` over the whole split: logits of the shape
            `[rows, classes]`, which give `f1` and `auc`, or values, which give `mae` and `r2`.
        targets: Each row's class as an integer, where a negative one does not count, or
            floating-point values of the outputs' shape.
    """

    losses: Losses
    metrics: Mapping[str, SupportsFloat | tuple[SupportsFloat, SupportsFloat]] = field(
        default_factory=dict
    )
    outputs: Tensor | None = None
    targets: Tensor | None = None


class Task(ABC):
    """A model with its data and its losses, for `allstep train`, `eval` and `predict`.

    Name the file of a subclass in the config's `task.program`. The trainer provides the loop, the
    checkpoints and the reports.

    Args:
        context: The group and the task's settings, which are kept as the attribute `context`.

    Attributes:
        model: What `build_model()` has returned, on the device.
    """

    model: Any

    def __init__(self, context: TaskContext) -> None:
        self.context = context

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the model. It is called once, with the random generators seeded.

        The trainer converts the model to the config's type, and moves it to the device.
        """

    @abstractmethod
    def dataset(self, split: Split) -> data.Dataset[Any] | Sequence[Any] | None:
        """Returns the whole data set of a split, or None if the task does not have that split.

        A sample that is None is skipped.

        Args:
            split: Which data is asked for.
        """

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch of any structure. It may run in a worker process, which has no model.

        Args:
            samples: Items of the data set.
        """
        return data.default_collate(samples)

    def weights(self, batch: Any) -> Weights | None:
        """Tells what the losses will be means over. It may run in a worker, which has no model.

        Args:
            batch: What `collate()` has returned.

        Returns:
            One number, or one for each loss. With None, training reads the counts from the losses'
            graphs, and evaluation goes by the samples.
        """
        return None

    @abstractmethod
    def compute(self, batch: Any) -> Losses | Outcome:
        """Runs the model, in training and in evaluation.

        Args:
            batch: What `collate()` has returned, with its tensors on the device.

        Returns:
            A loss, a list or dict of losses, or an `Outcome`. Their sum is minimised.
        """

    def predict(self, batch: Any) -> Mapping[str, Any]:
        """Computes what `allstep predict` writes.

        Args:
            batch: What `collate()` has returned, with its tensors on the device.

        Returns:
            Columns by name. Each is a tensor or a list, with an entry for each sample.
        """
        raise InputError(f"{type(self).__name__} has no predict()")

    def name(self, split: Split, index: int) -> str | None:
        """Returns what predictions call a sample, such as its file. With None they give its index.

        Args:
            split: The data that the sample is from.
            index: The sample's index in that data set.
        """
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
        """Writes what belongs beside model.safetensors, such as a vocabulary. Only rank 0 calls it.

        Args:
            folder: The folder that the model is written to.
        """
