"""The demo job as a PyTorch DDP script that checkpoints and resumes: DATA OUT WIDTH."""

import gzip
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import tune_like_allstep
from models import mlp_layers
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore

BATCH = 128
SAVE_EVERY = 500


def read(file: Path, header: int) -> torch.Tensor:
    content = bytearray(gzip.decompress(file.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


def main(data: Path, out: Path, width: int) -> None:
    tune_like_allstep()
    # torchrun's store outlives a restart, and with it the dead workers' addresses.
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    images = read(data / "train-images-idx3-ubyte.gz", 16).view(-1, 784)
    labels = read(data / "train-labels-idx1-ubyte.gz", 8).long()
    model = mlp_layers(width)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    step = 0
    checkpoint = out / "checkpoint.pt"
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    replica = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )

    while True:
        epoch, passed = divmod(step, len(images) // BATCH + 1)
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch))
        for batch in torch.split(order, BATCH)[passed:]:
            share = batch[rank::size]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(replica(images[share] / 255), labels[share])
            torch.autograd.backward(loss)
            optimizer.step()
            step += 1
            if rank > 0:
                continue
            with open(out / "metrics.jsonl", "a") as log:
                print(json.dumps({"step": step, "loss": loss.item()}), file=log)
            if step % SAVE_EVERY == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, out / "partial.pt")
                (out / "partial.pt").replace(checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
