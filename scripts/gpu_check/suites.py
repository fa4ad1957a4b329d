"""Runs ctest's entries against a deadline that they share, which ctest cannot do."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from gpu_check.machine import CORES, missing_packages

SKIPPED = 77
# What a suite that hangs must leave to each one that waits for the GPU.
RESERVED_SECONDS = 15
GRACE_SECONDS = 5
SHOWN_LINES = 40


class Suite(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]
    labels: list[str]
    takes_turns: bool  # With the others that lock the GPU.

    def _values(self, key: str) -> list[str]:
        return [label.partition(":")[2] for label in self.labels if label.startswith(f"{key}:")]

    @property
    def stage(self) -> str:
        return self._values("stage")[0]

    @property
    def needs(self) -> list[str]:
        return self._values("needs")


class Outcome(NamedTuple):
    name: str
    verdict: Literal["passed", "FAILED", "OUT OF TIME", "NOT RUN", "needs several GPUs"]
    reason: str = ""
    output: str = ""


def list_suites(build: Path, devices: Sequence[str]) -> list[Suite]:
    ask = ["ctest", "--test-dir", str(build), "--show-only=json-v1", "-L", "^stage:"]
    suites = []
    for test in json.loads(subprocess.check_output(ask))["tests"]:
        has = {each["name"]: each["value"] for each in test["properties"]}
        if set(devices) & set(has["LABELS"]):
            environment = dict(setting.split("=", 1) for setting in has.get("ENVIRONMENT", []))
            command = test.get("command", [])  # ctest gives none for a program that is not built.
            suites.append(
                Suite(test["name"], command, environment, has["LABELS"], "RESOURCE_LOCK" in has)
            )
    return suites


class Runner:
    """For one stage.

    Ranks that share a GPU spin through each other's turns on it, so their jobs run one at a time.
    """

    def __init__(self, deadline: float, gpus: int) -> None:
        self._deadline, self._gpus = deadline, gpus
        self._interrupted = threading.Event()

    def run(self, suites: Sequence[Suite]) -> list[Outcome]:
        excused = {suite.name: outcome for suite in suites if (outcome := self._excuse(suite))}
        queue = [suite for suite in suites if suite.takes_turns and suite.name not in excused]
        with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor(max(CORES // 2, 1)) as beside:
            started = {
                suite.name: in_turn.submit(self._run, suite, len(queue) - queue.index(suite) - 1)
                if suite.takes_turns
                else beside.submit(self._run, suite, 0)
                for suite in suites
                if suite.name not in excused
            }
            try:
                return [excused.get(suite.name) or started[suite.name].result() for suite in suites]
            finally:
                self._interrupted.set()

    def _excuse(self, suite: Suite) -> Outcome | None:
        if "multi-gpu" in suite.labels and self._gpus < 2:
            return Outcome(suite.name, "needs several GPUs")
        if missing := missing_packages(suite.needs):
            return Outcome(suite.name, "NOT RUN", f"Python lacks {', '.join(missing)}")
        return None if suite.command else Outcome(suite.name, "NOT RUN", "it is not built")

    def _run(self, suite: Suite, waiting: int) -> Outcome:
        begin = time.monotonic()
        left = self._deadline - begin
        if left <= 0 or self._interrupted.is_set():
            return Outcome(suite.name, "NOT RUN", "the budget was spent")
        limit = max(left - waiting * RESERVED_SECONDS, left / 2)
        code, output = self._execute(suite, begin + limit)
        if code == SKIPPED:
            reasons = re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.MULTILINE)
            reason = ", ".join(sorted(set(reasons))) or output.strip().rpartition("\n")[2]
            outcome = Outcome(suite.name, "NOT RUN", reason, output)
        elif code is None:
            outcome = Outcome(suite.name, "OUT OF TIME", output=output)
        else:
            outcome = Outcome(suite.name, "passed" if code == 0 else "FAILED", output=output)
        tail = [] if code == 0 else output.splitlines()[-SHOWN_LINES:]
        line = f"{outcome.verdict:11} {time.monotonic() - begin:4.0f} s  {suite.name}"
        print("\n    ".join([line, *tail]))
        return outcome

    def _execute(self, suite: Suite, deadline: float) -> tuple[int | None, str]:
        """The exit code, or None at the deadline, and the output."""
        inherited = {k: v for k, v in os.environ.items() if k != "ALLSTEP_DEVICE_PLUGIN"}
        own = {"ALLSTEP_REQUIRE_GPUS": str(self._gpus), "PYTHONUNBUFFERED": "1"}
        # Packages that were brought along stay in reach.
        paths = suite.environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")
        own["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # A file, since a pipe would stay open in any process that is left behind.
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                suite.command,
                env=inherited | suite.environment | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < deadline:
                if self._interrupted.wait(0.05):
                    break
            if (code := process.poll()) is None:
                _stop(process)
            log.seek(0)
            return code, log.read().decode(errors="replace")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, on which pytest and the launcher end the jobs that they started."""
    for sent in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sent)
            process.wait(GRACE_SECONDS)
