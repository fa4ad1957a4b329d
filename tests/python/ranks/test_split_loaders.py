"""split_loaders() against the torch loaders that it is given."""

import itertools

import allstep
import pytest
import torch
from torch.utils import data

NUMBERS = torch.arange(13)  # With batches of 6 the last has one sample.


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(NUMBERS)


def joined(group, loader):
    """The global batches, of which rank r has positions r, r + N, ..."""
    batches = []
    for share in loader:
        columns = itertools.zip_longest(*allstep.gather_each(group, share.tolist()))
        batches.append([it for it in itertools.chain(*columns) if it is not None])
    return batches


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "in order": lambda: data.DataLoader(NUMBERS, 6),
    "drop_last": lambda: data.DataLoader(NUMBERS, 6, drop_last=True),
    "collate_fn": lambda: data.DataLoader(NUMBERS, 6, collate_fn=lambda rows: -torch.stack(rows)),
    "sampler": lambda: data.DataLoader(NUMBERS, 4, sampler=[9, 2, 2, 7, 0]),
    "the first few": lambda: data.DataLoader(NUMBERS, 4, sampler=data.SequentialSampler(range(5))),
    "own generator": lambda: data.DataLoader(
        NUMBERS, 6, sampler=data.RandomSampler(NUMBERS, generator=seeded())
    ),
    "batch_sampler": lambda: data.DataLoader(NUMBERS, batch_sampler=[[3, 1, 4, 5], [9], [2, 6]]),
    "stream": lambda: data.DataLoader(Stream(), 6),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_global_batches_are_those_of_the_given_loader(group, kind):
    split = allstep.split_loaders(group, LOADERS[kind]())
    assert joined(group, split) == [batch.tolist() for batch in LOADERS[kind]()]


def test_several_loaders_keep_their_own_options(group):
    workers = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3, "timeout": 60}
    shuffled, plain = allstep.split_loaders(
        group,
        data.DataLoader(NUMBERS, 6, shuffle=True, generator=seeded()),
        data.DataLoader(NUMBERS, 5, worker_init_fn=print, **workers),
    )
    order = torch.randperm(len(NUMBERS), generator=seeded())
    assert joined(group, shuffled) == [batch.tolist() for batch in order.split(6)]
    assert {name: getattr(plain, name) for name in workers} == workers
    assert (len(plain), plain.worker_init_fn) == (3, print)


def test_keywords_reach_the_loaders(group):
    loader = allstep.split_loaders(group, data.DataLoader(NUMBERS, 6), zero_rows=False)
    assert ([*loader][-1] is None) == (group.rank > 0)


class Doubling(data.DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_what_cannot_be_split_is_refused(group):
    halves = data.DistributedSampler(NUMBERS, num_replicas=2, rank=0)
    for given, message in [
        ([], "not nothing"),
        ([NUMBERS], "not Tensor"),
        ([data.DataLoader(NUMBERS, batch_size=None)], "batch_size=None"),
        ([data.DataLoader(NUMBERS, sampler=halves)], "split among the ranks already"),
        ([allstep.DataLoader(group, NUMBERS)], "split among the ranks already"),
        ([Doubling(NUMBERS)], "Doubling makes its batches"),
    ]:
        with pytest.raises(TypeError, match=message):
            allstep.split_loaders(group, *given)
    with pytest.raises(TypeError, match="the first argument is the group"):
        allstep.split_loaders(data.DataLoader(NUMBERS))
