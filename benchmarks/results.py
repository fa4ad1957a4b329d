"""What every benchmark reports: rows of figures, each with its targets.

This module imports no torch, so that a program which only starts jobs stays small.
"""

import argparse
import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

# run.py names in this variable the file that `record` appends to.
RESULTS_VARIABLE = "BENCHMARK_RESULTS"
OURS = "allstep"


@dataclass(frozen=True)
class Target:
    """Bounds on one contender's figure over another's, or on the figure itself."""

    above: str
    below: str | None = None
    least: float = 0
    most: float = math.inf

    def __str__(self) -> str:
        if self.least:
            return f"≥ {self.least:g}"
        return f"≤ {self.most:g}" if self.most < math.inf else ""


def faster(than: str, by: float = 1, ours: str = OURS) -> Target:
    """The peer must take at least `by` times as much as we do. With 0 the ratio is only shown."""
    return Target(than, ours, least=by)


def within(factor: float, of: str, ours: str = OURS) -> Target:
    """We may take at most `factor` times as much as `of`."""
    return Target(ours, of, most=factor)


def at_most(figure: float, ours: str = OURS) -> Target:
    return Target(ours, most=figure)


@dataclass(frozen=True)
class Row:
    """The figures of each contender, one for each turn. Less is better."""

    table: str
    name: str
    unit: str
    figures: Mapping[str, Sequence[float]]
    targets: Sequence[Target]

    def measured(self, target: Target) -> float:
        """A ratio compares figures of the same turn, so that a machine's drift cancels."""
        above = self.figures[target.above]
        if target.below is None:
            return statistics.median(above)
        pairs = zip(above, self.figures[target.below], strict=True)
        return statistics.median(a / b if b else math.inf for a, b in pairs)

    def meets(self, target: Target) -> bool:
        return target.least <= self.measured(target) <= target.most

    def verdict(self, target: Target) -> str:
        bounds = f"{target}{'' if self.meets(target) else ', **missed**'}"
        return f"{rounded(self.measured(target))}{f' ({bounds})' if bounds else ''}"

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {with_spread(it)}" for name, it in self.figures.items())
        verdicts = (f"{heading(it)} {self.verdict(it)}" for it in self.targets)
        return "; ".join((f"{self.table}: {self.name}: {figures} {self.unit}", *verdicts))


def heading(target: Target) -> str:
    return f"{target.above} / {target.below}" if target.below else f"Target for {target.above}"


def rounded(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:#.3g}".rstrip(".")


def with_spread(figures: Sequence[float]) -> str:
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(figures)
    if len(figures) < 2 or median == 0:
        return rounded(median)
    low, _, high = statistics.quantiles(figures, method="inclusive")
    return f"{rounded(median)} ±{(high - low) / 2 / median:.0%}"


def record(
    table: str,
    name: str,
    figures: Mapping[str, Sequence[float]],
    *targets: Target,
    unit: str = "ms",
) -> None:
    """Prints a row and leaves it for run.py at once, so that a later failure does not lose it."""
    row = Row(table, name, unit, dict(figures), targets)
    print(row, flush=True)
    if RESULTS_VARIABLE in os.environ:
        with open(os.environ[RESULTS_VARIABLE], "a") as file:
            print(json.dumps(asdict(row)), file=file)


def read_rows(file: Path) -> list[tuple[str, Row]]:
    """Each row's latest figures, with the line in which run.py said where it measured them."""
    origin, latest = "", {}
    for fields in map(json.loads, file.read_text().splitlines()):
        if isinstance(fields, str):
            origin = fields
        else:
            row = Row(**fields | {"targets": [Target(**it) for it in fields["targets"]]})
            latest[row.table, row.name] = origin, row
    return list(latest.values())


def part_parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that run.py passes to every part."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    parser.add_argument("--rows", nargs="+", default=[], help="run only the rows of these names")
    return parser
