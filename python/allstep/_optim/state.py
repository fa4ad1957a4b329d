"""`optimizer.state` of allstep's optimizers, whose real state is flat and may be sharded."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from allstep import _core
from allstep._optim import state_format

Entries = dict[Tensor, dict[str, Any]]


class State(MutableMapping[Tensor, dict[str, Any]]):
    """Reads as torch.optim's, from a copy that is made on the first access after each step.

    What is written to the copy reaches the optimizer in flush().
    """

    def __init__(self, core: _core.Optimizer, algorithm: str) -> None:
        self._core = core
        self._algorithm = algorithm
        self._copy: Entries | None = None

    def on_cpu(self) -> Entries:
        """A copy that nothing follows."""
        self.flush()
        return self._read()

    def flush(self) -> None:
        """Call this before the optimizer uses its state."""
        copy, self._copy = self._copy, None
        if copy is None:
            return
        changed = {parameter: entry for parameter, entry in copy.items() if entry}
        if not _are_equal(changed, self._read()):
            self.replace(changed)

    def replace(self, entries: Entries) -> None:
        self._copy = None
        read = state_format.read_entry
        self._core.load_whole([read(it, key, self._algorithm) for key, it in entries.items() if it])

    def forget_copy(self) -> None:
        self._copy = None

    def clear(self) -> None:
        self.replace({})

    def _read(self) -> Entries:
        entry_of = state_format.entry_of
        return {own.parameter: entry_of(own, self._algorithm) for own in self._core.read_whole()}

    def _entries(self) -> Entries:
        if self._copy is None:
            self._copy = {
                parameter: {
                    kind: value if kind == "step" else value.to(parameter.device)
                    for kind, value in entry.items()
                }
                for parameter, entry in self._read().items()
            }
        return self._copy

    def _parameters(self) -> list[Tensor]:
        return self._core.parameters_with_state() if self._copy is None else list(self._copy)

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        return self._entries().setdefault(parameter, {})

    def __setitem__(self, parameter: Tensor, entry: dict[str, Any]) -> None:
        self._entries()[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        del self._entries()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter is other for other in self._parameters())

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._entries().get(parameter, default)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._parameters())

    def __len__(self) -> int:
        return len(self._parameters())

    def __repr__(self) -> str:
        return f"<the state of {len(self)} parameters>"


def _are_equal(edited: Entries, original: Entries) -> bool:
    def same(value: Any, other: Tensor) -> bool:
        tensor = torch.as_tensor(value).cpu()
        return tensor.shape == other.shape and bool((tensor == other).all())

    return edited.keys() == original.keys() and all(
        entry.keys() == original[parameter].keys()
        and all(same(value, original[parameter][kind]) for kind, value in entry.items())
        for parameter, entry in edited.items()
    )
