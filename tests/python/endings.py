"""The two ranks of test_endings.py. The argument names what they do."""

import ctypes
import os
import signal
import sys
import time

import allstep
import torch
from support import devices


def ones(group):
    return torch.ones(50_000, device=group.device)


def connect():
    group = allstep.Group.from_environment(timeout=30)
    group.all_reduce(ones(group))
    devices.synchronize(group.device)
    return group


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def close_while_holding_pythons_lock():
    group = connect()
    sys.setswitchinterval(60)
    x = ones(group)
    x.untyped_storage()  # Dropping a storage that Python has seen takes Python's lock.
    devices.stall(group.device, 0.1)
    group.all_reduce(x)
    del x
    busy_until = time.monotonic() + 1
    while time.monotonic() < busy_until:
        pass
    del group
    sys.setswitchinterval(0.005)


def leak_a_group():
    group = connect()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    devices.stall(group.device, 1)
    group.all_reduce(ones(group))


def end_in_order(group):
    close_while_holding_pythons_lock()
    leak_a_group()
    x = ones(group) * (7 + group.rank)
    if group.rank == 1:
        time.sleep(3)  # Longer than a closing group waits for its peers.
    group.broadcast(x)
    if group.rank == 1:
        print("received", x[-1].item())


def read_after_the_peer_left(group):
    x = ones(group)
    if group.rank == 1:
        time.sleep(0.3)
        os._exit(0)
    group.all_reduce(x)
    print("read", x[0].item(), file=sys.stderr, flush=True)
    group.barrier()


def train_until(group, fault):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    replica = allstep.Replica(group, model, bucket_mb=0.004)
    optimizer, x = allstep.AdamW(replica), torch.ones(4, 32, device=group.device)
    for step in range(10):
        if step == 3:
            fault(x)
        optimizer.zero_grad()
        loss = model(x).square().mean()
        replica.backward(loss, 4)
        optimizer.step()
        loss.item()


def killed_between_steps(group):
    train_until(group, lambda x: group.rank == 1 and die())


def killed_while_a_kernel_waits(group):
    def fault(x):
        if group.rank == 1:
            time.sleep(0.3)
            die()
        group.all_reduce(x)
        x.sum().item()

    train_until(group, fault)


def index_out_of_range(group):
    train_until(group, lambda x: group.rank == 1 and x[torch.tensor([77], device=group.device)])


def main(name):
    # The launcher would end the survivor before its own report is seen.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    group = connect()
    try:
        globals()[name](group)
    except allstep.PeerError as error:
        print(f"rank {group.rank} blames rank {error.rank}: {error}", flush=True)
        sys.exit(3)


main(sys.argv[1])
