"""The closing tables, in Markdown."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu_check.stages import Stage
from gpu_check.suites import Outcome


class StageResult(NamedTuple):
    stage: Stage
    seconds: float
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        verdicts = {outcome.verdict for outcome in self.outcomes}
        return verdicts - {"needs several GPUs"} == {"passed"}

    def summary(self) -> str:
        passed = sum(outcome.verdict == "passed" for outcome in self.outcomes)
        others = defaultdict(list)
        for name, verdict, reason, _ in self.outcomes:
            if verdict != "passed":
                others[f"{verdict} ({reason})" if reason else verdict].append(f"`{name}`")
        parts = [f"{what}: {', '.join(names)}" for what, names in others.items()]
        return "; ".join([f"{passed} of {len(self.outcomes)} passed", *parts]).replace("|", "/")


def print_report(heading: str, results: Sequence[StageResult]) -> None:
    print(f"\n{heading}\n\n| Stage | Covers | Seconds | Suites |\n| --- | --- | --- | --- |")
    for result in results:
        stage = result.stage
        print(f"| {stage.name} | {stage.what} | {result.seconds:.0f} | {result.summary()} |")
    for result in results:
        for outcome in result.outcomes:  # Some suites print tables of their figures.
            for table in re.findall(r"(?:^\| .*\n)+", outcome.output, re.MULTILINE):
                print(f"\n{table}", end="")
    failed = [result.stage.name for result in results if not result.passed]
    print(f"\nNot passed: {', '.join(failed)}." if failed else "\nAll stages passed.")
