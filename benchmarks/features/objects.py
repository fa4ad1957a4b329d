"""Collectives on Python values, beside torch.distributed's on Gloo, which pickle them."""

from typing import Any

import allstep
import torch
import torch.distributed as dist
from harness import Bench, main
from results import faster


def race_gather(bench: Bench, name: str, value: Any) -> None:
    contenders = {
        "PyTorch": lambda: dist.all_gather_object([None] * bench.group.size, value),
        "allstep": lambda: allstep.gather(bench.group, value),
    }
    bench.race(f"`gather` of {name}", contenders, faster("PyTorch"), turns=5, warm_up=1)


def strings(bench: Bench) -> None:
    for count in bench.sizes(10_000):
        race_gather(bench, f"{count:,} strings", [f"word {it}" for it in range(count)])


def numbers(bench: Bench) -> None:
    for count in bench.sizes(10_000):
        race_gather(bench, f"{count:,} numbers", list(range(count)))


def detections(bench: Bench) -> None:
    for count in bench.sizes(200):
        found = [{"boxes": torch.rand(5, 4), "id": it} for it in range(count)]
        race_gather(bench, f"{count:,} detections", found)


def tensors(bench: Bench) -> None:
    for megabytes in bench.sizes(4):
        race_gather(bench, f"a tensor of {megabytes} MB", torch.rand(megabytes * 250, 1000))


if __name__ == "__main__":
    main(strings, numbers, detections, tensors)
