"""Turns the loaders of a script for one process into allstep's."""

from typing import Any, overload

from torch.utils import data

from allstep import _core
from allstep._data.fetch import worker_options
from allstep._data.loader import DataLoader, is_split_already
from allstep._util.arguments import require_group


@overload
def split_loaders(
    group: _core.Group, loader: data.DataLoader[Any], /, **options: Any
) -> DataLoader: ...
@overload
def split_loaders(
    group: _core.Group,
    loader: data.DataLoader[Any],
    second: data.DataLoader[Any],
    /,
    *others: data.DataLoader[Any],
    **options: Any,
) -> list[DataLoader]: ...
def split_loaders(
    group: _core.Group, /, *loaders: data.DataLoader[Any], **options: Any
) -> DataLoader | list[DataLoader]:
    """Collective. Makes each rank get its share of every batch of torch's loaders.

    A loader's batch size becomes that of the global batch, and its data set, sampler, collation and
    workers stay. `shuffle=True` gives allstep's order, which is not torch's. A rank for which a
    short batch has no samples gets a batch of zero rows, so the loop needs no special case.

    Args:
        group: The ranks of the job.
        *loaders: torch's loaders, as a single process would use them. Every rank reads all of an
            IterableDataset, and keeps its share.
        **options: Keywords of `DataLoader` for all of the loaders, such as `seed`.

    Returns:
        A `DataLoader` for one loader, and a list of them for several.
    """
    usage = "split_loaders(group, train_loader, test_loader)"
    require_group(group, usage)
    if not loaders or not all(isinstance(loader, data.DataLoader) for loader in loaders):
        given = ", ".join(type(loader).__name__ for loader in loaders) or "nothing"
        raise TypeError(f"write {usage}, with one or more of torch's DataLoaders, not {given}")
    split = [DataLoader(group, it.dataset, **(_options_of(it) | options)) for it in loaders]
    return split if len(split) > 1 else split[0]


def _options_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    if is_split_already(loader.sampler) or is_split_already(loader.batch_sampler):
        raise TypeError("this loader is split among the ranks already: give that of one process")
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise TypeError(
            f"{type(loader).__name__} makes its batches in its own __iter__(), which allstep's "
            "loader would leave out: give split_loaders() a plain torch DataLoader"
        )
    if loader.batch_sampler is None:
        raise TypeError("a loader with batch_size=None has no batches whose samples could be split")
    names = ("collate_fn", "generator", "worker_init_fn", "persistent_workers")
    kept = {name: getattr(loader, name) for name in names} | worker_options(loader)
    return kept | _order_of(loader) | {"zero_rows": True}


def _order_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    if loader.batch_size is None:
        return {"batch_sampler": loader.batch_sampler}
    sizes = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, data.IterableDataset):
        return sizes | {"split_stream": True}
    sampler: Any = loader.sampler
    dataset: Any = loader.dataset
    shuffles = (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and sampler.generator is loader.generator
    )
    is_torchs_own = shuffles or type(sampler) is data.SequentialSampler
    if is_torchs_own and len(sampler) == len(sampler.data_source) == len(dataset):
        return sizes | {"shuffle": shuffles}
    return sizes | {"sampler": sampler}
