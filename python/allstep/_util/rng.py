"""Lets samplers and data sets, which draw from the global generators, draw repeatably."""

import json
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

States = tuple[torch.Tensor, Any, Any]


def get_states() -> States:
    return torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)


def set_states(states: States) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


def seed_of(*key: int) -> int:
    return hash(key) % 2**32


def seed_all(*key: int) -> None:
    seed = seed_of(*key)
    torch.default_generator.manual_seed(seed)
    seed_beside_torch(seed)


def seed_beside_torch(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def kept_beside_torch() -> Iterator[None]:
    """Like kept_states(), for Python's and NumPy's generators alone."""
    outer = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(outer[0])
        np.random.set_state(outer[1])


@contextmanager
def kept_states() -> Iterator[None]:
    """What is seeded or drawn within leaves no trace in the global generators."""
    outer = get_states()
    try:
        yield
    finally:
        set_states(outer)


def seeded_states(*key: int) -> States:
    with kept_states():
        seed_all(*key)
        return get_states()


class PrivateRandom:
    """States that the global generators have within each `with` block, and nowhere else."""

    def __init__(self, states: States) -> None:
        self.states = states

    def __enter__(self) -> None:
        self._outer = get_states()
        set_states(self.states)

    def __exit__(self, *details: object) -> None:
        self.states = get_states()
        set_states(self._outer)


def to_text(state: Any) -> str:
    """JSON, with tensors and arrays as lists. torch.load(weights_only=True) takes no arrays."""
    return json.dumps(state, default=lambda array: array.tolist())


def _torch_state(saved: torch.Tensor | list[int]) -> torch.Tensor:
    return torch.as_tensor(saved, dtype=torch.uint8, device="cpu")


def _python_state(text: str) -> tuple[Any, ...]:
    version, words, spare = json.loads(text)
    return version, tuple(words), spare


def encode(states: States) -> list[Any]:
    return [states[0], to_text(states[1]), to_text(states[2])]


def decode(saved: list[Any]) -> States:
    return _torch_state(saved[0]), _python_state(saved[1]), json.loads(saved[2])


class OwnGenerators:
    """The generators that some objects hold as attributes, such as a sampler's `generator`."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._found = {
            f"{number}.{name}": value
            for number, owner in enumerate(owners)
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def save(self) -> dict[str, Any]:
        def state_of(generator: Any) -> Any:
            if isinstance(generator, torch.Generator):
                return generator.get_state()
            if isinstance(generator, random.Random):
                return to_text(generator.getstate())
            if isinstance(generator, np.random.Generator):
                return to_text(generator.bit_generator.state)
            return to_text(generator.get_state(legacy=False))

        return {name: state_of(generator) for name, generator in self._found.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        for name in self._found.keys() & saved.keys():
            generator, state = self._found[name], saved[name]
            if isinstance(generator, torch.Generator):
                generator.set_state(_torch_state(state))
            elif isinstance(generator, random.Random):
                generator.setstate(_python_state(state))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = json.loads(state)
            else:
                generator.set_state(json.loads(state))
