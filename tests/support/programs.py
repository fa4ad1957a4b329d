"""Finds the built programs and runs them with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("ALLSTEP_BUILD_DIR", SOURCE / "build")).resolve()
BIN = BUILD / "bin"
TEST_BIN = BUILD / "tests" / "bin"
ALLSTEP = BIN / "allstep"


@contextlib.contextmanager
def started(*command, env=None, **options):
    """Starts a command in a process group of its own, which is killed on the way out."""
    defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        text=True,
        errors="replace",
        start_new_session=True,
        **{**defaults, **options},
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(*command, expect=0, deadline=120, **options):
    """Runs a command to its end. `expect` is its exit code, or None for any."""
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=deadline)
    assert expect is None or process.returncode == expect, (
        f"{process.args} exited with {process.returncode}, not {expect}:\n{out}\n{err}"
    )
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


@contextlib.contextmanager
def warm_start(*modules):
    """Gives the words to put before a script, whose workers then find the modules imported."""
    program, address = Path(__file__).with_name("warm_start.py"), uuid.uuid4().hex
    # What the launcher sets, and Python or torch reads only at its start.
    early = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
    serve = [sys.executable, program, "serve", address, *modules]
    with started(*serve, env=early, stderr=None) as server:
        assert server.stdout.readline() == "ready\n"
        yield [program, address]


def poll(condition, deadline, complain):
    """Returns the first true result of `condition`, or fails with what `complain` says by then."""
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, complain()
        time.sleep(0.002)
    return result
