"""The pictures under docs/images."""

import re

from matplotlib.figure import Figure

from benchmarks.blanket.graphs import ROWS
from benchmarks.blanket.scaling import COLUMNS
from benchmarks.nuisance.faces import SMILING
from benchmarks.pages.paper import LATENTS
from benchmarks.pages.tables import Results, where
from benchmarks.paper.figure3 import METHODS
from cmbrl.report.figures import BLUE, GREY, ORANGE, png


def reliance_plot(results: Results) -> bytes:
    """Show what the model of smiles relies on, and what naming that does. It has no photograph."""
    found = results("natural-photographs", data=SMILING)
    first = where(found, method="nothing named").sort_values("seed")["first"].iloc[0]
    shares = {name: int(share) for name, share in re.findall(r"(\w[^,]*) (\d+)%", first)}
    worst = 100 * found.groupby("method")["worst"].mean()
    scores = {"as trained": worst["nothing named"], "with the option": worst["by words"]}
    figure = Figure((8, 2.1), layout="constrained")
    panels = (
        ("A model of smiling relies on", shares, [ORANGE] + [GREY] * 4),
        ("Accuracy in its worst group", scores, [GREY, BLUE]),
    )
    for axes, (title, values, colours) in zip(figure.subplots(1, 2), panels, strict=True):
        bars = axes.barh(list(values), list(values.values()), 0.6, color=colours)
        axes.bar_label(bars, fmt="{:.0f}%", padding=3)
        axes.set(xticks=[], xlim=(0, 110), frame_on=False)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.tick_params(length=0)
        axes.invert_yaxis()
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
