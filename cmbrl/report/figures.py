"""The figures of a run, as PNG bytes. No user's text is drawn into them."""

import io

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cmbrl.nn.crossfit import Curve

BLUE, GREY, ORANGE = "#2563a8", "#a3abb5", "#c2571a"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _add_axes(
    figure: Figure, box: tuple[float, float, float, float], x: str, y: str, left: float
) -> Axes:
    """Add axes with the labels `x` and `y`. Sizes are in inches.

    `box` is their lower left corner, width and height, and `left` the room for the y axis's text.
    Every position is fixed, since an automatic layout takes longer than the drawing.
    """
    axes = figure.add_axes(tuple(np.divide(box, np.tile(figure.get_size_inches(), 2))))
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9, va="top")
    axes.xaxis.set_label_coords(0.5, -0.26 / box[3])
    axes.yaxis.set_label_coords((0.04 - left) / box[2], 0.5)
    axes.set_title("", y=1)  # Or Matplotlib looks for a place for the title, even an empty one.
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def single_plot(
    size: tuple[float, float], x: str, y: str, left: float = 0.7
) -> tuple[Figure, Axes]:
    """Make a small plot with those labels on its axes. Sizes are in inches."""
    figure, (width, height), bottom = Figure(size), size, 0.5 if x else 0.3
    axes = _add_axes(figure, (left, bottom, width - left - 0.2, height - bottom - 0.15), x, y, left)
    axes.locator_params(nbins=5)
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
    figure = Figure((2.6 * columns, 2.2 * rows))
    for number, (title, losses) in enumerate(panels):
        row, column = divmod(number, columns)
        box = (2.6 * column + 0.65, 2.2 * (rows - 1 - row) + 0.5, 1.75, 1.2)
        axes = _add_axes(figure, box, "step", "", 0.65)
        axes.plot(losses, color=BLUE, marker="." if len(losses) < 5 else None)
        axes.set_title(title, fontsize=9, y=1, pad=10)
        axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
    return png(figure)
