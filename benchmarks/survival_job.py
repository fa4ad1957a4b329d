"""survival.py's job: `allstep OUT` or `ddp OUT`. It starts in 5 s, and saves every 200 steps."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

START_SECONDS = 5
SAVE_EVERY = 200
BATCH = 512
BATCHES = 16

began = time.monotonic()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch._C._distributed_c10d import PrefixStore, TCPStore  # noqa: E402

torch.manual_seed(0)
inputs = torch.randn(BATCHES, BATCH, 784)
labels = torch.randint(10, (BATCHES, BATCH))
model = nn.Sequential(
    nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
)


def finish_starting() -> None:
    """Stands for what a real job loads and compiles."""
    time.sleep(max(began + START_SECONDS - time.monotonic(), 0))


def loss_of(module: nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    share = (step % BATCHES, slice(rank, None, size))
    return nn.functional.cross_entropy(module(inputs[share]), labels[share])


def log(out: Path, step: int, ranks: int, entered: float) -> None:
    record = {"step": step, "ranks": ranks, "entered": entered, "time": time.monotonic()}
    with open(out / "metrics.jsonl", "a") as file:
        print(json.dumps(record), file=file)


def with_allstep(out: Path) -> None:
    import allstep

    group = allstep.Group.from_environment(device="cpu")
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica, lr=1e-3, sharding="off")
    checkpoints = allstep.Checkpoints(group, out / "checkpoints")
    checkpoints.track("model", replica)
    checkpoints.track("optimizer", optimizer)
    checkpoints.resume()
    finish_starting()

    def train() -> None:
        entered = time.monotonic()
        for step in itertools.count(replica.steps):
            loss = loss_of(model, step, group.rank, group.size)
            replica.backward(loss, weight=len(range(group.rank, BATCH, group.size)))
            optimizer.step()
            optimizer.zero_grad()
            if replica.steps % SAVE_EVERY == 0:
                checkpoints.save(replica.steps)
            checkpoints.commit(replica.steps)
            if group.rank == 0:
                log(out, step + 1, group.size, entered)

    checkpoints.run(train)


def with_ddp(out: Path) -> None:
    # torchrun's store outlives a restart, and with it the dead workers' addresses.
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    first = 0
    checkpoint = out / "checkpoint.pt"
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    finish_starting()

    entered = time.monotonic()
    for step in itertools.count(first):
        torch.autograd.backward(loss_of(replica, step, rank, size))
        optimizer.step()
        optimizer.zero_grad()
        if rank > 0:
            continue
        if (step + 1) % SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step + 1}, out / "partial.pt")
            (out / "partial.pt").replace(checkpoint)
        log(out, step + 1, size, entered)


if __name__ == "__main__":
    {"allstep": with_allstep, "ddp": with_ddp}[sys.argv[1]](Path(sys.argv[2]))
