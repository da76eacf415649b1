"""Plot calibration and the ROC curve or, for numbers, the observed against the predicted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from cmbrl.evaluation.intervals import Estimate, Range
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.report.figures import BLUE, GREY, png, single_plot
from cmbrl.report.meaning import Picture
from cmbrl.report.templates import data_url
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.rows import Rows

MAX_BINS, ROWS_PER_BIN, MAX_POINTS, MAX_CURVES = 10, 25, 2_000, 20
SIZE = (3.6, 3.2)


def performance_plots(output: Tensor, rows: Rows, target: Target) -> list[Picture]:
    p, y = expected(as_array(output)), as_array(rows.y)
    group = np.unique(rows.group.numpy(), return_inverse=True)[1]
    if target.classes is None:
        predicted, observed = (values * target.std + target.mean for values in (p[:, 0], y))
        figure, axes = single_plot(SIZE, "predicted", "observed")
        step = len(y) // MAX_POINTS + 1
        axes.plot(predicted[::step], observed[::step], ".", color=GREY, markersize=2, alpha=0.5)
        _binned(axes, predicted, observed, group, "any")
        caption = (
            "Each grey dot is a row. The blue means of similar rows should lie on the dashed line."
        )
        return [Picture(data_url(png(figure)), caption)]
    two = target.classes == 2
    figure, axes = single_plot(
        SIZE, "predicted probability", "observed share" if two else "share right"
    )
    claimed, came_true = (p[:, 1], y == 1) if two else (p.max(1), p.argmax(1) == y)
    _binned(axes, claimed, came_true.astype(float), group, "share")
    axes.plot([0], [0])  # Both axes start at zero.
    caption = (
        f"Calibration{'' if two else ' of the most likely class'}: rows with a similar prediction, "
        "and how often it came true. They should lie on the dashed line."
    )
    plots = [Picture(_in_percent(figure, axes), caption)]
    ranked = [k for k in np.unique(y) if two <= k < target.classes and (y != k).any()]
    return [*plots, _roc(p, y, ranked[:MAX_CURVES])] if ranked else plots


def _binned(axes: Axes, predicted: Array, observed: Array, group: Array, kind: Range) -> None:
    count = int(np.clip(len(predicted) // ROWS_PER_BIN, 3, MAX_BINS))
    bins = np.ceil(pd.Series(predicted).rank(pct=True).to_numpy() * count)
    for here in (bins == number for number in np.unique(bins)):
        mean, x = Estimate.mean(observed, kind, here), predicted[here].mean()
        low, high = mean.interval(group) or [mean.value] * 2
        axes.vlines(x, low, high, color=BLUE, linewidth=1)
        axes.plot(x, mean.value, "o", color=BLUE, markersize=4)
    ends = [predicted.min(), predicted.max()]
    axes.plot(ends, ends, "--", color="black", linewidth=1)


def _roc(p: Array, y: Array, classes: list[int]) -> Picture:
    figure, axes = single_plot(SIZE, "false alarms (1 - specificity)", "caught (sensitivity)")
    for k in classes:
        threshold = np.unique(-p[:, k], return_inverse=True)[1] + 1
        counts = (np.bincount(threshold, side).cumsum() for side in (y != k, y == k))
        axes.plot(*(n / n[-1] for n in counts), color=BLUE, linewidth=1 + (len(classes) == 1))
    axes.plot([0, 1], [0, 1], "--", color="black", linewidth=1)
    caption = "ROC: what each threshold would catch, and at what price. The dashed line is chance."
    caption += " Each line is one class against the rest." * (len(classes) > 1)
    return Picture(_in_percent(figure, axes), caption)


def _in_percent(figure: Figure, axes: Axes) -> str:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return data_url(png(figure))
