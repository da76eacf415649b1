"""The pictures under docs/images."""

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.blanket.graphs import ROWS
from benchmarks.blanket.scaling import COLUMNS
from benchmarks.pages.paper import LATENTS, READ_THE_BATCH, SELECTIONS, digits_by
from benchmarks.pages.tables import Results
from benchmarks.paper.figure3 import METHODS
from cmbrl.report.figures import BLUE, GREY, png


def table1_plot(results: Results) -> bytes:
    means = {by: digits_by(results, by).groupby("method")["accuracy"].mean() for by in SELECTIONS}
    scores = 100 * pd.DataFrame(means).sort_values("oracle")
    scores = scores.rename({name: f"{name} (reads the batch)" for name in READ_THE_BATCH})
    figure = Figure((8, 6.5), layout="constrained")
    axes, places = figure.subplots(), range(len(scores))
    for column, width, colour, label in (
        ("training", 0.4, BLUE, "selected on the training domains"),
        ("oracle", -0.4, GREY, "selected by an oracle"),
    ):
        axes.barh(places, scores[column], width, align="edge", color=colour, label=label)
    axes.axvline(75, color="black", linewidth=0.8, linestyle="--", label="the most without colour")
    axes.set_yticks(places, scores.index)
    axes.set(xlabel="unseen accuracy (%)", xlim=(0, 80), ylim=(-0.7, len(scores) - 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return png(figure)


def figure3_plot(results: Results) -> bytes:
    scores = results("figure3").pivot_table("mcc", "data", "method", sort=False)
    scores = scores.reindex(columns=METHODS).rename(columns=LATENTS)
    figure = Figure((8, 2.8), layout="constrained")
    axes = scores.plot.bar(
        ax=figure.subplots(), rot=0, legend=False, ylim=(0, 1), ylabel="MCC", xlabel=""
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=7, frameon=False, columnspacing=1)
    return png(figure)


def scaling_plot(results: Results) -> bytes:
    figure = Figure((7, 4.6), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for (top, bottom), axis, fixed in zip(
        grid.T, ("rows", "columns"), ({"columns": COLUMNS}, {"rows": ROWS}), strict=True
    ):
        for (name, part), marker in zip(
            results("scaling", **fixed).groupby("selector", sort=False), "osD^", strict=False
        ):
            means = part.groupby(axis)[["f1", "seconds"]].mean()
            top.semilogx(means["f1"], marker=marker, fillstyle="none", label=name)
            bottom.loglog(means["seconds"], marker=marker, fillstyle="none")
        bottom.set_xlabel(f"{axis}, at {', '.join(f'{n:,} {key}' for key, n in fixed.items())}")
    grid[0, 0].set(ylabel="F1", ylim=(-0.05, 1.05))
    grid[1, 0].set(ylabel="seconds")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return png(figure)
