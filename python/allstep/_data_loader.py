from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch.utils import data

from allstep import _batches, _core
from allstep._arguments import require_group
from allstep._data import DistributedSampler, _Pass
from allstep._fetching import Fetched, Fetcher, Request, Share
from allstep._reader import OwnBatchesReader, Reader

_USAGE = "DataLoader(group, dataset, batch_size=GLOBAL)"
_SAMPLER_OPTIONS = ("min_batch", "shares", "costs", "balance")


def is_split_already(sampler: object) -> bool:
    sampler = getattr(sampler, "sampler", sampler) if not hasattr(sampler, "rank") else sampler
    return isinstance(sampler, DistributedSampler) or getattr(sampler, "num_replicas", 1) != 1


class DataLoader(data.DataLoader[Any]):
    """torch's DataLoader for one process, of whose batches each rank gets its share.

    `batch_size` is global. A `sampler` or `batch_sampler` gives one global sequence, the same for
    any number of ranks. An empty share is None, or with `zero_rows` a batch without samples.

    An IterableDataset is this rank's own, and where it ends first the rank gets empty shares until
    all have ended. With `split_stream` all ranks read the same one, and each keeps its share.

    Random numbers in the sampler, the data set and the collation come from `seed` and the epoch.
    Other keywords are those of torch's DataLoader and of DistributedSampler.
    """

    def __init__(
        self,
        group: _core.Group,
        dataset: Any = None,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        generator: torch.Generator | None = None,
        zero_rows: bool = False,
        split_stream: bool | None = None,
        **options: Any,
    ) -> None:
        require_group(group, _USAGE)
        is_stream = isinstance(dataset, data.IterableDataset)
        if dataset is None or (batch_size is None and not is_stream):
            raise TypeError(f"write {_USAGE}, with a data set and the batch size of all ranks")
        if not options.get("in_order", True):
            raise ValueError("the ranks take each batch together, so in_order cannot be False")
        if split_stream is not None and not is_stream:
            raise TypeError("split_stream is for an IterableDataset: any other is always split")
        for given in (sampler, batch_sampler):
            if is_split_already(given):
                raise TypeError(
                    f"the loader splits each batch by itself, so leave out the "
                    f"{type(given).__name__}: write {_USAGE}, with shuffle=True if you want that"
                )
        has_own_order = is_stream or sampler is not None or batch_sampler is not None
        for_sampler = {name: options.pop(name) for name in _SAMPLER_OPTIONS if name in options}
        if has_own_order and for_sampler:
            raise TypeError(
                f"{', '.join(for_sampler)} cannot be used with an IterableDataset, a sampler or a "
                "batch_sampler"
            )
        if seed is None:
            seed = 0 if generator is None else generator.initial_seed()
        options |= {"drop_last": drop_last, "collate_fn": collate_fn}
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, **options)
        plain: data.DataLoader[Any] = object.__new__(data.DataLoader)
        vars(plain).update(vars(self))

        self._group, self._seed, self._zero_rows = group, seed, zero_rows
        self._plain = plain
        self._order: DistributedSampler | Reader
        if is_stream and not split_stream:
            self._order = OwnBatchesReader(
                group, plain, seed=seed, fills=zero_rows, compare_streams=split_stream is None
            )
        elif has_own_order:
            self._order = Reader(group, plain, seed=seed, fills=zero_rows)
        else:
            for_sampler |= {"shuffle": bool(shuffle), "seed": seed, "drop_last": drop_last}
            self._order = DistributedSampler(group, dataset, batch_size or 0, **for_sampler)
            self._fetcher = Fetcher(plain)
            vars(self).update(sampler=self._order, batch_sampler=self._order)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_plain" in vars(self) and name in vars(self._plain):
            setattr(self._plain, name, value)

    @property
    def first_epoch(self) -> int:
        """The first epoch that has batches left, after a resume."""
        return self._order.first_epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, from which later ones count on."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. It is the same on all ranks."""
        return self._order.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order.load_state_dict(state)

    def __len__(self) -> int:
        if isinstance(self._order, OwnBatchesReader):
            raise TypeError("the number of batches is known only when all streams have ended")
        if isinstance(self._order, Reader) and self.batch_sampler is None:
            return -(-super().__len__() // self._group.size)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self._order, Reader):
            return self._batches(self._order.read())
        return self._batches(self._read(_Pass(self._order)))

    def _batches(self, shares: Any) -> Iterator[Any]:
        with closing(shares):
            for share, batch in shares:
                if share.size or not self._zero_rows:
                    yield batch
                elif batch is None:
                    raise _core.Error(
                        "this rank's stream is empty, so the loader cannot tell what a batch of "
                        "zero rows looks like"
                    )
                else:
                    yield _batches.without_rows(batch, share.filler_rows)

    def _read(self, shares: _Pass) -> Iterator[Fetched]:
        position, reading = shares.hand_over()
        key = hash((self._seed, position // max(len(self), 1)))
        rank = self._group.rank

        def make_requests() -> Any:
            for number, share in enumerate(shares, position):
                wanted = share or ([0] if self._zero_rows else [])
                yield Request(wanted, wanted, key, hash((number, rank)), Share(len(share)))

        # Persistent workers would keep a pass open that was dropped.
        with closing(make_requests()) as requests:
            for fetched in self._fetcher.fetch(requests, key + rank):
                reading.take()
                yield fetched
        reading.end()
