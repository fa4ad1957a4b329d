"""What the benchmarks share: running a program, and reporting tables and targets."""

import os
import statistics
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"


def output(*command: object, env: Mapping[str, str]) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, env={**os.environ, **env}, capture_output=True, text=True, timeout=900
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(values)
    text = f"{median:.0f}" if median >= 100 else f"{median:#.3g}".rstrip(".")
    if len(values) < 2:
        return text
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{text} ±{(high - low) / 2 / median:.0%}"


def print_table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (heads, ["---"] * len(heads), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


@dataclass(frozen=True)
class Target:
    what: str
    ratio: float
    least: float = 0
    most: float = float("inf")

    @property
    def met(self) -> bool:
        return self.least <= self.ratio <= self.most


def print_targets(targets: Sequence[Target]) -> bool:
    """Returns whether all were met."""
    rows = [
        (
            target.what,
            f"{target.ratio:.3f}",
            f"≥ {target.least}" if target.least else f"≤ {target.most}",
            "met" if target.met else "MISSED",
        )
        for target in targets
    ]
    if rows:
        print_table("Targets", ("Ratio of", "Measured", "Target", ""), rows)
    return all(target.met for target in targets)
