"""The bytes that a rank needs for each parameter, with each way to train by AdamW.

A figure is the peak of the ranks' private memory and of the memory that they share, above what they
had before the model was made. The batch is tiny, so activations hardly count.
"""

import copy
import ctypes
import gc
import os
import re
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import allstep
import torch
import torch.distributed as dist
from results import Target, at_most, part_parser, record
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

WIDTH, TINY_WIDTH, TOKENS = 512, 16, 8


class Peak:
    """Samples the ranks' memory in a thread of rank 0."""

    def __init__(self, group: allstep.Group) -> None:
        pids = allstep.gather_each(group, os.getpid())
        self._group = group
        self._processes = [Path(f"/proc/{pid}") for pid in pids]
        self._samples: list[int] = []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Peak":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Or this job could reuse what the last one has freed.
        self._group.barrier()
        self._before = self._now()
        self._thread.start()
        self._group.barrier()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def bytes_for_each_rank(self) -> float:
        """Collective. The highest so far."""
        self._group.barrier()
        self._samples.append(self._now())
        self._group.barrier()
        return (max(self._samples) - self._before) / self._group.size

    def _now(self) -> int:
        """Proportional set sizes would count shared pages twice while the ranks map them."""
        statuses = "".join((it / "status").read_text() for it in self._processes)
        private = sum(int(size) << 10 for size in re.findall(r"RssAnon:\s*(\d+)", statuses))
        # Each rank maps the whole of each segment, and all of its pages are reserved.
        maps = (self._processes[0] / "maps").read_text().splitlines()
        spans = (line.split()[0].split("-") for line in maps if "memfd:allstep" in line)
        return private + sum(int(end, 16) - int(start, 16) for start, end in spans)

    def _watch(self) -> None:
        while self._group.rank == 0 and not self._ended.wait(0.02):
            self._samples.append(self._now())


def stock_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def zero_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)


def own_adamw(**options: Any) -> Callable[[nn.Module], torch.optim.Optimizer]:
    return lambda model: allstep.AdamW(model.parameters(), **options)


@dataclass(frozen=True)
class Choice:
    title: str
    optimizer_of: Callable[[nn.Module], torch.optim.Optimizer]
    dtype: torch.dtype = torch.float32
    layers: int = 12  # Of 3.15M parameters each.
    targets: tuple[Target, ...] = ()


CHOICES = {
    "ddp": Choice("DDP with torch's `AdamW`", stock_adamw),
    "stock": Choice("A replica with torch's `AdamW`", stock_adamw),
    "zero": Choice("A replica with `ZeroRedundancyOptimizer`", zero_adamw),
    "sharded": Choice("`allstep.AdamW`", own_adamw()),
    "large": Choice(
        "`allstep.AdamW`, 101M parameters",
        own_adamw(),
        layers=32,
        targets=(at_most(10.5, ours="Training"),),
    ),
    "bfloat16": Choice(
        "`allstep.AdamW`, bfloat16 with master weights",
        own_adamw(master_weights=True),
        torch.bfloat16,
    ),
    "fsdp": Choice("A replica after `fully_shard()`", stock_adamw),
}


def measure(group: allstep.Group, name: str, width: int, folder: Path) -> dict[str, list[float]]:
    """The peak from making the model to its second step, and then with a save and one more step."""
    choice = CHOICES[name]
    with Peak(group) as peak:
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, dtype=choice.dtype)
        model = nn.Sequential(layer, *(copy.deepcopy(layer) for _ in range(choice.layers - 1)))
        count = sum(it.numel() for it in model.parameters())
        for part in (*model, model) if name == "fsdp" else ():
            fully_shard(part)
        wrapped: Any = (
            nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            if name == "ddp"
            else allstep.Replica(group, model)
        )
        optimizer = choice.optimizer_of(model)

        def step() -> None:
            optimizer.zero_grad()
            loss = wrapped(torch.randn(TOKENS, width, dtype=choice.dtype)).square().mean()
            loss.backward() if name == "ddp" else wrapped.backward(loss)
            optimizer.step()

        for _ in range(2):
            step()
        training = peak.bytes_for_each_rank()
        with allstep.Checkpoints(group, folder / f"{name}{width}") as checkpoints:
            checkpoints.track("model", model if name == "ddp" else wrapped)
            checkpoints.track("optimizer", optimizer)
            checkpoints.save(2)
            step()
        return {"Training": [training / count], "Saving": [peak.bytes_for_each_rank() / count]}


def main() -> None:
    options = part_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    group = allstep.Group.from_environment(device="cpu")
    group.init_process_group()
    for name in options.rows or CHOICES:
        with tempfile.TemporaryDirectory() as own:
            folder = Path(allstep.broadcast(group, own))
            figures = measure(group, name, TINY_WIDTH, folder)  # Loads the code that it needs.
            if not options.quick:
                figures = measure(group, name, WIDTH, folder)
        if group.rank == 0:
            record("memory", CHOICES[name].title, figures, *CHOICES[name].targets, unit="bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
