"""Refuses a contrastive loss that takes the ranks' shares to be equal when they are not.

Such a loss scores a rank's own rows against the gathered ones, and finds their partners at
`rank * len(rows)`. Nothing shows how it has computed that, but the scores show in its graph.
"""

from typing import Any

from torch import Tensor

from allstep import _core

_DEPTH = 12
_VIEWS = (1, 2)  # Of each sample.


class UnevenGathers:
    """Those of the current step."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def note(self, own: Tensor, gathered: Tensor, ranks: int) -> None:
        if own.ndim > 1 and own.is_floating_point() and len(gathered) != ranks * len(own):
            self._shapes |= {(views * len(own), views * len(gathered)) for views in _VIEWS}

    def clear(self) -> None:
        self._shapes = set()

    def check(self, loss: Tensor) -> None:
        shapes = {
            it for shape in self._shapes if shape[0] != shape[1] for it in (shape, shape[::-1])
        }
        self.clear()
        nodes: set[Any] = {loss.grad_fn} - {None}
        for _ in range(_DEPTH if shapes else 0):
            nodes = {it for node in nodes for it, _ in node.next_functions if it is not None}
            softmaxes = (
                node for node in nodes if node.name().startswith(("LogSoftmax", "LogSigmoid"))
            )
            if any(tuple(node._input_metadata[0].shape) in shapes for node in softmaxes):
                raise refusal()


def refusal() -> _core.Error:
    return _core.Error(
        "the ranks have different numbers of samples in this batch, so a rank's number does not "
        "tell where its rows lie among the gathered ones: compute the whole loss from gathered "
        "values, or give the loader drop_last=True"
    )
