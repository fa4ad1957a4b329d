"""Steps with a sparse embedding beside DDP's, for a table and for one of ten times as many rows."""

from collections.abc import Callable, Iterable

import allstep
import torch
from harness import Bench, main
from results import faster
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, SAMPLES, IDS = 32, 256, 8
Optimizers = Callable[[nn.Sequential], Iterable[torch.optim.Optimizer]]


def stock_sgd(model: nn.Sequential) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(model.parameters(), 0.01)]


def own_sgd(model: nn.Sequential) -> list[torch.optim.Optimizer]:
    return [allstep.SGD(model.parameters(), 0.01)]


def sparse_adam(model: nn.Sequential) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.Adam(model[2].parameters(), fused=True),
    ]


def training(bench: Bench, rows: int, way: str, optimizers_of: Optimizers) -> Callable[[], None]:
    """Returns a step. Each step and rank uses other rows."""
    table = nn.Embedding(rows, WIDTH, sparse=True, _weight=torch.full((rows, WIDTH), 0.1))
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(IDS * WIDTH, 1))
    forward = DistributedDataParallel(model) if way == "DDP" else model
    backward = allstep.Replica(bench.group, model).backward if way == "allstep" else None
    optimizers = optimizers_of(model)
    generator = torch.Generator().manual_seed(bench.group.rank)

    def step() -> None:
        model.zero_grad()
        loss = forward(torch.randint(rows, (SAMPLES, IDS), generator=generator)).square().mean()
        (backward or torch.Tensor.backward)(loss)
        for optimizer in optimizers:
            optimizer.step()

    return step


def race(bench: Bench, name: str, rows: int, by: float, stock: Optimizers, own: Optimizers) -> None:
    contenders = {
        "no communication": training(bench, rows, "alone", stock),
        "DDP": training(bench, rows, "DDP", stock),
        "allstep": training(bench, rows, "allstep", own),
    }
    bench.race(f"{name}, {rows:,} rows", contenders, faster("DDP", by=by), calls=10)


def sgd(bench: Bench) -> None:
    for rows in bench.sizes(10_000 if bench.quick else 1_000_000):
        race(bench, "`allstep.SGD`", rows, 2, stock_sgd, own_sgd)


def stock_optimizers(bench: Bench) -> None:
    for rows in bench.sizes(100_000):
        race(bench, "torch's `SGD`", rows, 2, stock_sgd, stock_sgd)
        race(bench, "`SparseAdam`", rows, 1, sparse_adam, sparse_adam)


if __name__ == "__main__":
    main(sgd, stock_optimizers)
