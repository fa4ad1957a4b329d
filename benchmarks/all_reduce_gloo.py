"""Gloo's worker in all_reduce.py, which measures as `allstep bench` does: SIZES in bytes."""

import json
import sys
import time

import torch
import torch.distributed as dist
from jobs import tune_like_allstep


def median_seconds(size: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size // 4) % 251).float()
    values = torch.empty_like(pattern)
    seconds = torch.empty(min(max((1 << 26) // size, 7), 51))
    for turn in range(-2, len(seconds)):
        torch.add(pattern, rank + turn, out=values)
        dist.barrier()
        dist.barrier()
        begin = time.perf_counter()
        dist.all_reduce(values)
        seconds[turn] = time.perf_counter() - begin
    if not values.equal((pattern + len(seconds) - 1) * ranks + sum(range(ranks))):
        raise RuntimeError(f"wrong sums at {size} bytes")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.median().item()


if __name__ == "__main__":
    tune_like_allstep()
    dist.init_process_group("gloo")
    for size in map(int, sys.argv[1].split(",")):
        microseconds = median_seconds(size) * 1e6
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size, "microseconds": microseconds}))
    dist.destroy_process_group()
