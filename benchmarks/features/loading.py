"""allstep's DataLoader and evaluate(), beside torch's loader with its DistributedSampler."""

from collections.abc import Iterable
from typing import Any

import allstep
import torch
import torch.distributed as dist
from harness import Bench, main
from models import mlp
from results import faster
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils import data

SHARE = 128


class Rows(data.Dataset[tuple[Tensor, int]]):
    """A data set of the user's own, for each of whose samples allstep seeds the generators."""

    def __init__(self, count: int) -> None:
        self.inputs = torch.randn(count, 32)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], index % 10


def loaders(bench: Bench, dataset: Any, shuffle: bool, workers: int = 0) -> list[Iterable[Any]]:
    sampler: data.Sampler[int] = data.DistributedSampler(dataset, shuffle=shuffle)
    batch = SHARE * bench.group.size
    return [
        data.DataLoader(dataset, SHARE, sampler=sampler, num_workers=workers),
        allstep.DataLoader(bench.group, dataset, batch, shuffle, num_workers=workers),
    ]


def race_epoch(bench: Bench, name: str, dataset: Any, workers: int = 0) -> None:
    theirs, ours = loaders(bench, dataset, shuffle=True, workers=workers)
    contenders = {
        "PyTorch": lambda: sum(1 for _ in theirs),
        "allstep": lambda: sum(1 for _ in ours),
    }
    bench.race(f"An epoch of {name}", contenders, faster("PyTorch"), turns=5, warm_up=1)


def epoch(bench: Bench) -> None:
    for count in bench.sizes(10_000):
        tensors = data.TensorDataset(torch.randn(count, 32), torch.randint(10, (count,)))
        race_epoch(bench, f"{count:,} rows of tensors", tensors)
        race_epoch(bench, f"{count:,} rows of tensors, with a worker", tensors, workers=1)
    for count in bench.sizes(2000):
        race_epoch(bench, f"{count:,} rows of a custom data set", Rows(count))


def race_first_batch(bench: Bench, count: int) -> None:
    theirs, ours = loaders(bench, range(count), shuffle=True)
    contenders = {"PyTorch": lambda: next(iter(theirs)), "allstep": lambda: next(iter(ours))}
    name = f"The first batch of {count:,} shuffled samples"
    bench.race(name, contenders, faster("PyTorch"), turns=3, warm_up=0)


def first_batch(bench: Bench) -> None:
    for count in bench.sizes(1_000_000):
        race_first_batch(bench, count)


def race_evaluation(bench: Bench, count: int) -> None:
    case = mlp(256, rows=count)
    theirs, ours = loaders(bench, data.TensorDataset(case.inputs, case.labels), shuffle=False)
    replica = allstep.Replica(bench.group, case.model)

    def measure(batch: list[Tensor]) -> dict[str, Tensor]:
        logits, labels = case.model(batch[0]), batch[1]
        losses = cross_entropy(logits, labels, reduction="none")
        return {"loss": losses, "accuracy": logits.argmax(1) == labels}

    @torch.no_grad()
    def by_hand() -> Tensor:
        sums = torch.zeros(2, dtype=torch.float64)
        for batch in theirs:
            sums += torch.stack([figure.sum() for figure in measure(batch).values()])
        dist.all_reduce(sums)
        return sums / count

    contenders = {"PyTorch": by_hand, "allstep": lambda: replica.evaluate(measure, ours)}
    name = f"`evaluate` of MLP 256 on {count:,} samples"
    bench.race(name, contenders, faster("PyTorch"), turns=5, warm_up=1)


def evaluate(bench: Bench) -> None:
    for count in bench.sizes(4000):
        race_evaluation(bench, count)


if __name__ == "__main__":
    main(epoch, first_batch, evaluate)
