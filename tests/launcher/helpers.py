"""Runs the launcher on shell scripts, and watches what happens."""

import contextlib
import fcntl
import os
import pty
import re
import select
import socket
import subprocess
import termios
from pathlib import Path

from support.programs import ALLSTEP, TEST_BIN, poll, run, started

DEADLINE = 60
TOOL = TEST_BIN / "worker_tool"
HANGING = TEST_BIN / "hanging_worker"
# Longer than any deadline here, so that a test fails if it has to sit out the grace period.
LONG_GRACE = ("--shutdown-timeout", 600)
# Says "ready <pid>", then sleeps in a way that lets the shell run its traps. The sleeper says it,
# because until its exec it has the shell's handlers and would swallow a signal.
READY_THEN_SLEEP = 'sh -c "echo ready $$; exec sleep 600" & wait'

# Knows only SIGTERM, and prints more than a pipe holds before it saves.
SAVES_ON_SIGTERM = "trap 'seq 100000; seq 100000 >&2; touch saved$RANK; exit 75' TERM; "


def shell(script, *flags):
    return (ALLSTEP, "run", *flags, "sh", "-c", script)


def launch(script, *flags, **options):
    return run(*shell(script, *flags), deadline=DEADLINE, **options)


def wait_until(condition, explain=lambda: ""):
    return poll(condition, DEADLINE, lambda: f"waited in vain\n{explain()}")


def state(pid):
    """The letter that ps shows, or None if the process has ended."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None
    return None if letter in "ZX" else letter


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def hang_up_on(start, *command):
    """Starts two workers on a terminal, which is closed once they have said "ready"."""
    master, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    job = start(*command, **streams, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    os.close(terminal)
    shown = b""
    while shown.count(b"ready") < 2:
        assert select.select([master], [], [], DEADLINE)[0], shown
        shown += os.read(master, 4096)
    os.close(master)
    return job


def stacks_under(heading, text):
    """The first report with this heading, as pairs such as ("rank 1, native stack", its frames)."""
    assert f"allstep: {heading}" in text, text
    report = re.match(r".*\n((?:  .*\n)+)", text.partition(f"allstep: {heading}")[2])
    return re.findall(r"  (\S.*):\n((?:    .*\n)+)", report[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Running:
    """A launcher in the background, whose stdout and stderr go to one file."""

    def __init__(self, process, log):
        self.process = process
        self.log = log

    def text(self):
        return self.log.read_text(errors="replace")

    def lines(self, start, count=1):
        """Waits for `count` lines that begin with `start`, and returns the rest of each."""

        def found():
            whole = self.text().split("\n")[:-1]
            rests = [line.removeprefix(start).strip() for line in whole if line.startswith(start)]
            return rests if len(rests) >= count else None

        return wait_until(found, self.text)

    def pids(self, count=1):
        return [int(pid) for pid in self.lines("ready ", count)]

    def signal(self, number):
        self.process.send_signal(number)

    def end(self, code):
        wait_until(lambda: self.process.poll() is not None, self.text)
        assert self.process.returncode == code, self.text()
        return self.text()


@contextlib.contextmanager
def background(folder):
    """Yields a function that starts commands in `folder`. They are killed on the way out."""
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            log = folder / f"launcher{len(list(folder.glob('launcher*.log')))}.log"
            with log.open("w") as file:
                streams = {"stdout": file, "stderr": subprocess.STDOUT, "cwd": folder}
                process = stack.enter_context(started(*command, **{**streams, **options}))
            return Running(process, log)

        yield start
