"""Runs a function on fresh processes, under the launcher, from a script or a notebook."""

import codecs
import linecache
import operator
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from allstep import _core
from allstep._dist.pickling import classes_of_main, load, save

T = TypeVar("T")

_IS_LOADING = "ALLSTEP_SPAWN_IS_LOADING"
_PACKAGE = Path(__file__).resolve().parents[1]
_SECONDS_TO_STOP = 5
_KEPT_CHARACTERS = 2000


def spawn(function: Callable[..., T], ranks: int, /, *arguments: Any, **keywords: Any) -> list[T]:
    """Runs a function as a job of fresh processes, from a script or a notebook.

    Each rank gets its own copy of the function and of the arguments, and tensors travel on the CPU.
    What the ranks print appears here.

    Args:
        function: What each rank calls, as `function(group, *arguments, **keywords)`. It may be
            defined in a notebook's cell.
        ranks: The number of processes.
        *arguments: The function's positional arguments after the group.
        **keywords: The function's keyword arguments.

    Returns:
        What the function has returned, in the order of the ranks.

    Raises:
        PeerError: A rank has failed, and the others were stopped. The error has that rank's
            traceback, and its exception as the cause.
    """
    if not callable(function) or not hasattr(ranks, "__index__"):
        raise TypeError("write spawn(function, ranks, ...), for a function(group, ...)")
    if operator.index(ranks) < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")
    if os.environ.get(_IS_LOADING):
        raise _core.Error(
            "the ranks import the function's module, which calls spawn() again: put that call "
            "under `if __name__ == '__main__':`"
        )
    with tempfile.TemporaryDirectory(prefix="allstep-spawn-") as name:
        folder = Path(name)
        # A notebook's cells are in no file, so tracebacks would lack their lines.
        cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}
        save((sys.path, cells, classes_of_main()), folder / "context")
        try:
            save((function, arguments, keywords), folder / "call")
        except Exception as error:
            raise TypeError(
                f"spawn() cannot copy the function, the globals that it uses, or its arguments to "
                f"the ranks ({error}): make such objects within the function"
            ) from error
        code, last_errors = _launch(folder, operator.index(ranks))
        results = [folder / f"result-{rank}" for rank in range(ranks)]
        if code != 0 or not all(result.exists() for result in results):
            raise _failure(folder, code, last_errors)
        return [load(result) for result in results]


def _launcher() -> str:
    # The first is a wheel's, the second a build folder's.
    folders = [_PACKAGE / "bin", _PACKAGE.parents[1] / "bin", os.environ.get("PATH", "")]
    found = shutil.which("allstep", path=os.pathsep.join(map(str, folders)))
    if found is None:
        raise _core.Error(f"spawn() needs the allstep command, which is not in {folders[0]}")
    return found


def _launch(folder: Path, ranks: int) -> tuple[int, str]:
    """The launcher's exit code, and the end of what was written to stderr."""
    start = (
        f"import sys; sys.path.append({str(_PACKAGE.parent)!r}); "
        "from allstep._dist.spawn import _run_rank; _run_rank(sys.argv[1])"
    )
    flags = ["--standalone", f"--nproc-per-node={ranks}", f"--shutdown-timeout={_SECONDS_TO_STOP}"]
    command = [_launcher(), "run", *flags, "--no-python", sys.executable, "-uc", start, str(folder)]
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PET_")}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
    ) as job:
        assert job.stdout is not None and job.stderr is not None
        try:
            last_errors = _relay(job.stdout, job.stderr)
            return job.wait(), last_errors
        except BaseException:
            job.send_signal(signal.SIGTERM)
            try:
                _relay(job.stdout, job.stderr)
            finally:
                job.kill()
                job.wait()
            raise


def _relay(output: IO[bytes], errors: IO[bytes]) -> str:
    """Through sys.stdout and sys.stderr, since a notebook shows those and not the descriptors."""
    last_errors = ""
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((output, sys.stdout), (errors, sys.stderr)):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while selector.get_map():
            for ready, _ in selector.select():
                stream, decoder = ready.data
                chunk = os.read(ready.fd, 65536)
                text = decoder.decode(chunk, final=not chunk)
                print(text, end="", file=stream, flush=True)
                if ready.fileobj is errors:
                    last_errors = (last_errors + text)[-_KEPT_CHARACTERS:]
                if not chunk:
                    selector.unregister(ready.fileobj)
    return last_errors


def _failure(folder: Path, code: int, last_errors: str) -> _core.Error:
    reports = [load(file) for file in folder.glob("error-*")]
    if not reports:
        cause = f"ended with exit code {code}" if code else "left before the function returned"
        return _core.Error(f"a rank {cause}:\n{last_errors}".rstrip(":\n"))
    first = min(reports, key=lambda report: (report["blamed"] is not None, report["time"]))
    blamed: Any = first["blamed"] or (first["rank"], "failed")
    rank, how = blamed
    message = f"rank {rank} {how}: {first['summary']}\n\n{first['traceback']}"
    error = _core.PeerError(message + (f"\n{last_errors}" if first["blamed"] else ""))
    error.rank, error.cause = rank, how
    try:
        error.__cause__ = load(folder / f"exception-{first['rank']}")
    except Exception:  # Not every exception can be pickled, and the message has all of it.
        error.__cause__ = None
    return error


def _leave_with_the_caller() -> None:
    """The caller holds the other end of stdin, and writes nothing."""
    pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _report(error: BaseException, folder: Path, rank: int, classes: list[str]) -> None:
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    report = {
        "rank": rank,
        "time": time.monotonic(),
        "blamed": (error.rank, error.cause) if isinstance(error, _core.PeerError) else None,
        "summary": f"{type(error).__name__}: {error}".splitlines()[0],
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
    }
    save(report, folder / f"error-{rank}")
    save(error, folder / f"exception-{rank}", classes)


def _run_rank(name: str) -> None:
    folder, rank = Path(name), int(os.environ["RANK"])
    _leave_with_the_caller()
    sys.path[:], cells, classes = load(folder / "context")
    linecache.cache.update(cells)
    sys.argv[1:] = []
    try:
        os.environ[_IS_LOADING] = "1"
        function, arguments, keywords = load(folder / "call")
        del os.environ[_IS_LOADING]
        group = _core.Group.from_environment()
        save(function(group, *arguments, **keywords), folder / f"result-{rank}", classes)
    except BaseException as error:
        try:
            _report(error, folder, rank, classes)
        finally:
            sys.exit(1)
