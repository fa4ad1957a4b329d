"""Converts a job's tables once. The first rank to come does it, and the others wait for it."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from allstep import _core
from allstep._trainer.tables.files import find_files
from allstep._trainer.tables.request import Request, short_path
from allstep._trainer.task import InputError

_SUFFIX = ".allstep-unpacked"  # The trainer deletes what has this in its name, when the job ends.
_PATIENCE_SECONDS = 600


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    """Changes with each write to a file, even if its time of modification is set back."""
    return [(it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in map(os.stat, files)]


@contextmanager
def _locked(lock: Path, partial: Path) -> Iterator[None]:
    """Waits for as long as the lock's holder keeps writing into `partial`."""
    with open(lock, "a") as file:
        seen, since = None, time.monotonic()
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            with suppress(FileNotFoundError):
                if (stamps := _stamps([*partial.rglob("*")])) != seen:
                    seen, since = stamps, time.monotonic()
            if time.monotonic() - since > _PATIENCE_SECONDS:
                raise InputError(
                    f"the process that converts the table into {short_path(partial)} has written "
                    f"nothing for {_PATIENCE_SECONDS} seconds"
                )
            time.sleep(0.05)
        yield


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
    with _locked(cache / f"{name}.lock{_SUFFIX}", partial):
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
