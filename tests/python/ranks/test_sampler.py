import itertools
import os
import time

import allstep
import pytest
import torch
from support.prefetchers import from_a_thread, one_ahead
from torch import nn
from torch.utils.data import DataLoader

SIZE, BATCH, EPOCHS = 46, 6, 3
WORLD = int(os.environ.get("WORLD_SIZE", 1))


def loader_of(sampler, workers=0):
    return DataLoader(
        range(SIZE),
        batch_sampler=sampler,
        collate_fn=list,
        num_workers=workers,
        timeout=60 * workers,
    )


READERS = {
    "direct": lambda sampler, epoch: sampler,
    "workers": lambda sampler, epoch: loader_of(sampler, 1),
    "one ahead": lambda sampler, epoch: one_ahead(loader_of(sampler)),
    "thread": lambda sampler, epoch: from_a_thread(sampler),
    "list": lambda sampler, epoch: list(sampler),
    "epoch": lambda sampler, epoch: sampler.epoch(epoch),
}


class Job:
    def __init__(self, group, **options):
        self.group = group
        self.replica = allstep.Replica(group, nn.Linear(1, 1))
        self.sampler = allstep.DistributedSampler(
            group, SIZE, **{"batch_size": BATCH, "seed": 0, **options}
        )
        self.seen = []

    def step(self, *shares, split=1, tokens=1):
        self.seen.extend(shares)
        weights = [tokens * len(share[part::split]) for share in shares for part in range(split)]
        self.replica.begin_step([sum(weights)], len(weights))
        for weight in weights:
            loss = self.replica.module(torch.ones(weight, 1, device=self.group.device)).mean()
            self.replica.backward(loss, weight)

    def run(self, folder, read, steps, batches=1, before=lambda job: None, **how):
        """Resumes, takes up to `steps` steps of `batches` batches, and saves."""
        with allstep.Checkpoints(self.group, folder) as checkpoints:
            checkpoints.track("model", self.replica)
            checkpoints.track("sampler", self.sampler)
            checkpoints.resume()
            before(self)
            for epoch in range(self.sampler.first_epoch, EPOCHS):
                shares = iter(read(self.sampler, epoch))
                while steps > 0 and (chunk := list(itertools.islice(shares, batches))):
                    self.step(*chunk, **how)
                    steps -= 1
                if steps == 0:
                    break
            checkpoints.save(self.replica.steps)
        return self.seen


def all_shares(group, epochs=range(EPOCHS)):
    sampler = allstep.DistributedSampler(group, SIZE, batch_size=BATCH, seed=0)
    return [share for epoch in epochs for share in sampler.epoch(epoch)]


READ_AHEAD = ["one ahead", "thread", "list"]
STEPS = [{}, {"batches": 3}, {"split": 2}, {"split": 3, "tokens": 7}]


@pytest.mark.parametrize(
    ("reader", "how"),
    [(reader, how) for reader in ("direct", "epoch") for how in STEPS]
    + [("workers", how) for how in STEPS[:2]],
)
def test_a_job_resumes_with_the_batch_after_its_last(group, folder, reader, how):
    seen = []
    for steps in (1, 2, 4, 1, 99):
        seen += Job(group).run(folder, READERS[reader], steps, **how)
    assert seen == all_shares(group)


@pytest.mark.parametrize("how", STEPS)
@pytest.mark.parametrize("reader", READ_AHEAD)
def test_a_tracked_sampler_refuses_a_reader_that_is_ahead(group, folder, reader, how):
    job = Job(group)
    with pytest.raises(allstep.Error, match="ahead of its steps.*read_ahead=prefetcher"):
        job.run(folder, READERS[reader], 99, **how)
    assert job.replica.steps <= 1


def test_a_prefetcher_can_read_a_copy_of_an_epoch(group, folder):
    def read(sampler, epoch):
        shares = sampler.epoch(epoch)
        return (loaded for _, loaded in zip(shares, from_a_thread(shares[:]), strict=True))

    seen = [it for steps in (1, 2, 5, 99) for it in Job(group).run(folder, read, steps)]
    assert seen == all_shares(group)


@pytest.mark.parametrize("reader", ["direct", "epoch"])
def test_several_batches_to_a_step_need_no_weights_that_count_samples(group, folder, reader):
    seen = []
    for steps in (2, 3, 99):
        seen += Job(group).run(folder, READERS[reader], steps, batches=2, tokens=7)
    assert seen == all_shares(group)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_peek_at_a_batch_changes_nothing(group, folder, workers):
    kept = []

    def peek(job):
        if group.rank == 0:
            next(iter(loader_of(job.sampler, workers)))
            kept.append(iter(loader_of(job.sampler)))
            next(kept[-1])

    def read(sampler, epoch):
        for index, share in enumerate(sampler):
            if index == 2 and group.rank == 0:
                next(iter(sampler))
            yield share

    # The second job starts with one batch left in its epoch.
    seen = [it for steps in (7, 99) for it in Job(group).run(folder, read, steps, before=peek)]
    assert seen == all_shares(group)


def test_passes_that_feed_steps_are_new_epochs_however_short(group):
    job = Job(group)
    for _ in range(3):
        job.step(next(iter(job.sampler)))
    for _ in range(2):
        for share in itertools.islice(job.sampler, 2):
            job.step(share)
    epochs = [all_shares(group, [epoch]) for epoch in range(7)]
    assert job.seen == [epochs[0][0], epochs[1][0], epochs[2][0], *epochs[3][:2], *epochs[4][:2]]
    side_by_side = list(zip(job.sampler, job.sampler, strict=True))
    assert side_by_side == list(zip(epochs[5], epochs[6], strict=True))


def test_evaluating_on_the_training_data_and_saving_by_epoch(group, folder):
    def run(directory, epochs):
        job, held_out = Job(group), allstep.DistributedSampler(group, 20, batch_size=4)
        with allstep.Checkpoints(group, directory) as checkpoints:
            checkpoints.track("sampler", job.sampler)
            checkpoints.track("held out", held_out)
            checkpoints.resume()
            for epoch in range(job.sampler.first_epoch, epochs):
                for share in job.sampler:
                    job.step(share)
                assert [len(list(job.sampler)), len(list(held_out))] == [8, 5]
                checkpoints.save(epoch)
        return job.seen

    assert run(folder / "a", 1) + run(folder / "a", 2) + run(folder / "a", 3) == run(
        folder / "b", 3
    )


@pytest.mark.parametrize(
    ("named", "options", "change"),
    [
        ("seed", lambda rank: {"seed": rank}, None),
        ("batch_size", lambda rank: {"batch_size": 6 + rank}, None),
        ("shuffle", lambda rank: {"shuffle": rank == 0}, None),
        ("shares", lambda rank: {"shares": [1, 2, 3][:WORLD] if rank else None}, None),
        ("the checksum of costs", lambda rank: {"costs": [rank] * SIZE}, None),
        ("balance", lambda rank: {"balance": rank == 0}, None),
        ("the epoch", None, lambda sampler: sampler.set_epoch(1)),
        ("the epoch", None, list),
        ("the position to seek", None, lambda sampler: sampler.seek(2)),
    ],
)
@pytest.mark.several_ranks
def test_samplers_that_differ_are_named_on_all_ranks(group, named, options, change):
    def train(job):
        for share in job.sampler:
            job.step(share)

    def measure(job):
        list(job.sampler)
        allstep.Metrics(group).compute()

    def collect(job):
        for share in job.sampler:
            allstep.gather(group, share)

    for use in (train, measure, collect):
        job = Job(group, **(options(group.rank) if options else {}))
        if change and group.rank == 0:
            change(job.sampler)
        with pytest.raises(allstep.Error, match=rf"disagree on {named} of .*\n  rank 0: "):
            use(job)
        del job
        allstep.gather(group, None)


@pytest.mark.parametrize("reader", ["workers", "thread", "epoch"])
@pytest.mark.several_ranks
def test_balance_keeps_the_batches_however_far_a_rank_reads_ahead(group, reader):
    job = Job(group, batch_size=12, costs=range(SIZE), balance=True)
    for epoch in range(5):
        for share in READERS[reader if group.rank == 0 else "direct"](job.sampler, epoch):
            time.sleep(0.015)
            # However long its steps take, rank 1 gets little done in them.
            job.step(share, tokens=1 if group.rank == 1 else 1000)
    seen = allstep.gather(group, [job.seen])
    orders = [torch.randperm(SIZE, generator=torch.Generator().manual_seed(e)) for e in range(5)]
    batches = [sorted(batch.tolist()) for order in orders for batch in order.split(12)]
    assert [sorted(sum(shares, [])) for shares in zip(*seen, strict=True)] == batches
    assert sum(seen[1][-1]) < 0.9 * sum(batches[-1]) / group.size
    assert job.sampler.shares[1] < 0.9 / group.size


@pytest.mark.several_ranks
def test_a_rank_that_leaves_out_a_batch_is_told_to_skip(group):
    job = Job(group)
    with pytest.raises(allstep.Error, match=r"(?s)position in the epoch.*skip\(\)"):
        for index, share in enumerate(job.sampler):
            if index != 2 or group.rank != 0:
                job.step(share)


def test_what_one_rank_reads_alone_is_no_conflict(group):
    job, metrics = Job(group), allstep.Metrics(group)
    alone = group.rank == 0
    private = allstep.DistributedSampler(group, 9, seed=5) if alone else []
    held_out = allstep.DistributedSampler(group, range(SIZE), 5, shuffle=False, seed=group.rank)
    endless = (share for _ in itertools.count() for share in private)
    for _ in range(2):
        for share in loader_of(job.sampler, workers=group.rank % 2):
            if alone:
                next(endless)
                list(held_out)
            job.step(share)
        for share in held_out:
            metrics.add("samples", 1, len(share))
        list(private)
        count = metrics.compute()["samples"].weight
    assert count == 2 * SIZE
    assert job.seen == all_shares(group, range(2))


def test_first_attempts_are_told_what_to_write(group, folder):
    sampler = allstep.DistributedSampler(group, range(SIZE), rank=group.rank)
    assert len(sampler) == SIZE
    for workers in (0, 1):
        with pytest.raises(allstep.Error, match="batch_sampler=sampler"):
            next(iter(DataLoader(range(SIZE), sampler=sampler, batch_size=4, num_workers=workers)))
    if group.rank > 0:
        with pytest.raises(allstep.Error, match="collate_fn=allstep.collate"):
            list(DataLoader(range(SIZE), batch_sampler=sampler))
    checkpoints = allstep.Checkpoints(group, folder)
    for attempt in (
        lambda: allstep.DistributedSampler(range(SIZE)),
        lambda: allstep.DistributedSampler(range(SIZE), num_replicas=2, rank=0),
        lambda: allstep.DistributedSampler(group, iter(range(SIZE))),
        lambda: allstep.Metrics(),
        lambda: allstep.Metrics(group).add("loss", 1.0),
        lambda: allstep.Checkpoints(folder),
        lambda: checkpoints.track(nn.Linear(1, 1)),
        lambda: checkpoints.save(),
        lambda: checkpoints.save({"step": 1}),
        lambda: allstep.SyncBatchNorm(4),
        lambda: allstep.SyncBatchNorm.convert(nn.BatchNorm1d(4)),
    ):
        with pytest.raises(TypeError, match="^write "):
            attempt()


def test_metrics_in_and_out_of_inference_mode(group):
    metrics, one = allstep.Metrics(group), torch.ones((), device=group.device)
    with torch.inference_mode():
        metrics.add("a", one, 1)
    metrics.add("a", one * 3, 1)
    assert f"{metrics.compute()['a']:.2f}" == "2.00"
