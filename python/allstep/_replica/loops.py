"""The Python side of a replica's forward_backward() and evaluate()."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch
from torch import Tensor, nn

from allstep import _core
from allstep._data.micro_batches import MicroBatches
from allstep._replica import fsdp_checks
from allstep._util import rng, slabs

if TYPE_CHECKING:
    from allstep._replica.replica import Replica

Term = Tensor | None | tuple[Tensor | None, SupportsFloat]
Loss = Tensor | Iterable[Term] | Mapping[str, Term] | None
Figure = Tensor | tuple[SupportsFloat, SupportsFloat]
Weighted = tuple[Tensor | None, float | None]


def _plain(loss: Tensor | None) -> Tensor | None:
    if slabs.is_dtensor(loss):
        fsdp_checks.refuse_direct_use("a parameter")
    return loss


def _loss_and_weight(term: Any) -> Weighted:
    if isinstance(term, Tensor | None):
        return _plain(term), None
    if (
        isinstance(term, tuple | list)
        and len(term) == 2
        and isinstance(term[0], Tensor | None)
        and hasattr(term[1], "__float__")
    ):
        return _plain(term[0]), float(term[1])
    raise TypeError(
        "backward() takes a loss, as in replica.backward(loss); a loss and its weight, which is "
        "what it is the mean over; or a list or dict of losses or (loss, weight) pairs alone"
    )


def terms_of(loss: Any) -> tuple[list[Weighted], list[str] | None]:
    """The losses with their weights, and their names if they have any."""
    if isinstance(loss, Mapping):
        return [_loss_and_weight(loss[name]) for name in sorted(loss)], [*map(str, sorted(loss))]
    is_one = isinstance(loss, Tensor) or not isinstance(loss, Iterable)
    return [*map(_loss_and_weight, [] if loss is None else [loss] if is_one else loss)], None


def _is_loss_and_weight(result: Any) -> bool:
    """Tells (loss, weight) from two losses. A count may be a tensor, but is not of floats."""
    if not isinstance(result, tuple) or len(result) != 2 or result[1] is None:
        return False
    weight = result[1]
    if not isinstance(weight, Tensor):
        return isinstance(weight, SupportsFloat)
    if weight.is_floating_point() and not weight.requires_grad:
        raise TypeError(
            "compute_loss returns two tensors, of which the second may be a weight or a loss: "
            "return (loss, float(weight)), or the losses in a list"
        )
    return not weight.is_floating_point()


def _calling(replica: "Replica", function: Callable[[Any], Any], micro_batch: Any) -> Any:
    """A micro-batch that runs out of memory comes again, and FSDP2 must then start afresh."""
    try:
        return function(micro_batch)
    except BaseException:
        if replica._sharded:
            replica._sharded.end_passes()
        raise


def forward_backward(replica: "Replica", compute_loss: Callable[[Any], Any], batch: Any) -> Tensor:
    if not callable(compute_loss):
        raise TypeError(
            "write replica.forward_backward(compute_loss, batch), where compute_loss(micro_batch) "
            "returns the loss"
        )
    share, device = MicroBatches._of(batch), replica.group.device

    def compute(begin: int, end: int, seed: int | None) -> tuple[list[Weighted], list[str] | None]:
        micro_batch = share._on_device(begin, end, device)
        if seed is not None:
            rng.seed_beside_torch(seed)
        result = _calling(replica, compute_loss, micro_batch)
        if result is None:
            raise TypeError("compute_loss has returned None: it must return the loss")
        return terms_of([result] if _is_loss_and_weight(result) else result)

    batcher, cut = share._batcher, share._cut
    is_fixed = batcher is not None and batcher.is_fixed
    with rng.kept_beside_torch() if is_fixed else nullcontext():
        keys = cut.salts if is_fixed else ()
        return _core.forward_backward(replica, cut.ranges, batcher, keys, compute)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(modes[0][1])
        for layer, was_training in modes:
            layer.training = was_training


def _values_and_weight(figure: Any) -> Weighted:
    if isinstance(figure, tuple) and len(figure) == 2:
        return torch.as_tensor(figure[0], dtype=torch.float64), float(figure[1])
    return torch.as_tensor(figure, dtype=torch.float64), None


def evaluate(
    replica: "Replica",
    measure: Callable[[Any], Mapping[str, Figure]],
    loader: Iterable[Any],
) -> dict[str, float]:
    group = replica._group
    usage = "write replica.evaluate(measure, loader), where measure(batch) returns a dict"
    if not callable(measure):
        raise TypeError(usage)
    if isinstance(getattr(loader, "sampler", None), torch.utils.data.DistributedSampler):
        raise TypeError(
            "torch's DistributedSampler repeats or drops samples to make the ranks even: evaluate "
            "on allstep.DataLoader(group, dataset, batch_size=GLOBAL)"
        )

    def figures_of(share: MicroBatches, begin: int, end: int) -> dict[str, Weighted]:
        figures = _calling(replica, measure, share._on_device(begin, end, group.device))
        if not isinstance(figures, Mapping):
            raise TypeError(f"{usage}, not a {type(figures).__name__}")
        return {str(name): _values_and_weight(figure) for name, figure in figures.items()}

    metrics = _core.Metrics(group)
    with _evaluating(replica.module):
        for share in map(MicroBatches._of, loader):
            add = functools.partial(figures_of, share)
            _core.add_share(metrics, group, share._cut.ranges, share._batcher, add)
            replica._serve_evaluation(False)
        replica._serve_evaluation(True)
    if replica._sharded:
        replica._sharded.end_passes()
    return {name: mean.value for name, mean in metrics.compute().items()}
