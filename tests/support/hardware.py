"""A pytest plugin, and helpers, for tests that need GPUs or MPI."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys

import pytest
from support.programs import BUILD

ALL_SKIPPED = 77
MARKERS = {
    "cpu": "whole jobs on CPU ranks",
    "shm": "the shared-memory backend",
    "mpi": "the MPI backend",
    "large": "needs 5 GB of memory",
    "emulated": "the NCCL backend on the emulator",
    "gpu": "needs a GPU",
    "multi_gpu": "needs several GPUs",
}


@functools.cache
def gpu_count():
    """Asks the driver from another process, since CUDA does not survive a fork."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    ask = (
        "import ctypes as c; d = c.CDLL('libcuda.so.1'); n = c.c_int();"
        "d.cuInit(0); d.cuDeviceGetCount(c.byref(n)); print(n.value)"
    )
    return int(subprocess.check_output([sys.executable, "-c", ask], timeout=120))


def need_gpus(count):
    """Skips without `count` GPUs, or fails if ALLSTEP_REQUIRE_GPUS promises that many."""
    built = (BUILD / "lib" / "liballstep_cuda.so").exists()
    if built and gpu_count() >= count:
        return
    reason = f"needs {count} GPU(s), found {gpu_count()}" if built else "built without CUDA"
    promised = int(os.environ.get("ALLSTEP_REQUIRE_GPUS") or 0)
    if promised >= count or (built and promised > gpu_count()):
        pytest.fail(f"{reason}, but ALLSTEP_REQUIRE_GPUS={promised}")
    pytest.skip(reason)


def sharing_a_gpu(*command):
    """A rank's command for a job on one GPU.

    NCCL does not support that, but takes ranks with different host ids for two hosts.
    """
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = [f"CUDA_VISIBLE_DEVICES={first}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]
    return ["env", *settings, "sh", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "sh", *command]


def need_mpi():
    if not (BUILD / "lib" / "liballstep_mpi.so").exists():
        pytest.skip("built without MPI")


def mpirun(ranks, *flags):
    """The start of a command line. Skips where there is no mpirun."""
    if shutil.which("mpirun") is None:
        pytest.skip("needs mpirun")
    usual = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    # Looking for fast networks takes Open MPI longer than most of these tests.
    return ["mpirun", "-n", ranks, *usual, "--mca", "pml", "ob1", *flags]


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_sessionfinish(session, exitstatus):
    """Lets ctest show a run in which nothing ran as skipped, not as passed."""
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    if exitstatus == 0 and not outcomes.get("passed"):
        session.exitstatus = ALL_SKIPPED
