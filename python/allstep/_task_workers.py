"""Processes that make batches for the trainer's loader threads, which only wait for them."""

import ctypes
import os
import queue
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import get_temp_dir

import torch
import torch.multiprocessing  # Has tensors travel in shared memory.

from allstep import _core
from allstep._task import InputError
from allstep._task_reading import Loaded, Selection
from allstep._user_code import DescribedError, LostWorkerError, describe

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_WARN = 60


def _serve(read: Callable[[Selection], Loaded], line: Connection, parent: int) -> None:
    # Launchers signal a rank's whole group, and a rank that is asked to stop finishes its step.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_num_threads(1)
    while os.getppid() == parent:
        selection = line.recv()
        try:
            answer = ForkingPickler.dumps(read(selection))
        except Exception as error:
            kind = InputError if isinstance(error, _core.Error) else DescribedError
            answer = ForkingPickler.dumps(kind(describe(error)))
        line.send_bytes(answer)


class _Worker:
    def __init__(self, read: Callable[[Selection], Loaded]) -> None:
        context = torch.multiprocessing.get_context("fork")
        self._line, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(read, theirs, os.getpid()), daemon=True
        )
        self._process.start()
        theirs.close()

    def read(self, selection: Selection) -> Loaded:
        samples = f"{selection.split} samples {list(selection.indices)}"
        try:
            self._line.send(selection)
            while not self._line.poll(_SECONDS_TO_WARN):
                print(f"allstep: warning: still waiting for the {samples}", file=sys.stderr)
            answer: Loaded | Exception = self._line.recv()
        except (EOFError, OSError) as error:
            self._process.join(5)
            code = self._process.exitcode
            if code is None:
                raise
            end = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
            raise LostWorkerError(
                f"a loader process {end} before it had read the {samples}.\nIf memory or /dev/shm "
                "ran out, lower data.threads; with 0 the rank itself loads."
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer


class Workers:
    """Any thread may call read(). The processes end with this one."""

    def __init__(self, read: Callable[[Selection], Loaded], count: int) -> None:
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        get_temp_dir()  # The workers' sockets lie there, and only this process would remove it.
        for _ in range(count):
            self._idle.put(_Worker(read))

    def read(self, selection: Selection) -> Loaded:
        worker = self._idle.get()
        try:
            return worker.read(selection)
        finally:
            self._idle.put(worker)
