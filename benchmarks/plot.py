"""Draws the results that run.py sends to its input into the image file FILE."""

import json
import sys
from statistics import median

import all_reduce
import step
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#0b5394", "#6fa8dc", "#45a29e", "#e69138", "#b45f06")


def draw_steps(axes: Axes, results: dict[str, step.Samples]) -> None:
    for place, (contender, colour) in enumerate(zip(step.PLOTTED, COLOURS, strict=True)):
        heights = [
            median(step.ratios(samples[contender]["step"], samples["sharded"]["lock-step"]))
            for samples in results.values()
        ]
        places = [model + (place - 2) / 6 for model in range(len(results))]
        axes.bar(places, heights, 1 / 6, label=contender, color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), rotation=20)
    axes.set_title("A step, over forward and backward in lock-step")
    axes.legend()


def draw_sums(axes: Axes, samples: dict[str, dict[str, list[float]]]) -> None:
    bare = samples["bare Open MPI"]
    names = [all_reduce.size_name(int(size)) for size in bare]
    for (contender, found), colour in zip(samples.items(), COLOURS, strict=True):
        ratios = [median(found[size]) / median(bare[size]) for size in bare]
        axes.plot(names, ratios, marker="o", label=contender, color=colour)
    axes.set_yscale("log")
    axes.set_title("An all-reduce, over bare Open MPI")
    axes.legend()


if __name__ == "__main__":
    results = json.load(sys.stdin)
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle("Time at 2 CPU ranks; lower is better")
    draw_steps(figure.add_subplot(1, 2, 1), results["steps"])
    draw_sums(figure.add_subplot(1, 2, 2), results["sums"])
    figure.savefig(sys.argv[1], dpi=90)
