"""Random loops, saved anywhere and resumed on other ranks, against the same loops unbroken."""

import contextlib
import itertools
import random
from dataclasses import dataclass, replace

import allstep
import pytest
import torch
from support.prefetchers import from_a_thread, one_ahead
from torch import nn
from torch.utils import data

EPOCHS, BATCH = 3, 4


class Shuffled(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(random.sample(range(self.size), self.size))


def by_index(shares):
    return map(shares.__getitem__, range(len(shares)))


LOADERS = {
    "shuffled": lambda size: {"dataset": range(size), "shuffle": True},
    "sampler=": lambda size: {"dataset": range(size), "sampler": data.RandomSampler(range(size))},
    "split stream": lambda size: {"dataset": Shuffled(size), "split_stream": True},
}
SAMPLER_READERS = {
    "sampler": lambda sampler, epoch: sampler,
    "epoch()": lambda sampler, epoch: sampler.epoch(epoch),
    "epoch()[i]": lambda sampler, epoch: by_index(sampler.epoch(epoch)),
    "torch's loader": lambda sampler, epoch: data.DataLoader(
        range(99), batch_sampler=sampler, collate_fn=list
    ),
    "torch's workers": lambda sampler, epoch: data.DataLoader(
        range(99), batch_sampler=sampler, collate_fn=list, num_workers=1, timeout=60
    ),
}


@dataclass(frozen=True)
class Loop:
    source: str = "shuffled"
    size: int = 22
    window: int = 1  # Batches to a step.
    slices: bool = False  # Windows come from islice(), and are not collected in a for loop.
    steps_per_window: int = 1
    passes_over: int = 0  # Batches whose indices add up to a multiple of this.
    peeks: bool = False
    evaluates: str = ""  # On "training" or "other" data, every few steps and after each epoch.
    prefetcher: object = None
    declares: bool = False  # The prefetcher, or that there is none.
    breaks_every: int = 0  # Leaves an epoch after so many windows.

    @classmethod
    def draw(cls, rng):
        source = rng.choices([*LOADERS, *SAMPLER_READERS], [4, 4, 3, 3, 4, 1, 2, 0.4])[0]
        prefetcher = rng.choice([None, None, None, one_ahead, from_a_thread, list])
        size = rng.choice([12, 17, 22, 32])
        return cls(
            source,
            size=size,
            window=rng.choice([1, 1, 2, 3]),
            slices=rng.random() < 0.5,
            steps_per_window=rng.choice([1, 1, 2]),
            # An epoch without any step could not be told from an evaluation.
            passes_over=rng.choice([0, 0, 4]) * (size > 12),
            peeks=rng.random() < 0.4,
            evaluates=rng.choice(["", "training", "other"]),
            prefetcher=prefetcher,
            declares=prefetcher is not None and source in LOADERS and rng.random() < 0.7,
            breaks_every=rng.choice([0, 0, 0, 3]),
        )


class StoppedError(Exception):
    pass


class Job:
    """`events` has each step's global batches, each evaluation's, and each epoch's end."""

    def __init__(self, group, loop):
        self.group, self.loop, self.events = group, loop, []
        torch.manual_seed(0)
        self.model = nn.Linear(1, 1).double().to(group.device)
        self.replica = allstep.Replica(group, self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        options = {"batch_size": BATCH, "seed": 3}
        options["read_ahead"] = (loop.prefetcher or False) if loop.declares else None
        if loop.source in LOADERS:
            options |= LOADERS[loop.source](loop.size)
            self.source = allstep.DataLoader(group, collate_fn=list, **options)
        else:
            self.source = allstep.DistributedSampler(group, loop.size, **options)
        self.other = allstep.DistributedSampler(group, 6, BATCH, seed=4)
        self.save_points = 0

    def run(self, folder, save_at=None):
        """Resumes, and stops at save point `save_at`. Returns the events and the weights."""
        with allstep.Checkpoints(self.group, folder) as self.checkpoints:
            for name in ("replica", "optimizer", "schedule", "source", "other"):
                self.checkpoints.track(name, getattr(self, name))
            self.checkpoints.resume()
            self.save_at = save_at
            with contextlib.suppress(StoppedError):
                self.train()
        return self.events, nn.utils.parameters_to_vector(self.model.parameters()).tolist()

    def may_save(self):
        if self.save_points == self.save_at:
            self.checkpoints.save(self.replica.steps)
            raise StoppedError
        self.save_points += 1

    def whole(self, share):
        return sorted(allstep.gather(self.group, share or []))

    def peek(self):
        if self.loop.peeks and self.group.rank == 0:
            next(iter(self.source))

    def evaluate(self):
        if self.loop.evaluates:
            loader = self.source if self.loop.evaluates == "training" else self.other
            self.events.append(("evaluation", [self.whole(share) for share in loader]))

    def step(self, shares, in_loop=True):
        """Returns whether the loop goes on with this epoch."""
        self.events.append(("step", [self.whole(share) for share in shares]))
        for _ in range(self.loop.steps_per_window):
            self.optimizer.zero_grad()
            self.replica.begin_step(sum(map(len, shares)), len(shares))
            for share in shares:
                x = torch.tensor(share, dtype=torch.float64, device=self.group.device)[:, None]
                self.replica.backward((self.model(x / 32) - x.sin()).square().mean(), len(share))
            self.optimizer.step()
            if in_loop:  # With no loop running, a peek before a step is that step's batch.
                self.peek()
        windows = self.replica.steps // self.loop.steps_per_window
        if windows % 4 == 0:
            self.evaluate()
        return not (self.loop.breaks_every and windows % self.loop.breaks_every == 0)

    def is_wanted(self, share):
        return not self.loop.passes_over or sum(self.whole(share)) % self.loop.passes_over != 0

    def read(self, epoch):
        loop = self.loop
        read = SAMPLER_READERS.get(loop.source, lambda loader, epoch: loader)
        batches = read(self.source, epoch)
        return loop.prefetcher(batches) if loop.prefetcher and not loop.declares else batches

    def train_in_slices(self, batches):
        batches = iter(batches)
        while window := list(itertools.islice(batches, self.loop.window)):
            self.may_save()
            if window := [share or [] for share in window if self.is_wanted(share)]:
                if not self.step(window):
                    return
                self.may_save()

    def train_in_a_for_loop(self, batches):
        window = []
        for share in batches:
            self.may_save()
            if not self.is_wanted(share):
                continue
            window.append(share or [])
            if len(window) == self.loop.window:
                if not self.step(window):
                    return
                window = []
                self.may_save()
        if window:
            self.step(window, in_loop=False)

    def train(self):
        train_on = self.train_in_slices if self.loop.slices else self.train_in_a_for_loop
        self.peek()
        for epoch in range(self.source.first_epoch, EPOCHS):
            train_on(self.read(epoch))
            self.evaluate()
            self.schedule.step()
            self.events.append(("end", epoch))
            if self.loop.breaks_every:  # Or a save could not tell a break from a job that stops.
                self.source.set_epoch(100 + epoch if "epoch" not in self.loop.source else epoch + 1)
            self.may_save()


def check_resumes(group, folder, loop, choose_points):
    """Saves on all ranks and resumes on all but one, or the other way round."""
    fewer = group.split(0 if group.rank < max(group.size - 1, 1) else None)
    unbroken = Job(group, loop)
    try:
        events, weights = unbroken.run(folder / "unbroken")
    except allstep.Error as error:
        assert "ahead of its steps" in str(error) and not loop.declares, loop
        assert loop.prefetcher or loop.passes_over, loop
        assert sum(kind == "step" for kind, _ in unbroken.events) <= 8, loop
        if loop.prefetcher is None:
            check_resumes(group, folder, replace(loop, declares=True), choose_points)
        return
    for point in choose_points(unbroken.save_points):
        groups = (group, fewer) if point % 2 else (fewer, group)
        seen = []
        for members, save_at in zip(groups, (point, None), strict=True):
            result = members and Job(members, loop).run(folder / str(point), save_at)
            more, last_weights = allstep.broadcast(group, result)
            seen += more
        assert seen == events, (loop, point)
        assert last_weights == pytest.approx(weights, rel=0, abs=1e-12), (loop, point)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_loop_resumes_as_if_unbroken_or_is_refused_at_its_start(group, folder, seed):
    rng = random.Random(seed)
    check_resumes(group, folder, Loop.draw(rng), lambda count: rng.sample(range(count), 2))


@pytest.mark.parametrize(
    "loop",
    [
        Loop("epoch()", size=10, steps_per_window=2, peeks=True),
        Loop("sampler=", size=10, window=2, slices=True, peeks=True, evaluates="training"),
        Loop("shuffled", size=10, prefetcher=one_ahead, declares=True),
    ],
)
def test_every_save_point_of_the_first_epoch(group, folder, loop):
    check_resumes(group, folder, loop, lambda count: range(count // EPOCHS + 1))


def steps_until_saved(group, folder, read, stop_at, sizes=(12, 20)):
    """Trains on what `read` makes of two loaders, and saves after an epoch or at step `stop_at`."""
    replica, seen = allstep.Replica(group, nn.Linear(1, 1)), []
    loaders = [allstep.DataLoader(group, range(n), BATCH, shuffle=True, seed=n) for n in sizes]
    with allstep.Checkpoints(group, folder) as checkpoints:
        for name, state in zip("abc", [replica, *loaders], strict=True):
            checkpoints.track(name, state)
        checkpoints.resume()
        for epoch in range(loaders[0].first_epoch, EPOCHS):
            for batches in read(*loaders):
                seen.append([batch.tolist() for batch in batches])
                replica.skip()
                if stop_at == replica.steps:
                    checkpoints.save(replica.steps)
                    return seen
            seen.append(epoch)
            if stop_at == f"epoch {epoch}":
                checkpoints.save(replica.steps)
                return seen
    return seen


@pytest.mark.parametrize(
    ("read", "stops"),
    [
        (zip, [2, 3, "epoch 0"]),
        (lambda short, long: zip(long, short, strict=False), [2, 3, "epoch 0"]),
        (lambda one, other: ((batch, next(iter(other))) for batch in one), [5, 6]),
        (lambda one, other: zip(itertools.islice(one, 2)), ["epoch 1"]),
    ],
    ids=["zip", "zip, the longer first", "a peek for each step", "epochs cut short"],
)
def test_loops_that_drop_an_iterator(group, folder, read, stops):
    unbroken = steps_until_saved(group, folder / "unbroken", read, None)
    for stop in stops:
        runs = [steps_until_saved(group, folder / str(stop), read, at) for at in (stop, None)]
        assert runs[0] + runs[1] == unbroken, stop


def test_reading_ahead_is_refused_only_where_the_place_is_wanted(group):
    replica = allstep.Replica(group, nn.Linear(1, 1))
    loader = allstep.DataLoader(group, range(40), BATCH)
    batches = one_ahead(loader)
    for _ in itertools.islice(batches, 5):
        replica.skip()
    state = loader.state_dict()
    with pytest.raises(allstep.Error, match="read_ahead=prefetcher"):
        for _ in batches:
            replica.skip()
    with pytest.raises(allstep.Error, match="would leave those out"):
        allstep.DataLoader(group, range(40), BATCH).load_state_dict(state)


def test_a_prefetcher_must_be_a_function_that_yields_each_batch(group):
    with pytest.raises(TypeError, match="the prefetcher itself"):
        allstep.DataLoader(group, range(8), BATCH, read_ahead=1)
    for prefetcher, text in [
        (lambda batches: itertools.islice(batches, 1), "left out 1"),
        (lambda batches: [None, *batches], "more than it took"),
    ]:
        with pytest.raises(allstep.Error, match=text):
            list(allstep.DataLoader(group, range(8), BATCH, read_ahead=prefetcher))
