"""What micro-batches of a fixed size cost: allstep run -n 2 benchmarks/micro_batches.py"""

import copy
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Literal

import allstep
import torch
from report import Target, print_table, print_targets, with_spread
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

Size = int | Literal["auto"] | None

LENGTH, TOKENS_OF_A_RANK, SYMBOLS = 128, 2048, 8192
WARM_UP, STEPS = 3, 12
SIZES: dict[str, Size] = {
    "Whole shares": None,
    '"auto"': "auto",
    **{f"{tokens} tokens": tokens // LENGTH for tokens in (1024, 512, 256)},
}


def timed_steps(group: allstep.Group, model: nn.Module, size: Size) -> Iterator[float]:
    """The time of each step in ms, with its loading and its update."""
    batch_size = group.size * TOKENS_OF_A_RANK // LENGTH
    seeded = torch.Generator().manual_seed(0)
    texts = torch.randint(SYMBOLS, ((WARM_UP + STEPS) * batch_size, LENGTH), generator=seeded)
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica)
    batches = iter(allstep.DataLoader(group, texts, batch_size, micro_batch_size=size))

    def compute_loss(ids: Tensor) -> Tensor:
        loss: Tensor = model(ids, labels=ids).loss
        return loss

    while True:
        group.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = replica.forward_backward(compute_loss, next(batches))
        optimizer.step()
        assert loss.isfinite()  # This waits for a GPU.
        yield 1000 * (time.perf_counter() - start)


def main() -> int:
    allstep.tune_allocator()  # Or whole shares would pay for faulting their activations in.
    group = allstep.Group.from_environment()
    config = GPT2Config.from_dict({"vocab_size": SYMBOLS, "n_embd": 256, "n_layer": 4, "n_head": 4})
    model = GPT2LMHeadModel(config)
    runs = [timed_steps(group, copy.deepcopy(model), size) for size in SIZES.values()]
    turns = [[next(run) for run in runs] for _ in range(WARM_UP + STEPS)][WARM_UP:]
    if group.rank > 0:
        return 0
    times = dict(zip(SIZES, zip(*turns, strict=True), strict=True))
    ratios = {
        name: statistics.median(turn[column] / turn[0] for turn in turns)
        for column, name in enumerate(SIZES)
    }
    print_table(
        f"GPT-2 of 4 x 256 with dropout, {TOKENS_OF_A_RANK} tokens on each of {group.size} ranks",
        ("Micro-batches", "ms a step", "Ratio"),
        [(name, with_spread(times[name]), f"{ratios[name]:.3f}") for name in SIZES],
    )
    target = Target("micro-batches of 512 tokens to whole shares", ratios["512 tokens"], most=1.15)
    return 0 if print_targets([target]) else 1


if __name__ == "__main__":
    sys.exit(main())
