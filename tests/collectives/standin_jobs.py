"""The ranks of test_on_standin.py. The argument names what they do."""

import ctypes
import gc
import os
import sys
from datetime import timedelta

import allstep
import torch
import torch.distributed as dist
from support import standin


def train(group):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1, bias=False)
    replica = allstep.Replica(group, model)
    for _ in range(4):
        model.zero_grad()
        x = torch.full((1, 3), 2.0 * group.rank, device=group.device)
        replica.backward(model(x).mean(), 1)
    return model.weight.grad


def registered():
    gradient = train(allstep.Group.from_environment())
    gc.collect()  # The gradient is a view of its bucket, and has outlived its group.
    collectives = ctypes.CDLL(standin.PLUGIN).allstep_standin_registered_collectives()
    print(collectives, gradient.tolist())


def one_rank_cannot_register():
    if os.environ["RANK"] == "1":
        os.environ["NCCL_LOCAL_REGISTER"] = "0"
    registered()


def registered_beside_other_memory():
    group = allstep.Group.from_environment(timeout=20)
    group.init_process_group()
    gradient = train(group)
    for all_reduce in (group.all_reduce, dist.all_reduce):
        x = gradient.fill_(1) if group.rank == 0 else torch.ones_like(gradient)
        all_reduce(x)
        print(x.tolist())


def narrow_sums():
    """In bfloat16, 256 + 1 is 256, but 258 exists."""
    group = allstep.Group.from_environment()
    addend = 1.0 if group.rank else 256.0
    x = torch.tensor([addend], device=group.device, dtype=torch.bfloat16)
    group.all_reduce(x)
    sums = [x.item()]
    for sharding in ("off", "on"):
        model = torch.nn.ParameterList(torch.zeros(size) for size in (3000, 700, 5000))
        replica = allstep.Replica(group, model, wire="bfloat16", bucket_mb=0.002)
        optimizer = allstep.SGD(replica, lr=1, sharding=sharding)
        for _ in range(2):
            optimizer.zero_grad()
            replica.backward(sum(p.sum() * (addend * 2**i) for i, p in enumerate(model)) * 3, 1)
            optimizer.step()
        sums += (
            torch.cat([p.detach().cpu() / -(2 << i) for i, p in enumerate(model)]).unique().tolist()
        )
    print(sums)


def void_results():
    group = allstep.Group.from_environment()
    group.init_process_group()
    for count in (1 << 14, 1 << 20):
        dist.barrier()
        deserted = dist.new_group(timeout=timedelta(seconds=3))
        if group.rank == 0:
            x = torch.ones(count, device=group.device)
            dist.all_reduce(x, group=deserted)
            print(f"{x.isnan().sum().item()} of {count} are NaN", file=sys.stderr, flush=True)
            try:
                dist.all_reduce(x, group=deserted)
            except allstep.PeerError as error:
                print("the next call blames rank", error.rank)
    dist.barrier()


globals()[sys.argv[1]]()
