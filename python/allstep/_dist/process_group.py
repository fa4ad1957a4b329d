"""The torch.distributed backend "allstep", and the ways between a Group and a process group."""

import os
import secrets
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store
from torch.distributed.constants import default_pg_timeout

from allstep import _core
from allstep._core import Error, Group
from allstep._dist import spawned

NAME = "allstep"


def register() -> None:
    """Runs on `import allstep`, or when torch finds the package's entry point."""
    if NAME in dist.Backend.backend_list:
        return
    devices = ["cpu", "cuda"]
    if os.environ.get("ALLSTEP_DEVICE_PLUGIN"):
        devices.append(torch._C._get_privateuse1_backend_name())
    dist.Backend.register_backend(NAME, _make_backend, extended_api=True, devices=devices)


def _make_backend(options: Any, given: object) -> _core.TorchBackend:
    if isinstance(given, Group):
        return _core.TorchBackend(given)
    store, ranks = options.store, list(options.global_ranks_in_group)
    timeout = _seconds(options.timeout)
    if ranks and (world := _group_behind(dist.group.WORLD)) is not None:
        name = store.compare_set("allstep/name", "", secrets.token_hex(8)).decode()
        return _core.TorchBackend(world._part(f"torch-{name}/", ranks, timeout))
    if ranks and len(ranks) < dist.get_world_size():
        raise Error(
            f"a part of a {dist.get_backend()} job cannot use the backend allstep: give that name "
            "to init_process_group()"
        )
    group = _join(store, options.group_rank, options.group_size, "auto", timeout)
    if group.device.type == "cpu":
        _keep_freed_memory()
    return _core.TorchBackend(group)


def _keep_freed_memory() -> None:
    """DDP frees its gradients in each step, and glibc would have the kernel fault them in again.

    Unlike tune_allocator() this keeps a bounded amount, and gives way to the user's settings.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ
    )
    if not tuned:
        _core.keep_freed_memory()


def _seconds(timeout: timedelta) -> float | None:
    """ALLSTEP_TIMEOUT takes the place of torch's default."""
    if timeout == default_pg_timeout and "ALLSTEP_TIMEOUT" in os.environ:
        return None
    return timeout.total_seconds()


def _join(store: Store, rank: int, size: int, device: str, timeout: float | None) -> Group:
    """Collective. A group of all the job's processes, numbered as torch.distributed has them."""
    variables = None
    if _core.launched_size() != size:
        variables = spawned.variables_for(store, rank, size)
    group = _core.join(variables, device, timeout)
    ranks = _core.gather_each(group, rank, label="ranks in torch.distributed")
    if ranks == sorted(ranks):
        return group
    return group._part("torch/", sorted(range(size), key=ranks.__getitem__), timeout)


def _group_behind(process_group: Any) -> Group | None:
    for device in process_group._device_types:
        backend = process_group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, _core.TorchBackend):
            return backend.group
    return None


def _timeout_of(process_group: Any) -> float | None:
    """None for a backend that keeps no timeout, such as MPI."""
    for device in process_group._device_types:
        with suppress(AttributeError, RuntimeError):
            timeout: timedelta = process_group._get_backend(device).options._timeout
            return timeout.total_seconds()
    return None


def from_process_group(process_group: object, device: str, timeout: float | None) -> Group:
    if not dist.is_initialized():
        raise Error(
            "torch.distributed is not initialised: call its init_process_group() first, or use "
            "Group.from_environment()"
        )
    if process_group is None:
        process_group = dist.group.WORLD
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f"from_process_group() takes a group that this rank is in, not {process_group!r}"
        )
    if (group := _group_behind(process_group)) is not None:
        if device != "auto" and (device == "cpu") != (group.device.type == "cpu"):
            raise Error(f"the process group is on {group.device}, not on the device {device}")
        if timeout is not None:
            process_group.set_timeout(timedelta(seconds=timeout))
        return group
    if process_group.size() < dist.get_world_size():
        raise Error(
            f"a Group cannot be made from a part of a {dist.get_backend()} job: make one from the "
            "default process group, and split() it"
        )
    if timeout is None and "ALLSTEP_TIMEOUT" not in os.environ:
        timeout = _timeout_of(process_group)
    store = dist.distributed_c10d._get_default_store()
    return _join(store, process_group.rank(), process_group.size(), device, timeout)


def init_process_group(group: Group) -> None:
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        if (rank, size) != (group.rank, group.size):
            raise Error(
                f"torch.distributed is already initialised, as rank {rank} of {size}, but this "
                f"is rank {group.rank} of {group.size}"
            )
        return
    store = _serve_store(group)
    dist.init_process_group(
        NAME, store=store, rank=group.rank, world_size=group.size, pg_options=group
    )


def _serve_store(group: Group) -> Store:
    """Collective. Other backends' groups, and libraries, expect a store that all ranks share."""
    if group.size == 1:
        return HashStore()
    servers: list[_core.TorchStoreServer] = []

    def serve() -> tuple[str, int, str]:
        if group.local_size == group.size:
            host = f"@allstep-{secrets.token_hex(16)}"
        elif os.environ.get("RANK") == "0" and "MASTER_ADDR" in os.environ:
            host = os.environ["MASTER_ADDR"].strip("[]")
        else:
            host = socket.gethostname()
        servers.append(server := _core.TorchStoreServer(host, group.size))
        return host, server.port, server.secret

    host, port, secret = group.on_rank_zero(serve)
    with group.rank_zero_first():
        store = _core.TorchStore(host, port, secret)
    for server in servers:
        server.stop_listening()
    return store
