"""Follows a job's metrics.jsonl, and has each line given to output.callback once.

Rank 0 starts this program, and sends two lines to its stdin: a request in JSON, and at its end the
seconds that are left. The user's code runs in a further process, which may hang or crash.
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import time
import uuid
import zlib
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.1
SECONDS_AFTER_A_CRASH = 5  # Of rank 0, which then names none.
SECONDS_FOR_THE_LAST_CALL = 2  # Beyond the job's deadline, so that a slow call is not cut short.

Line = dict[str, Any]


def warn(text: str) -> None:
    with suppress(OSError):  # The job's terminal may be gone.
        sys.stderr.write(f"allstep: warning: output.callback {text}\n")


def count_lines(count: int) -> str:
    return f"{count} line{'' if count == 1 else 's'}"


def key_of(line: Line) -> str:
    """A job that resumes writes some lines again, with other timings but the same key."""
    return f"{line['event']} {line['step']}"


class Job:
    """Rank 0, as far as this process hears of it."""

    def __init__(self) -> None:
        self._input: Any = os.fdopen(0, "rb", buffering=0)
        self.request: dict[str, Any] = json.loads(self._input.readline())
        self._deadline = math.inf

    def has_ended(self) -> bool:
        return self._deadline < math.inf

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def can_wait(self) -> bool:
        return time.monotonic() < self._deadline + SECONDS_FOR_THE_LAST_CALL

    def wait(self, *others: connection.Connection) -> None:
        """Returns after a moment, or as soon as the job ends or one of the others can be read."""
        watched = [*others] if self.has_ended() else [self._input, *others]
        if self._input in connection.wait(watched, POLL_SECONDS):
            seconds = float(self._input.readline() or SECONDS_AFTER_A_CRASH)
            self._deadline = time.monotonic() + seconds


class Journal:
    """A file with the run's id, and then the key of each line that the callback has had."""

    def __init__(self, job: Job) -> None:
        self._file = open(job.request["journal"], "a+")  # noqa: SIM115
        self._lock(job)
        self._file.seek(0)
        header, *keys = self._file.read().splitlines() or [""]
        self.id, _, identity = header.partition(" ")
        self.keys = set(keys)
        now = str(zlib.crc32(json.dumps(job.request["identity"]).encode()))
        if not self.id or (job.request["fresh"] and identity != now):
            self.id, self.keys = uuid.uuid4().hex, set()
            self._file.truncate(0)
            print(self.id, now, file=self._file, flush=True)

    def _lock(self, job: Job) -> None:
        """The process of a job that was killed may still be giving out its last lines."""
        while not job.is_out_of_time():
            try:
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                job.wait()
            except OSError:
                return None  # The file system has no locks.
        raise TimeoutError(f"another process holds {self._file.name}")

    def add(self, key: str) -> None:
        self.keys.add(key)
        print(key, file=self._file, flush=True)


class Log:
    """metrics.jsonl, which the job cuts back or replaces when it loses a rank."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._end = 0
        self._last = b""  # The line before that end.

    def new_lines(self) -> list[Line]:
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._end - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._end, self._last = file.seek(0), b""
            whole = [text for text in file if text.endswith(b"\n")]
            with suppress(ValueError):  # A cut in the middle of the read joins two lines.
                lines = [json.loads(text) for text in whole]
                self._end += sum(map(len, whole))
                self._last = whole[-1] if whole else self._last
                return lines
        return []


class Host:
    """The process that runs the user's code: callback_host.py."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pipe, theirs = connection.Pipe()
        with theirs:
            script = Path(__file__).with_name("callback_host.py")
            self._process = subprocess.Popen(
                [sys.executable, "-u", script, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: dict[str, Any]) -> str | None:
        """What went wrong, if anything did."""
        began, timeout = time.monotonic(), self._job.request["timeout"]
        with suppress(EOFError, ConnectionError):
            self._pipe.send(message)
            while not self._pipe.poll() and self.is_alive() and self._job.can_wait():
                self._job.wait(self._pipe)
            if self._pipe.poll():
                problem: str | None = self._pipe.recv()
                return problem
        self.kill()
        if time.monotonic() - began >= timeout:
            return f"It did not return within output.callback_timeout, {timeout:g} s."
        if not self._job.can_wait():
            return "It had not returned when the job could wait no longer."
        return f"Its process ended with the status {self._process.returncode}."

    def close(self) -> None:
        """Lets the process exit by itself, which is when trackers upload what they hold."""
        self._pipe.close()
        while self.is_alive() and self._job.can_wait():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(POLL_SECONDS)
        if self.is_alive():
            warn("had not exited when the job could wait no longer")
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Feed:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._journal = Journal(job)
        self._log = Log(job.request["metrics"])
        self._host: Host | None = None
        self._next_start = 0.0
        self._waiting: dict[str, Line] = {}
        self._failed_lines = 0
        self._reported: set[str] = set()

    def run(self) -> None:
        while not self._job.has_ended():
            self._give_new_lines()
            self._job.wait()
        self._next_start = 0.0
        self._give_new_lines()
        if self._host is not None:
            self._host.close()
        if self._failed_lines > 0:
            warn(f"has failed on {count_lines(self._failed_lines)}")
        if self._waiting:
            left = count_lines(len(self._waiting))
            warn(f"has not had {left} yet; the same command gives it the rest")

    def _give_new_lines(self) -> None:
        for line in self._log.new_lines():
            if key_of(line) not in self._journal.keys:
                self._waiting[key_of(line)] = line
        for key, line in [*self._waiting.items()]:
            if self._job.is_out_of_time() or (host := self._live_host()) is None:
                return
            problem = host.ask(line)
            self._journal.add(key)
            del self._waiting[key]
            if problem is not None:
                self._failed_lines += 1
                self._report(f"failed on the {line['event']} line of step {line['step']}", problem)

    def _live_host(self) -> Host | None:
        if self._host is not None and self._host.is_alive():
            return self._host
        self._host = None
        if time.monotonic() < self._next_start:
            return None
        host = Host(self._job)
        problem = host.ask(self._job.request | {"id": self._journal.id})
        if problem is None:
            self._host = host
        else:
            host.kill()
            self._next_start = time.monotonic() + self._job.request["timeout"]
            self._report("could not be started", problem)
        return self._host

    def _report(self, what: str, problem: str) -> None:
        """Shows each kind of failure once: a tracker that is down fails on every line."""
        kind = "".join(row for row in problem.splitlines() if row.startswith(" ")) or problem
        if kind not in self._reported:
            self._reported.add(kind)
            warn(f"{what}. The job goes on.\n{problem}")


def main() -> int:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # What libraries in the rank have left open.
    # A scheduler signals all of a job's processes, and the job still has lines to write then.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # The callback's process inherits this.
    job = Job()
    if job.request.get("only_import"):
        host = Host(job)
        problem = host.ask(job.request)
        host.kill()
        if problem is not None:
            print(problem, file=sys.stderr)
        return int(problem is not None)
    try:
        Feed(job).run()
    except OSError as error:
        warn(f"gets no more lines: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
