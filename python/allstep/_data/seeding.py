"""Gives each sample of a data set its own random numbers, whichever rank or worker reads it."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from allstep._util import rng

# How to seed each generator, and how to draw from it. A seeder holds only the names, since a
# pickled method would take a copy of its generator to the worker.
_SLOW_TO_SEED: dict[str, tuple[Callable[[int], None], Callable[[], float]]] = {
    "python": (random.seed, random.random),
    "numpy": (np.random.seed, np.random.random),
}


class SampleSeeder:
    """Seeds the global generators before each sample. The caller restores them.

    Seeding Python's and NumPy's takes several times as long as reading a light sample, so they are
    only watched until the data set draws from one. The samples that may have drawn are then read
    again, which gives what seeding all along would have given.
    """

    def __init__(self) -> None:
        self._in_use: set[str] = set()
        self._watched = 0  # Samples that have drawn from no other generator.

    def read(
        self, dataset: Any, indices: Sequence[Any], key: int, salts: Sequence[int]
    ) -> list[Any]:
        samples: list[Any] = []
        while (begin := len(samples)) < len(indices):
            # The runs double, so a data set that always draws has only one sample read again.
            run = slice(begin, begin + self._watched + 1)
            next_draws = self._watch(rng.seed_of(key))
            read = self._read_seeded(dataset, indices[run], key, salts[run])
            used = {name for name, draw in next_draws.items() if _SLOW_TO_SEED[name][1]() != draw}
            self._in_use |= used
            if not used:
                samples += read
                self._watched += len(read)
        return samples

    def _watch(self, seed: int) -> dict[str, float]:
        """The next number of each generator that is not in use, which it gives if left alone."""
        next_draws = {}
        for name in _SLOW_TO_SEED.keys() - self._in_use:
            set_seed, draw = _SLOW_TO_SEED[name]
            set_seed(seed)
            next_draws[name] = draw()
            set_seed(seed)
        return next_draws

    def _read_seeded(
        self, dataset: Any, indices: Sequence[Any], key: int, salts: Sequence[int]
    ) -> list[Any]:
        # torch's is always seeded: initial_seed() and fork_rng() use it without moving it.
        seeders: list[Callable[[int], object]] = [torch.default_generator.manual_seed]
        seeders += [_SLOW_TO_SEED[name][0] for name in self._in_use]
        samples = []
        for index, salt in zip(indices, salts, strict=True):
            seed = rng.seed_of(key, salt)
            for set_seed in seeders:
                set_seed(seed)
            samples.append(dataset[index])
        return samples
