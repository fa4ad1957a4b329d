"""A pytest plugin, and helpers, for tests that need GPUs or MPI."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.programs import ALLSTEP, BUILD

ALL_SKIPPED = 77
IN_CI = bool(os.environ.get("CI"))
MARKERS = {
    "cpu": "whole jobs on CPU ranks",
    "shm": "the shared-memory backend",
    "tcp": "the host channel over TCP",
    "mpi": "the MPI backend",
    "large": "needs 5 GB of memory",
    "short": "few enough steps for the stand-in device",
    "emulated": "the NCCL backend on the emulator",
    "several_ranks": "compares ranks with each other, so a job of one rank leaves it out",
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
    if not built and IN_CI:
        pytest.fail(reason)
    promised = int(os.environ.get("ALLSTEP_REQUIRE_GPUS") or 0)
    if promised >= count or (built and promised > gpu_count()):
        pytest.fail(f"{reason}, but ALLSTEP_REQUIRE_GPUS={promised}")
    pytest.skip(reason)


def on_gpus():
    return os.environ.get("ALLSTEP_DEVICE") == "cuda"


def need_the_device():
    """The one that ALLSTEP_DEVICE names."""
    if on_gpus():
        need_gpus(1)


def sharing_a_gpu(*command):
    """A rank's command for a job on one GPU.

    NCCL does not support that, but takes ranks with different host ids for two hosts. The id is
    the process's, since ranks are numbered anew under --min-ranks.
    """
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = [f"CUDA_VISIBLE_DEVICES={first}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]
    return ["env", *settings, "sh", "-c", 'NCCL_HOSTID=host$$ exec "$@"', "sh", *command]


def launch(ranks, *command, flags=()):
    """A job on the device that ALLSTEP_DEVICE names. With too few GPUs its ranks share one."""
    need_the_device()
    if on_gpus() and int(ranks) > gpu_count():
        command = sharing_a_gpu(*command)
    return [ALLSTEP, "run", "-n", ranks, *flags, "--no-python", *command]


def lack_software(reason):
    """CI installs all that the tests need, so there this is a failure."""
    (pytest.fail if IN_CI else pytest.skip)(reason)


def need_mpi():
    if not (BUILD / "lib" / "liballstep_mpi.so").exists():
        lack_software("built without MPI")


def mpirun(ranks, *flags):
    """The start of a command line. Skips where there is no mpirun."""
    if shutil.which("mpirun") is None:
        lack_software("needs mpirun")
    usual = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    # Looking for fast networks takes Open MPI longer than most of these tests.
    return ["mpirun", "-n", ranks, *usual, "--mca", "pml", "ob1", *flags]


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_sessionfinish(session, exitstatus):
    """A run in which nothing ran shows as skipped. CI may skip only what needs another device."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus not in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
        return
    reasons = {report.longrepr[2] for report in reporter.stats.get("skipped", [])}
    unexcused = sorted(why for why in reasons if not re.search("GPU|stand-in device", why))
    if IN_CI and unexcused:
        reporter.write_line(f"\nCI allows a skip only for want of a GPU, not for: {unexcused}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    elif reasons and not reporter.stats.get("passed"):
        session.exitstatus = ALL_SKIPPED


if __name__ == "__main__":
    # How ctest runs a suite on GPUs: python -m support.hardware RANKS|all COMMAND...
    ranks, *command = sys.argv[1:]
    try:
        if ranks == "all":
            need_gpus(2)
        words = [str(word) for word in launch(gpu_count() if ranks == "all" else ranks, *command)]
    except pytest.skip.Exception as skip:
        print(skip)
        sys.exit(ALL_SKIPPED)
    os.execv(words[0], words)
