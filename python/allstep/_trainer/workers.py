"""Processes that make batches for the trainer's loader threads, which only wait for them."""

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from concurrent import futures
from multiprocessing.util import get_temp_dir

import torch
import torch.multiprocessing  # Makes tensors travel in shared memory.

from allstep import _core
from allstep._trainer.reading import Loaded, Selection
from allstep._trainer.task import InputError
from allstep._trainer.user_code import DeadWorkerError, DescribedError, describe

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_WARN = 60

_reader: Callable[[Selection], Loaded]  # Set in each worker process.


def _start(reader: Callable[[Selection], Loaded], parent: int) -> None:
    global _reader
    _reader = reader
    # Launchers signal a rank's whole group, and a rank that is asked to stop finishes its step.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    faulthandler.enable()
    torch.set_num_threads(1)


def _read(selection: Selection) -> Loaded:
    try:
        return _reader(selection)
    except (Exception, SystemExit) as error:  # Pickling would drop the traceback.
        kind = InputError if isinstance(error, _core.Error) else DescribedError
        raise kind(describe(error)) from None


class Workers:
    """Any thread may call read(). The processes end with the rank's."""

    def __init__(self, reader: Callable[[Selection], Loaded], count: int) -> None:
        get_temp_dir()  # The workers' sockets lie there, and only this process would remove it.
        context = torch.multiprocessing.get_context("fork")
        others = set(context.active_children())
        self._pool = futures.ProcessPoolExecutor(count, context, _start, (reader, os.getpid()))
        self._pool.submit(os.getpid).result()  # The first call forks all of the processes.
        self._processes = set(context.active_children()) - others

    def read(self, selection: Selection) -> Loaded:
        samples = f"{selection.split} samples {list(selection.indices)}"
        try:
            answer = self._pool.submit(_read, selection)
            while not futures.wait([answer], _SECONDS_TO_WARN).done:
                print(f"allstep: warning: still waiting for the {samples}", file=sys.stderr)
            return answer.result()
        except futures.BrokenExecutor as error:
            for process in self._processes:
                process.kill()  # The pool waits for them, and they may ignore its SIGTERM.
            raise DeadWorkerError(
                f"a loader process died before the {samples} were read.\nIf memory or /dev/shm ran "
                "out, lower data.threads; with 0 the rank itself loads."
            ) from error
