"""Jobs whose processes were started from Python, and so have no launcher's variables."""

import multiprocessing
import os
import secrets
import socket
import warnings

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.utils.data import get_worker_info

from allstep._core import Error


def job_variables() -> dict[str, str] | None:
    """What a launcher would have set, taken from torch.distributed. None for a lone process."""
    if get_worker_info() is not None:
        return None
    if dist.is_available() and dist.is_initialized():
        if dist.get_world_size() == 1:
            return None
        store = dist.distributed_c10d._get_default_store()
        return variables_for(store, dist.get_rank(), dist.get_world_size())
    if multiprocessing.parent_process() is not None and not os.environ.get("WORLD_SIZE"):
        _question_a_lone_child()
    return None


def variables_for(store: Store, rank: int, size: int) -> dict[str, str]:
    """What a launcher would have set for the processes that share a store of torch's."""
    ranks = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    secret = {"ALLSTEP_SECRET": os.environ.get("ALLSTEP_SECRET", "")}
    return ranks | secret | _meeting_place(store) if size > 1 else ranks


def _meeting_place(store: Store) -> dict[str, str]:
    server = store
    while isinstance(server, PrefixStore):
        server = server.underlying_store
    if isinstance(server, TCPStore):
        host = f"[{server.host}]" if ":" in server.host else server.host
        return {"ALLSTEP_STORE": f"{host}:{server.port}"}

    # Any other store only tells the ranks of a socket, at which rank 0 serves one.
    host = socket.gethostname()
    agreed = store.compare_set("allstep/socket", "", f"@allstep-{secrets.token_hex(16)} {host}")
    address, first_host = agreed.decode().split(" ", 1)
    if first_host != host:
        raise Error(
            f"the ranks are on several hosts ({first_host}, {host}), but torch.distributed has no "
            "TCP store through which they could meet; initialise it with env:// or tcp://"
        )
    return {"MASTER_ADDR": address, "MASTER_PORT": "1"}


def _question_a_lone_child() -> None:
    advice = (
        "set os.environ['RANK'] and ['WORLD_SIZE'] in each process, or call "
        "torch.distributed.init_process_group() first. To be alone on purpose, set RANK=0 and "
        "WORLD_SIZE=1"
    )
    if os.environ.get("MASTER_ADDR"):
        raise Error(
            "this process was started by multiprocessing with MASTER_ADDR set, but does not know "
            f"its rank, so each one would train alone: {advice}"
        )
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
        warnings.warn(
            "this process of torch.multiprocessing.spawn is a group of one. For one group of "
            f"all of them, also set MASTER_ADDR and MASTER_PORT, and {advice}",
            stacklevel=3,
        )
