"""Trains alike with and without compression, on two hosts. Rank 0 prints what came of it."""

import hashlib
import json
import os
from pathlib import Path

import allstep
import torch
from torch import nn


def bytes_sent():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")


def train(group, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400))
    replica = allstep.Replica(group, model, bucket_mb=0.5)
    optimizer = allstep.AdamW(replica, sharding="on" if kind == "sharded" else "auto")
    batches = torch.randn(2, group.size, 8, 400)[:, group.rank]
    group.barrier()
    before, timer = bytes_sent(), allstep.LoopTimer(group)
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=kind != "float32"):
            loss = model(x).float().square().mean()
        replica.backward(loss, len(x))
        optimizer.step()
    summary = timer.summary()
    sent = bytes_sent() - before
    weights = group.all_gather(nn.utils.parameters_to_vector(model.parameters()).detach())
    digests = [hashlib.sha256(of_rank.numpy()).hexdigest() for of_rank in weights]
    return {"weights": digests, "bytes": sent, "summary": summary}


groups = {"default": allstep.Group.from_environment()}
# Rank 0's setting counts for all.
if groups["default"].rank == 0:
    os.environ["ALLSTEP_COMPRESSION"] = "off"
groups["off"] = allstep.Group.from_environment()
runs = {
    kind: {name: train(group, kind) for name, group in groups.items()}
    for kind in ("autocast", "float32", "sharded")
}
if groups["default"].rank == 0:
    print(json.dumps(runs))
