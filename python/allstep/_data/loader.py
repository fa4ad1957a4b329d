"""allstep's DataLoader."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch.utils import data

from allstep import _core
from allstep._data import sources, torch_loader
from allstep._data.batch import without_rows
from allstep._data.fetch import Fetched, Share, collate_again
from allstep._data.micro_batches import Cut, MicroBatches, size_for_runtime
from allstep._data.reader import Reader
from allstep._data.sampler import DistributedSampler
from allstep._util.arguments import require_group

Prefetcher = Callable[[Iterator[Any]], Iterable[Any]]

_USAGE = "DataLoader(group, dataset, batch_size=GLOBAL)"
_SAMPLER_OPTIONS = ("min_batch", "shares", "costs", "balance")


def is_split_already(sampler: object) -> bool:
    sampler = getattr(sampler, "sampler", sampler) if not hasattr(sampler, "rank") else sampler
    return isinstance(sampler, DistributedSampler) or getattr(sampler, "num_replicas", 1) != 1


class DataLoader(data.DataLoader[Any]):
    """Takes the place of torch's DataLoader, and gives each rank its share of every batch.

    Each pass is the next epoch. No sample is repeated to make the ranks even, so a short last batch
    may leave a rank an empty share, which is None.

    Args:
        group: The ranks of the job.
        dataset: The whole data set, which is the same on all ranks. An IterableDataset is instead
            each rank's own, unless `split_stream` is set. A rank whose stream ends first gets empty
            shares until all have ended.
        batch_size: The size of the global batch, which the ranks split among them. It is None for
            an IterableDataset that yields whole batches.
        shuffle: Whether each epoch has a new random order.
        sampler: The order of the samples, as for one process. It is the same on all ranks.
        batch_sampler: The indices of each global batch, as for one process.
        seed: Decides the order, and the random numbers in the data set and the collation. Without
            it or a `generator` they follow rank 0's `torch.manual_seed()`, so all ranks must make
            the loader.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        collate_fn: Makes a batch from a list of samples. It gets a share or a micro-batch.
        generator: A generator whose initial seed serves as `seed`.
        zero_rows: Whether an empty share is a batch of zero rows, in place of None.
        split_stream: True says that all ranks read the same IterableDataset, of which each keeps
            its share. False says that the ranks' own streams may overlap, which is otherwise an
            error.
        read_ahead: A prefetcher, which is a function that takes an iterator over batches and yields
            each of them in turn. The loader runs it, and so knows which batches have reached the
            loop. False says that the loop takes no batch ahead of its steps, although it may pass
            over its first ones.
        micro_batch_size: Makes the loader give `MicroBatches`, for `Replica.forward_backward()`. A
            number cuts each global batch alike on any ranks, so that dropout, padding and BatchNorm
            do not depend on them. "auto" cuts a rank's shares only once they have not fit into its
            memory.
        **options: The other keywords of torch's DataLoader, such as `num_workers`, and `min_batch`,
            `shares`, `costs` and `balance` of `DistributedSampler`.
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
        read_ahead: Prefetcher | Literal[False] | None = None,
        micro_batch_size: int | Literal["auto"] | None = None,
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
        if read_ahead and not callable(read_ahead):
            raise TypeError(
                "read_ahead is the prefetcher itself, a function that takes an iterator over "
                "batches: a number could not tell when the loop reaches the end of an epoch"
            )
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
        size = size_for_runtime(micro_batch_size)
        if size and batch_size is None:
            raise TypeError("the stream gives whole batches, which a micro_batch_size cannot cut")
        if size > 0 and is_stream and not split_stream:
            raise TypeError(
                "micro-batches of a fixed size are cut from one global batch, which the ranks' own "
                "streams do not have: give all ranks the same stream, and split_stream=True"
            )
        if seed is None and generator is not None:
            seed = generator.initial_seed()
        options |= {"drop_last": drop_last, "collate_fn": collate_fn}
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, **options)
        self._plain = plain = torch_loader.plain_copy(self)
        self._group, self._prefetcher = group, read_ahead
        batcher = _core.MicroBatcher(size, for_sampler.get("min_batch", 1)) if size else None
        self._batcher = batcher
        pads = self._zero_rows = zero_rows and size <= 0  # A fixed micro-batch has no collectives.

        source: sources.Source
        # What holds the place, for state_dict() and Checkpoints.
        self._stateful: DistributedSampler | Reader
        if not has_own_order:
            for_sampler |= {"shuffle": bool(shuffle), "seed": seed, "drop_last": drop_last}
            for_sampler["read_ahead"] = None if read_ahead is None else False
            self._stateful = own = DistributedSampler(
                group, dataset, batch_size or 0, _micro_batch_size=size, **for_sampler
            )
            source = sources.SamplerIndices(group, plain, own, pads=pads, batcher=batcher)
            own._dataset = None  # The loader itself is asked for its data.
            self._reader = Reader(own._tracker, source, seed)
            vars(self).update(sampler=own, batch_sampler=own)
            return
        if is_stream and not split_stream:
            source = sources.OwnStream(group, plain, pads=pads, compares=split_stream is None)
            source.batcher = batcher
        else:
            split = sources.Split(group, plain)
            split.batcher = batcher
            source = sources.shared_order(split, pads=pads)
        if batcher and (known := getattr(self.batch_sampler, "batch_size", None)):
            batcher.warn_of_idle_ranks(group, known)
        source.leave_epochs_to_the_user()
        tracker = _core.CursorTracker(
            group,
            follows_steps=True,
            checks_read_ahead=read_ahead is None,
            has_seed=seed is not None,
            has_fixed_micro_batches=size > 0,
        )
        self._stateful = self._reader = Reader(tracker, source, seed)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_plain" in vars(self) and name in vars(self._plain):
            setattr(self._plain, name, value)

    @property
    def first_epoch(self) -> int:
        """Where the loop over epochs starts after a resume. That epoch may have no batch left."""
        return self._reader.tracker.first_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, from which later passes count on.

        Args:
            epoch: The epoch's number, from 0. Together with the seed it decides the order.
        """
        self._reader.tracker.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the place in the data after the latest step. It is the same on all ranks."""
        return self._stateful.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved place. Call it on every rank.

        Args:
            state: What `state_dict()` has returned.
        """
        self._stateful.load_state_dict(state)

    def __len__(self) -> int:
        if isinstance(self._reader.source, sources.OwnStream):
            raise TypeError("the number of batches is known only when all streams have ended")
        if self.batch_sampler is None:  # The stream has whole batches, one for each rank in turn.
            return -(-super().__len__() // self._group.size)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(_batch_of, self._reader.read(finish=self._finish))

    def _finish(self, fetched: Iterator[Fetched]) -> Iterator[Fetched]:
        if self._zero_rows:
            fetched = map(_with_zero_rows, fetched)
        if self._batcher is not None:
            return self._as_micro_batches(fetched)
        return _prefetched(fetched, self._prefetcher) if self._prefetcher else fetched

    def _as_micro_batches(self, fetched: Iterator[Fetched]) -> Iterator[Fetched]:
        """A prefetcher gets the micro-batches one by one, as it would get batches."""
        singly: Iterator[Fetched] = (
            (share, part) for share, batch in fetched for part in (batch if share.cut else [batch])
        )
        if self._prefetcher:
            singly = _prefetched(singly, self._prefetcher)
        for share, first in singly:
            cut = share.cut or Cut.whole(first)
            parts = [next(singly)[1] if index else first for index in range(len(cut.ranges))]
            yield share, MicroBatches(parts, cut, self._batcher, self._collate_again)

    def _collate_again(self, cut: Cut, begin: int, end: int) -> Any:
        part = collate_again(self._plain, cut, begin, end)
        return next(iter(self._prefetcher(iter([part])))) if self._prefetcher else part


def _batch_of(fetched: Fetched) -> Any:
    return fetched[1]


def _with_zero_rows(fetched: Fetched) -> Fetched:
    share, batch = fetched
    if share.size:
        return fetched
    if batch is None:
        raise _core.Error(
            "this rank's stream is empty, so the loader cannot tell what a batch of zero rows "
            "looks like"
        )
    return share, without_rows(batch, share.padding_rows)


def _prefetched(fetched: Iterator[Fetched], prefetcher: Prefetcher) -> Iterator[Fetched]:
    """Passes the batches through the prefetcher, while their shares wait for them."""
    waiting: deque[Share] = deque()

    def batches() -> Iterator[Any]:
        for share, batch in fetched:
            waiting.append(share)
            yield batch

    rule = "the function given as read_ahead must yield each batch once, in order"
    given = batches()
    for batch in prefetcher(given):
        if not waiting:
            raise _core.Error(f"{rule}, but has yielded more than it took")
        yield waiting.popleft(), batch
    if left := len(waiting) or sum(1 for _ in given):
        raise _core.Error(f"{rule}, but has left out {left}")
