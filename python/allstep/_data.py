from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from allstep import _core


class DistributedSampler(_core.DistributedSampler):
    """Splits each global batch among the ranks, without padding or repeating a sample.

    It is a DataLoader's `batch_sampler`. Each pass is the next epoch. All ranks get the same
    number of batches, so a share may be empty: see `collate`.
    """

    _chosen_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, from which later ones count on."""
        self._chosen_epoch = epoch

    def __len__(self) -> int:
        return self.steps_per_epoch

    # A generator, because a DataLoader with workers makes iterators that it never uses.
    def __iter__(self) -> Iterator[list[int]]:
        if self._chosen_epoch is None:
            yield from self._next_pass()
        else:
            self._chosen_epoch += 1
            yield from self.epoch(self._chosen_epoch - 1)


def collate(samples: list[Any], function: Callable[[list[Any]], Any] = default_collate) -> Any:
    """A DataLoader's `collate_fn` that gives None for an empty share, on which others raise."""
    return function(samples) if len(samples) > 0 else None
