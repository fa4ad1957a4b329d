"""Writes the benchmarks' tables into the docs, and draws their chart.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end -->` of any page. The name
`origin` stands for the sentence that says which commit and machine the figures are from.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from results import Row, heading, with_spread

PLACE = re.compile(r"(?<=<!-- table: )([\w-]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)


def markdown(rows: Sequence[Row]) -> str:
    units = {row.unit for row in rows}
    lines = [
        {it: with_spread(figures) for it, figures in row.figures.items()}
        | {heading(it): row.verdict(it) for it in row.targets}
        for row in rows
    ]
    contenders = [it for row in rows for it in row.figures]
    columns = list(dict.fromkeys(contenders + [it for line in lines for it in line]))
    table = [
        [f"In {min(units)}" if len(units) == 1 else "", *columns],
        ["---"] * (1 + len(columns)),
    ]
    for row, line in zip(rows, lines, strict=True):
        name = row.name if len(units) == 1 else f"{row.name}, in {row.unit}"
        table.append([name, *(line.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def origin_of(measured: Sequence[tuple[str, Row]]) -> str:
    tables: dict[str, set[str]] = {}
    for origin, row in measured:
        tables.setdefault(origin, set()).add(row.table)
    if len(tables) == 1:
        return f"All figures are of {min(tables)}."
    return "\n".join(f"- Figures in {', '.join(sorted(tables[it]))} are of {it}." for it in tables)


def write_tables(docs: Path, measured: Sequence[tuple[str, Row]]) -> None:
    """A table that has no place yet goes to the end of performance.md."""
    names = dict.fromkeys(row.table for _, row in measured)
    texts = {name: markdown([row for _, row in measured if row.table == name]) for name in names}
    texts["origin"] = origin_of(measured)
    pages = {page: page.read_text() for page in docs.rglob("*.md")}
    placed = {name for text in pages.values() for name in PLACE.findall(text)}
    for name in texts:
        if name not in placed:
            pages[docs / "performance.md"] += f"\n<!-- table: {name} -->\n<!-- end -->\n"

    def fill(place: re.Match[str]) -> str:
        return f"{place[1]} -->\n\n{texts[place[1]]}\n\n" if place[1] in texts else place[0]

    for page, text in pages.items():
        if PLACE.search(text):
            page.write_text(PLACE.sub(fill, text))


def draw_chart(file: Path, measured: Sequence[tuple[str, Row]]) -> None:
    """A line for each table, with a dot for each row that has a peer to beat."""
    from matplotlib.figure import Figure

    dots = []
    for _, row in measured:
        if target := next((it for it in row.targets if it.below and it.least), None):
            dots.append((row.measured(target), row.table, row.meets(target)))
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="The peer's time or memory over allstep's")
    axes.yaxis.update_units([table for _, table, _ in dots])  # type: ignore[no-untyped-call]
    for met, colour, label in (True, "#0b5394", "Target met"), (False, "#e69138", "Target missed"):
        if chosen := [(ratio, table) for ratio, table, meets in dots if meets == met]:
            ratios, tables = zip(*chosen, strict=True)
            axes.scatter(ratios, tables, color=colour, alpha=0.75, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100, 500], [f"{it:g}×" for it in ticks])
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.set_title("\n".join(sorted({origin for origin, _ in measured})), fontsize="medium")
    figure.savefig(file, dpi=100)
