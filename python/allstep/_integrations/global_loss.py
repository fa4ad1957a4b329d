"""The user's loss, the framework's multiples of it, and its value over all ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


class Scaling:
    """The factors that a framework has put on a loss, for accumulation and for float16.

    In the loss's graph they could be taken for counts, so they are applied to its gradient. If
    `scaled` turns out to be more than a multiple of `loss`, it is the loss itself.
    """

    def __init__(self, loss: Tensor, scaled: Tensor) -> None:
        self.loss, self._nodes = loss, list[Any]()
        node: Any = scaled.grad_fn
        while node is not loss.grad_fn:
            inputs = [each for each, _ in getattr(node, "next_functions", ()) if each is not None]
            if len(inputs) != 1 or not node.name().startswith(("MulBackward", "DivBackward")):
                self.loss, self._nodes = scaled, []
                return
            self._nodes.append(node)
            (node,) = inputs

    def __call__(self, number: Tensor) -> Tensor:
        with torch.no_grad():
            for node in self._nodes:
                (number,) = (each for each in node(number) if each is not None)
        return number

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._nodes:
                register: Any = self.loss.register_hook
                undo.callback(register(lambda seed: self(seed).to(seed)).remove)
            yield


class GlobalLoss:
    """The `value` over all ranks of a micro-batch's `loss`."""

    def __init__(self, loss: Tensor, value: Tensor, has_sum: bool) -> None:
        self._loss, self.value, self.has_sum = loss, value, has_sum
        self.own = loss.detach().clone()

    def like(self, multiple: Tensor) -> Tensor:
        """The global value of a multiple of the loss."""
        scaling = Scaling(self._loss, multiple)
        value = scaling(self.value) if scaling.loss is self._loss else multiple.detach()
        return value.to(multiple).reshape(multiple.shape)

    def put_into(self, multiple: Tensor) -> None:
        """For whoever logs that tensor after backward."""
        multiple.data.copy_(self.like(multiple))
