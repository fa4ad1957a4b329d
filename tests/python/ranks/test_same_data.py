"""Seeds that nobody gave, and data that differs between the ranks."""

import gc
import random

import allstep
import numpy as np
import pytest
import torch
from torch.utils import data

SIZE, BATCH = 48, 6


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.make(index)


class MadeStream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def read(group, loader):
    """One epoch's global batches, each sorted."""
    return [sorted(allstep.gather(group, list(share or []))) for share in loader]


def noisy():
    return Made(lambda index: index + torch.rand(()).item())


UNSEEDED = {
    "sampler": lambda group: allstep.DistributedSampler(group, SIZE, BATCH),
    "shuffle": lambda group: allstep.DataLoader(group, noisy(), BATCH, True, collate_fn=list),
    "sampler=": lambda group: allstep.DataLoader(
        group, noisy(), BATCH, sampler=data.RandomSampler(range(SIZE)), collate_fn=list
    ),
    "split stream": lambda group: allstep.DataLoader(
        group,
        MadeStream(lambda: random.sample(range(SIZE), SIZE)),
        BATCH,
        split_stream=True,
        collate_fn=list,
    ),
}


@pytest.mark.parametrize("kind", UNSEEDED)
def test_without_a_seed_the_order_follows_the_first_ranks_manual_seed(group, kind):
    def orders(members, seed):
        torch.manual_seed(seed)
        return [read(members, UNSEEDED[kind](members)) for _ in range(2)]

    first, second = orders(group, 1 + group.rank)
    drawn = torch.rand(700)
    assert torch.equal(drawn, torch.rand(700, generator=torch.manual_seed(1 + group.rank)))
    assert sorted(int(sample) for batch in first for sample in batch) == list(range(SIZE))
    assert [first, second] == orders(group.split(group.rank), 1)
    assert first != second and first != orders(group, 2)[0]


@pytest.mark.parametrize("kind", UNSEEDED)
def test_without_a_seed_a_resume_takes_the_stored_one(group, kind):
    saved, resumed = UNSEEDED[kind](group), UNSEEDED[kind](group)
    read(group, saved)
    resumed.load_state_dict(saved.state_dict())
    assert [read(group, resumed) for _ in range(2)] == [read(group, saved) for _ in range(2)]


def test_taking_a_seed_is_no_draw_that_would_give_each_rank_its_own_numbers(group):
    replica = allstep.Replica(group, torch.nn.Linear(1, 1))
    allstep.DistributedSampler(group, SIZE, BATCH)
    replica.backward(replica.module(torch.ones(1, device=group.device)).sum(), 1)
    assert len(set(allstep.gather_each(group, torch.rand(()).item()))) == 1


def test_a_given_seed_must_be_the_stored_one(group):
    state = allstep.DistributedSampler(group, SIZE, seed=1).state_dict()
    with pytest.raises(allstep.Error, match="seed is 2, but was 1"):
        allstep.DistributedSampler(group, SIZE, seed=2).load_state_dict(state)


class Rotating(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (index % SIZE for index in range(self.epoch, self.epoch + BATCH))


def test_an_epoch_that_the_user_sets_on_their_sampler_holds(group):
    def first_indices(before, epochs):
        sampler, found = Rotating(), []
        if before is not None:
            sampler.set_epoch(before)
        loader = allstep.DataLoader(group, range(SIZE), BATCH, sampler=sampler, collate_fn=list)
        for epoch in epochs:
            if epoch is not None:
                sampler.set_epoch(epoch)
            found.append(read(group, loader)[0][0])
        return found

    assert first_indices(None, [None] * 3) == [0, 1, 2]
    assert first_indices(None, [7, 8, None]) == [7, 8, 8]
    assert first_indices(None, [0, None, 1]) == [0, 0, 1]
    assert first_indices(5, [None, None]) == [5, 5]


def shuffled_by_rank(rank):
    order = random.Random(rank).sample(range(SIZE), SIZE)
    return Made(lambda index: torch.full([3], float(order[index])))


def labelled_by_rank(rank):
    augmentation = np.random.default_rng()
    return Made(lambda index: {"x": augmentation.random(3), "label": (index + rank) % 3})


def read_and_gather(group, dataset, **options):
    for _ in range(2):
        for _ in allstep.DataLoader(group, dataset, BATCH, **options):
            allstep.gather(group, None)


@pytest.mark.several_ranks
@pytest.mark.parametrize(
    ("make", "field", "options"),
    [
        (shuffled_by_rank, "sample of", {}),
        (shuffled_by_rank, "sample of", {"sampler": data.RandomSampler(range(SIZE))}),
        (labelled_by_rank, r"sample\['label'\]", {"shuffle": True, "num_workers": 1}),
    ],
)
def test_data_that_differs_between_ranks_is_refused(group, make, field, options):
    dataset = make(group.rank)
    with pytest.raises(allstep.Error, match=f"(?s)disagree on {field}.*different data"):
        read_and_gather(group, dataset, **options)
    dataset.differs_between_ranks = True
    read_and_gather(group, dataset, **options)


@pytest.mark.several_ranks
def test_loaders_that_the_ranks_drop_at_different_times_raise_no_alarm(group):
    datasets = Made(float), Made(lambda index: -1.0 - index)
    loaders = [allstep.DataLoader(group, each, BATCH, collate_fn=list) for each in datasets]
    for share in map(next, map(iter, loaders)):
        assert len(allstep.gather(group, share or [])) == BATCH
    del loaders[group.rank % 2]
    gc.collect()
    assert allstep.gather(group, [1]) == [1] * group.size


@pytest.mark.several_ranks
def test_data_that_comes_to_differ_is_refused_in_that_pass(group):
    rows = list(range(SIZE))
    loader = allstep.DataLoader(group, rows, BATCH, collate_fn=list)
    read(group, loader)
    random.Random(group.rank).shuffle(rows)
    with pytest.raises(allstep.Error, match="different data"):
        read(group, loader)


@pytest.mark.parametrize("chance", [0.02, 0.2, 0.5, 0.9])
def test_augmentation_raises_no_alarm(group, chance):
    for seed in range(10):
        own = random.Random(seed * group.size + group.rank)

        def sample(index, own=own):
            return torch.tensor(index * (-1.0) ** (own.random() < chance)), torch.rand(2), index

        read_and_gather(group, Made(sample))
        stream = MadeStream(lambda sample=sample: map(sample, range(SIZE)))
        read_and_gather(group, stream, split_stream=True)


@pytest.mark.several_ranks
@pytest.mark.parametrize("size", [12, 3000])
def test_a_stream_that_every_rank_shuffles_and_reads_whole_is_refused(group, size):
    stream = MadeStream(lambda: random.Random(group.rank).sample(range(size), size))
    with pytest.raises(allstep.Error, match="split_stream=True"):
        list(allstep.DataLoader(group, stream, 4 * group.size))


@pytest.mark.parametrize("values", [2, 50, 2000])
def test_own_streams_may_have_samples_in_common(group, values):
    own = random.Random(group.rank)
    stream = MadeStream(lambda: (own.randrange(values) for _ in range(400)))
    assert len(list(allstep.DataLoader(group, stream, 4 * group.size))) == 100


@pytest.mark.several_ranks
def test_own_streams_resume_on_other_ranks_if_the_same_samples_are_done(group):
    alone, batch_size = group.split(group.rank), 2 * group.size
    samples = torch.arange(10 * batch_size)

    def resumed_alone(share):
        loader = allstep.DataLoader(group, MadeStream(lambda: share), batch_size)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        resumed = allstep.DataLoader(alone, MadeStream(lambda: samples), batch_size)
        resumed.load_state_dict(loader.state_dict())
        return torch.cat(list(resumed))

    assert resumed_alone(samples[group.rank :: group.size]).equal(samples[3 * batch_size :])
    with pytest.raises(allstep.Error, match="first 3 batches hold other samples"):
        resumed_alone(samples.chunk(group.size)[group.rank])
