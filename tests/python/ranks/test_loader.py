"""allstep.DataLoader against the batches that one process would read."""

import io
import itertools
import random

import allstep
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

SIZE, BATCH = 25, 6  # The last batch has one sample.
NUMBERS = torch.arange(SIZE)


class Noisy(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class SeldomNoisy(data.Dataset):
    """Two of its samples draw from Python's generator, and two others from NumPy's."""

    differs_between_ranks = True  # So that no samples are read to be compared.

    def __init__(self):
        self.readings = 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.readings += 1
        return self.sample(index, torch.initial_seed(), random, np.random)

    @staticmethod
    def sample(index, seed, python, numpy):
        drawn = python.gauss(0, 1) if index in (41, 170) else 0.0
        return index, seed, numpy.randn() if index in (97, 98) else drawn


class Stream(data.IterableDataset):
    def __init__(self, numbers, shuffle=False):
        self.numbers, self.shuffle = list(numbers), shuffle

    def __iter__(self):
        numbers, worker = self.numbers, data.get_worker_info()
        if worker:
            numbers = worker.dataset.numbers[worker.id :: worker.num_workers]
        return iter(random.sample(numbers, len(numbers)) if self.shuffle else numbers)


class Buckets:
    """Its number of batches changes from epoch to epoch, and it has no len()."""

    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        order = self.generator.permutation(SIZE).tolist()
        while order:
            size = int(self.generator.integers(1, 8))
            yield order[:size]
            order = order[size:]


def whole(group, batches):
    """The global batches, in the order from which rank r took positions r, r + N, ..."""
    joined = []
    for batch in batches:
        shares = allstep.gather_each(group, [] if batch is None else batch.tolist())
        rows = itertools.chain.from_iterable(itertools.zip_longest(*shares))
        joined.append([row for row in rows if row is not None])
    return joined


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def weighted(generator=None):
    return data.WeightedRandomSampler(NUMBERS + 1.0, SIZE, generator=generator)


ORDERS = {
    "shuffled": lambda: {"dataset": Noisy(), "batch_size": BATCH, "shuffle": True, "seed": 4},
    "weighted": lambda: {"dataset": Noisy(), "batch_size": BATCH, "sampler": weighted(), "seed": 0},
    "own generator": lambda: {
        "dataset": Noisy(),
        "batch_size": BATCH,
        "sampler": weighted(torch.Generator().manual_seed(5)),
        "seed": 0,
    },
    "buckets": lambda: {"dataset": Noisy(), "batch_sampler": Buckets(), "seed": 0},
    "split stream": lambda: {
        "dataset": Stream(range(SIZE), shuffle=True),
        "batch_size": BATCH,
        "split_stream": True,
        "seed": 0,
    },
}


def test_the_order_is_the_samplers_and_sequential_unless_shuffled(group):
    loader = allstep.DataLoader(group, NUMBERS, batch_size=BATCH, shuffle=True, seed=7)
    assert isinstance(loader, data.DataLoader) and len(loader) == 5 and loader.dataset is NUMBERS
    next(iter(loader))
    for epoch in range(2):
        order = torch.randperm(SIZE, generator=torch.Generator().manual_seed(7 + epoch))
        assert whole(group, loader) == [batch.tolist() for batch in order.split(BATCH)]
    loader = allstep.DataLoader(group, NUMBERS, BATCH, drop_last=True)
    assert whole(group, loader) == NUMBERS[:24].view(4, BATCH).tolist()


def test_the_samplers_options_are_passed_on(group):
    shares = [3] + [1] * (group.size - 1)
    loader = allstep.DataLoader(group, NUMBERS, sum(shares), shares=shares)
    assert len(next(iter(loader))) == shares[group.rank]


def test_a_users_sampler_gives_what_it_gives_one_process(group):
    for order in ("own generator", "buckets"):
        loader = allstep.DataLoader(group, **{**ORDERS[order](), "dataset": NUMBERS})
        options = {name: value for name, value in ORDERS[order]().items() if name != "seed"}
        alone = data.DataLoader(**{**options, "dataset": NUMBERS})
        if group.rank == 0:
            next(iter(loader))
        for _ in range(2):
            assert whole(group, loader) == [batch.tolist() for batch in alone]


@pytest.mark.parametrize("order", ORDERS)
def test_order_and_augmentation_depend_on_neither_ranks_nor_other_draws(group, order):
    alone = allstep.DataLoader(group.split(group.rank), **ORDERS[order]())
    expected = [[batch.tolist() for batch in alone] for _ in range(2)]
    assert expected[0] != expected[1]
    torch.manual_seed(group.rank), random.seed(group.rank), np.random.seed(group.rank)
    before = torch.get_rng_state(), random.getstate()
    loader = allstep.DataLoader(group, **ORDERS[order]())
    assert [whole(group, loader) for _ in range(2)] == expected
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_set_that_seldom_draws_gets_each_samples_own_numbers(group, workers):
    dataset = SeldomNoisy()
    loader = allstep.DataLoader(group, dataset, 30, collate_fn=list, num_workers=workers)
    samples = [sample for batch in loader for sample in batch]
    assert [index for index, _, _ in samples] == list(range(group.rank, 200, group.size))
    assert len({seed for _, seed, _ in samples}) == len(samples)
    for index, seed, drawn in samples:
        generators = random.Random(seed), np.random.RandomState(seed)
        assert (index, seed, drawn) == SeldomNoisy.sample(index, seed, *generators)
    assert dataset.readings <= len(samples) + 2 * 30 // group.size


@pytest.mark.parametrize("order", ORDERS)
def test_a_state_dict_resumes_at_any_batch_on_any_ranks(group, order):
    loader = allstep.DataLoader(group.split(group.rank), **ORDERS[order]())
    batches, states = [], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch.tolist())
            states.append(through_a_file(loader.state_dict()))
    for done, state in list(enumerate(states, 1))[:-1]:
        loader = allstep.DataLoader(group, **ORDERS[order]())
        loader.load_state_dict(state)
        rest = [whole(group, loader) for _ in range(loader.first_epoch, 3)]
        assert sum(rest, []) == batches[done:]


@pytest.mark.parametrize(
    "order, persistent", [("shuffled", True), ("buckets", True), ("weighted", False)]
)
def test_workers_change_nothing_and_checkpoints_know_the_place(group, folder, order, persistent):
    expected = allstep.DataLoader(group, **ORDERS[order]())
    expected = whole(group, expected) + whole(group, expected)
    replica = allstep.Replica(group, nn.Linear(1, 1))
    seen = []
    for stop in (3, None):
        options = {"num_workers": 1, "persistent_workers": persistent}
        loader = allstep.DataLoader(group, **ORDERS[order](), **options)
        with allstep.Checkpoints(group, folder) as checkpoints:
            checkpoints.track("loader", loader)
            checkpoints.resume()
            epochs = (loader for _ in range(loader.first_epoch, 2))
            for batch in itertools.islice(itertools.chain.from_iterable(epochs), stop):
                seen += whole(group, [batch])
                replica.skip()
            checkpoints.save(replica.steps)
        del checkpoints
    assert seen == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_streams_may_end_at_different_steps(group, workers):
    mine = range(100 * group.rank, 100 * group.rank + 2 + 5 * group.rank)
    loader = allstep.DataLoader(group, Stream(mine), 2 * group.size + 1, num_workers=workers)
    batches = list(loader)
    assert len(batches) == {1: 1, 2: 4, 3: 6}[group.size]
    shares = [batch.tolist() for batch in batches if batch is not None]
    assert sum(shares, []) == list(mine) and len(shares[0]) == 2
    assert batches[len(shares) :] == [None] * (len(batches) - len(shares))


def test_a_stream_resumes_within_an_epoch(group):
    def make():
        return allstep.DataLoader(group, Stream(range(group.rank, 20, group.size)), group.size)

    first, second = make(), make()
    done = whole(group, itertools.islice(first, 3))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert sum(done + whole(group, second), []) == list(range(20))


def test_zero_rows_serve_sync_batch_norm(group, device):
    x = torch.randn(SIZE + 1, 3, dtype=torch.float64)
    samples = [{"x": row, "name": "a"} for row in x]
    twin = nn.BatchNorm1d(3).double()
    norm = allstep.SyncBatchNorm(group, 3).double().to(device)
    for rows, batch in zip(
        x.split(BATCH), allstep.DataLoader(group, samples, BATCH, zero_rows=True), strict=True
    ):
        assert batch["x"].shape == (len(rows[group.rank :: group.size]), 3)
        assert len(batch["name"]) == len(batch["x"])
        with torch.no_grad():
            torch.testing.assert_close(
                norm(batch["x"].to(device)).cpu(), twin(rows)[group.rank :: group.size]
            )
    stream = Stream(range(group.rank, group.size + 1, group.size))
    last = list(allstep.DataLoader(group, stream, group.size, zero_rows=True))[-1]
    assert last.tolist() == ([] if group.rank else [group.size])


@pytest.mark.several_ranks
def test_ranks_that_would_repeat_samples_are_refused(group):
    replica = allstep.Replica(group, nn.Linear(1, 1))
    sampler = weighted(torch.Generator().manual_seed(group.rank))
    with pytest.raises(allstep.Error, match="checksum of the DataLoader"):
        for _ in allstep.DataLoader(group, NUMBERS, BATCH, sampler=sampler):
            replica.skip()
    for length in (5, 500):
        with pytest.raises(allstep.Error, match="the same IterableDataset.*split_stream=True"):
            list(allstep.DataLoader(group, Stream(range(1, length)), BATCH))
    assert len(list(allstep.DataLoader(group, Stream([1]), BATCH, split_stream=False))) == 1


def test_mistakes_are_named(group):
    torchs = data.DistributedSampler(NUMBERS, num_replicas=2, rank=0)
    for error, text, arguments, options in [
        (TypeError, "the first argument is the group", (NUMBERS, 4), {}),
        (TypeError, "leave out the DistributedSampler", (group, NUMBERS), {"sampler": torchs}),
        (TypeError, "min_batch cannot", (group, NUMBERS), {"sampler": weighted(), "min_batch": 2}),
        (TypeError, "for an IterableDataset", (group, NUMBERS), {"split_stream": True}),
        (ValueError, "in_order", (group, NUMBERS), {"in_order": False}),
    ]:
        with pytest.raises(error, match=text):
            allstep.DataLoader(*arguments, **options)
    for order, text in [("shuffled", "batch_size is 5, but was 6"), ("weighted", "another batch")]:
        saved = allstep.DataLoader(group, **ORDERS[order]())
        list(itertools.islice(saved, 2))
        loader = allstep.DataLoader(group, **{**ORDERS[order](), "batch_size": 5})
        with pytest.raises(allstep.Error, match=text):
            loader.load_state_dict(saved.state_dict())
            list(loader)


def test_the_samplers_state_dict_counts_deliveries_and_no_peek_or_evaluation(group):
    sampler = allstep.DistributedSampler(group, SIZE, BATCH)
    options = {"batch_sampler": sampler, "collate_fn": allstep.collate}
    next(iter(data.DataLoader(NUMBERS, **options)))
    assert sampler.state_dict()["cursor"]["batch"] == 0
    training = iter(data.DataLoader(NUMBERS, num_workers=1, **options))
    next(training), next(training)
    list(sampler)
    other = allstep.DistributedSampler(group, SIZE, BATCH)
    other.set_epoch(3)
    other.load_state_dict(through_a_file(sampler.state_dict()))
    assert list(other) == [[] if batch is None else batch.tolist() for batch in training]


TABLE = torch.arange(SIZE * 12.0).view(SIZE, 2, 2, 3)
TENSOR_SETS = {
    "a tensor": TABLE,
    "tensors": data.TensorDataset(TABLE, NUMBERS, NUMBERS > 3),
    "one tensor": data.TensorDataset(TABLE.bfloat16()),
    "channels last": data.TensorDataset(TABLE.permute(0, 3, 1, 2)),
    "subsets": data.Subset(data.Subset(data.TensorDataset(TABLE), range(24, 0, -1)), range(2, 22)),
    "negative indices": data.Subset(TABLE, [-index for index in range(20)]),
}


@pytest.mark.parametrize("dataset", TENSOR_SETS.values(), ids=TENSOR_SETS)
def test_rows_of_tensors_come_as_torch_collates_them(group, dataset):
    options = {"batch_size": BATCH, "shuffle": True, "seed": 1, "drop_last": True}
    batches = list(allstep.DataLoader(group, dataset, **options))
    shares = list(allstep.DataLoader(group, range(len(dataset)), **options))
    assert batches
    for batch, share in zip(batches, shares, strict=True):
        expected = data.default_collate([dataset[index] for index in share.tolist()])
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
