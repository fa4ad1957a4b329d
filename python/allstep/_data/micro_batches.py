"""A share that is cut into micro-batches, and the way from any batch to the device."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch

from allstep import _core
from allstep._data.batch import change_leaves, leaves

Range = tuple[int, int]


def size_for_runtime(micro_batch_size: object) -> int:
    if micro_batch_size is None:
        return 0
    if micro_batch_size == "auto":
        return _core.AUTO_MICRO_BATCH_SIZE
    is_number = isinstance(micro_batch_size, SupportsIndex) and micro_batch_size is not True
    if not is_number or (size := operator.index(micro_batch_size)) < 1:  # type: ignore[arg-type]
        raise ValueError(
            f'micro_batch_size must be a positive whole number or "auto", not {micro_batch_size!r}'
        )
    return size


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a share was cut, and what it takes to collate some of its samples again."""

    ranges: list[Range]
    items: Sequence[Any]  # The samples' indices. Of a stream, the samples themselves.
    key: int
    salts: Sequence[int]  # They tell the samples of a global batch apart, on whichever rank.

    @classmethod
    def whole(cls, batch: Any) -> "Cut":
        """Of a batch that cannot be cut. None is an empty share."""
        return cls([] if batch is None else [(0, 0)], (), 0, ())


class MicroBatches:
    """This rank's share of a batch, from a loader with a `micro_batch_size`.

    Give it to `Replica.forward_backward()`. Only the loader makes one.

    Args:
        parts: The collated micro-batches, which the attribute `parts` lists. An empty share has
            none.
        cut: Which samples each micro-batch has.
        batcher: What chooses the size of the micro-batches.
        collate_again: A function that collates some of the samples anew, for a finer cut.
    """

    def __init__(
        self,
        parts: list[Any],
        cut: Cut,
        batcher: _core.MicroBatcher | None = None,
        collate_again: Callable[[Cut, int, int], Any] | None = None,
    ) -> None:
        self.parts, self._cut, self._batcher = parts, cut, batcher
        self._collate_again = collate_again
        self._by_range = dict(zip(cut.ranges, parts, strict=True))
        self._versions: dict[Range, list[int]] = {}

    @classmethod
    def _of(cls, batch: Any) -> "MicroBatches":
        """Any other batch is one micro-batch, and None is an empty share."""
        if isinstance(batch, cls):
            return batch
        return cls([] if batch is None else [batch], Cut.whole(batch))

    def _on_device(self, begin: int, end: int, device: torch.device) -> Any:
        """A micro-batch that an earlier use has changed in place is collated again too."""
        samples = begin, end
        if self._collate_again is not None and (
            samples not in self._by_range or not self._is_as_collated(samples)
        ):
            self._by_range[samples] = part = self._collate_again(self._cut, begin, end)
            self._versions[samples] = _versions_in(part)
        return to_device(self._by_range[samples], device)

    def _is_as_collated(self, samples: Range) -> bool:
        now = _versions_in(self._by_range[samples])
        return samples[0] == samples[1] or self._versions.setdefault(samples, now) == now

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(
            "with a micro_batch_size the loader gives several micro-batches at once: pass them to "
            "replica.forward_backward(compute_loss, batch), or loop over batch.parts"
        )

    def __repr__(self) -> str:
        return f"MicroBatches(sizes={[end - begin for begin, end in self._cut.ranges]})"


def _versions_in(batch: Any) -> list[int]:
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def to_device(batch: Any, device: torch.device) -> Any:
    """The containers are new, so that a loss may pop from them and be called again."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=leaf.is_cpu)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return change_leaves(batch, move)
