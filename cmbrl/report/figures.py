"""The figures of a run, as PNG bytes. No user's text is drawn into them."""

import io

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cmbrl.blanket.verification import Blanket
from cmbrl.nn.crossfit import Curve

BLUE, GREY, ORANGE = "#2563a8", "#a3abb5", "#c2571a"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def single_plot(
    size: tuple[float, float], x: str, y: str, left: float = 0.7
) -> tuple[Figure, Axes]:
    """Make a small plot with those labels on its axes. Sizes are in inches.

    The margins are fixed, since an automatic layout would draw each plot twice.
    """
    figure, (width, height), bottom = Figure(size), size, 0.5 if x else 0.3
    corner = left / width, bottom / height
    axes = figure.add_axes((*corner, 1 - corner[0] - 0.2 / width, 1 - corner[1] - 0.15 / height))
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves_figure(curves: dict[str, Curve]) -> bytes:
    """A panel for each loss of each curve."""
    panels = [
        (f"{name}\n{loss.replace('_', ' ')}", pd.DataFrame(curve).set_index("step")[loss])
        for name, curve in curves.items()
        for loss in (curve[0] if curve else [])
        if loss != "step"
    ]
    columns = min(max(len(panels), 1), 3)
    rows = max(-(-len(panels) // columns), 1)
    figure = Figure((2.6 * columns, 2.1 * rows), layout="constrained")
    for number, (title, losses) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.plot(losses, color=BLUE, marker="." if len(losses) < 5 else None)
        axes.set_title(title, fontsize=9)
        axes.set_xlabel("step", fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    return png(figure)


def information_figure(blanket: Blanket) -> bytes:
    tests = blanket.last_tests()
    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    for member, label, colour in ((True, "in the blanket", BLUE), (False, "not in it", GREY)):
        if shown := [test for test in tests if (test.latent in blanket.selected) == member]:
            heights = [test.estimate for test in shown]
            axes.bar([test.latent for test in shown], heights, color=colour, label=label)
            axes.legend(frameon=False)
    axes.set(xlabel="latent", ylabel="I(y; z | rest of blanket), nats")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return png(figure)
