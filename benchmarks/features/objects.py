"""Collectives on Python values, beside torch.distributed's on Gloo, which pickle them."""

from typing import Any

import allstep
import torch
import torch.distributed as dist
from harness import Bench, main
from results import faster


def race_gather(bench: Bench, name: str, value: Any, turns: int = 15) -> None:
    contenders = {
        "PyTorch": lambda: dist.all_gather_object([None] * bench.group.size, value),
        "allstep": lambda: allstep.gather(bench.group, value),
    }
    bench.race(f"`gather` of {name}", contenders, faster("PyTorch"), turns=turns, warm_up=1)


def own_numbers(bench: Bench, count: int) -> range:
    return range(bench.group.rank * count, (bench.group.rank + 1) * count)


def strings(bench: Bench) -> None:
    for count in bench.sizes(10_000):
        race_gather(bench, f"{count:,} strings", [f"word {it}" for it in own_numbers(bench, count)])


def numbers(bench: Bench) -> None:
    for count in bench.sizes(10_000):
        race_gather(bench, f"{count:,} numbers", list(own_numbers(bench, count)))


def detections(bench: Bench) -> None:
    for count in bench.sizes(200):
        found = [{"boxes": torch.rand(5, 4), "id": it} for it in range(count)]
        race_gather(bench, f"{count:,} detections", found, turns=3)


def tensors(bench: Bench) -> None:
    for megabytes in bench.sizes(4):
        race_gather(
            bench, f"a tensor of {megabytes} MB", torch.rand(megabytes * 250, 1000), turns=3
        )


def race_broadcast(bench: Bench, name: str, value: Any) -> None:
    contenders = {
        "PyTorch": lambda: dist.broadcast_object_list([value], src=0),
        "allstep": lambda: allstep.broadcast(bench.group, value),
    }
    bench.race(f"`broadcast` of {name}", contenders, faster("PyTorch"))


def broadcast(bench: Bench) -> None:
    for count in bench.sizes(1000):
        settings = {f"key {it}": it / 2 for it in range(count)}
        race_broadcast(bench, f"a dict of {count:,} numbers", settings)
    for megabytes in bench.sizes(4):
        race_broadcast(bench, f"a tensor of {megabytes} MB", torch.rand(megabytes * 250, 1000))


def race_metrics(bench: Bench, count: int) -> None:
    loss = torch.tensor(0.5)

    def by_hand() -> float:
        """The sum stays a tensor, as it must if a GPU is not to be waited for."""
        sums, weight = torch.zeros(2, dtype=torch.float64), 0
        total = sums[0]
        for _ in range(count):
            total.add_(loss.detach(), alpha=32)
            weight += 32
        sums[1] = weight
        dist.all_reduce(sums)
        return (sums[0] / sums[1]).item()

    def with_metrics() -> float:
        metrics = allstep.Metrics(bench.group)
        for _ in range(count):
            metrics.add("loss", loss, 32)
        return metrics.compute()["loss"].value

    contenders = {"PyTorch": by_hand, "allstep": with_metrics}
    bench.race(f"`Metrics`: the mean of {count:,} batches", contenders, faster("PyTorch"))


def metrics(bench: Bench) -> None:
    for count in bench.sizes(1000):
        race_metrics(bench, count)


if __name__ == "__main__":
    main(strings, numbers, detections, tensors, broadcast, metrics)
