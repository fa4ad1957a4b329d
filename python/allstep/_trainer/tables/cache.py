"""Converts a job's tables once. The first rank to come does it, and the others wait for it."""

import fcntl
import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from allstep import _core
from allstep._trainer.tables.files import find_files
from allstep._trainer.tables.request import Request, short_path
from allstep._trainer.task import InputError

_SUFFIX = ".allstep-unpacked"  # The trainer deletes what has this in its name, when the job ends.
_PATIENCE_SECONDS = 600


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    """Changes with each write to a file, even if its time of modification is set back."""
    return [(it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in map(os.stat, files)]


def _wait_for(lock: IO[str]) -> None:
    """A conversion may take hours, so the deadline runs from the holder's last sign of life."""
    seen, since = os.stat(lock.name).st_mtime_ns, time.monotonic()
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (touched := os.stat(lock.name).st_mtime_ns) != seen:
            seen, since = touched, time.monotonic()
        if time.monotonic() - since > _PATIENCE_SECONDS:
            raise InputError(
                f"the process that converts the table, and holds {short_path(Path(lock.name))}, "
                f"has been frozen for {_PATIENCE_SECONDS} seconds"
            )
        time.sleep(0.05)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The holder touches the file each second, to show that it is alive."""
    released = threading.Event()

    def touch() -> None:
        with suppress(OSError):
            while not released.wait(1):
                os.utime(path)

    with open(path, "a") as lock:
        _wait_for(lock)
        heartbeat = threading.Thread(target=touch)
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()


def _fill(request: Request, files: dict[str, list[Path]], partial: Path) -> None:
    # Only the rank that converts spends time and memory on DuckDB and pyarrow.
    from allstep._trainer.tables.arrays import write_arrays

    scratch = partial / "scratch"
    scratch.mkdir(parents=True)
    summary = write_arrays(request, files, partial, scratch)
    shutil.rmtree(scratch)
    (partial / "summary.json").write_text(json.dumps(summary))
    for path in partial.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _convert_once(request: Request, files: dict[str, list[Path]], cache: Path) -> Path:
    paths = [path for of_split in files.values() for path in of_split]
    stamps = _stamps(paths)
    definition = request.tokenizer and request.tokenizer.definition()
    identity = ascii((_core.__version__, request, definition, files, stamps))
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    folder, partial = cache / f"{name}{_SUFFIX}", cache / f"{name}.partial{_SUFFIX}"
    cache.mkdir(parents=True, exist_ok=True)
    with _locked(cache / f"{name}.lock{_SUFFIX}"):
        if folder.is_dir():
            return folder
        shutil.rmtree(partial, ignore_errors=True)  # A process that was killed may have left it.
        try:
            _fill(request, files, partial)
            for path, before, after in zip(paths, stamps, _stamps(paths), strict=True):
                if before != after:
                    raise InputError(f"{short_path(path)} changed while it was being read")
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def convert(request: Request, cache: Path) -> dict[str, Any]:
    """What write_arrays() returned, and under "folder" where in `cache` the arrays are."""
    warnings: list[str] = []
    try:
        folder = _convert_once(request, find_files(request, warnings), cache)
        summary = json.loads((folder / "summary.json").read_text())
    except OSError as error:
        raise InputError(f"cannot convert the table in {short_path(cache)}: {error}") from None
    return {**summary, "folder": folder, "warnings": warnings + summary["warnings"]}
