"""The random numbers from which a framework's loaders draw their order."""

from typing import Any

import torch

from allstep._util import rng


class OneProcessRandom:
    """torch's default generator as one process would have it, if only its loaders drew from it.

    A replica gives each rank its own stream, so the loaders' order must come from here.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._generator = torch.default_generator
        self._seeds: list[int] = []

    def detach(self) -> None:
        """From now on the default generator goes its own way."""
        self._generator = torch.Generator().set_state(torch.get_rng_state())
        self._seeds = [torch.initial_seed()]

    def attach(self) -> None:
        torch.set_rng_state(self._current().get_state())
        self._generator = torch.default_generator

    @property
    def is_detached(self) -> bool:
        return self._generator is not torch.default_generator

    def _current(self) -> torch.Generator:
        if not self.is_detached:
            return self._generator
        seed = torch.initial_seed()
        as_seeded = torch.Generator().manual_seed(seed)
        if seed not in self._seeds or torch.equal(torch.get_rng_state(), as_seeded.get_state()):
            self._generator, self._seeds = as_seeded, [seed]
            torch.rand((), device="cpu")  # So that this call of manual_seed() is noticed only once.
        return self._generator

    def draw_seed(self, generator: torch.Generator | None) -> int:
        seed = torch.empty((), dtype=torch.int64, device="cpu")
        return int(seed.random_(generator=generator or self._current()))

    def states(self) -> rng.States:
        return self._current().get_state(), *rng.get_states()[1:]

    def go_on_from(self, states: rng.States) -> None:
        if self._rank == 0:
            rng.set_states((torch.get_rng_state(), *states[1:]))
        if self._rank == 0 or self.is_detached:
            self._current().set_state(states[0])

    def state_dict(self) -> dict[str, Any]:
        return {"states": rng.encode(self.states()), "seed": torch.initial_seed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.go_on_from(rng.decode(state["states"]))
        self._seeds = [torch.initial_seed(), state["seed"]]
