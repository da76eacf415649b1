"""Plot calibration, the ROC and decision curves or, for numbers, observed against predicted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cmbrl.evaluation.intervals import Range
from cmbrl.evaluation.scores import Predictions, ranked_classes
from cmbrl.inputs.dataset import Array
from cmbrl.model.trained import Model
from cmbrl.report.figures import BLUE, GREY, ORANGE, Picture, new_plot, plot_url
from cmbrl.utils.outputs import expected
from cmbrl.utils.privacy import too_small

MAX_BINS, ROWS_PER_BIN, MAX_POINTS, MAX_CURVES = 10, 25, 2_000, 20
SIZE = (3.6, 3.2)


def performance_plots(rows: Predictions, model: Model) -> list[Picture]:
    p, target = expected(rows.output), model.preprocessing.target
    if target.classes is None:
        predicted, observed = (own * target.std + target.mean for own in (p[:, 0], rows.y))
        axes, step = new_plot(SIZE, "predicted", "observed"), len(p) // MAX_POINTS + 1
        axes.plot(predicted[::step], observed[::step], ".", color=GREY, markersize=2, alpha=0.5)
        _binned_means(axes, predicted, observed, rows, "any")
        caption = (
            "Each grey dot is a row. Each blue dot is the mean of rows with similar predictions, "
            "and should lie on the dashed line."
        )
        return [Picture(plot_url(axes), caption)]
    plots = [_calibration(p, rows)]
    if ranked := ranked_classes(rows.y, target.classes):
        plots.append(_roc(p, rows, ranked[:MAX_CURVES]))
        if target.classes == 2:
            plots.append(_decision_curve(p[:, 1], rows, model.threshold))
    return plots


def _calibration(p: Array, rows: Predictions) -> Picture:
    if p.shape[1] == 2:
        predicted, observed, what = p[:, 1], rows.y == 1, "positive"
    else:
        predicted, observed, what = p.max(1), p.argmax(1) == rows.y, "classified correctly"
    axes = new_plot(SIZE, "predicted probability", f"share {what}")
    _binned_means(axes, predicted, observed, rows, "share")
    axes.plot([0], [0])  # Both axes start at zero.
    caption = (
        f"Calibration: each dot shows how many rows with a similar prediction were {what}. The "
        "dots should lie on the dashed line."
    )
    return Picture(plot_url(axes, in_percent="xy"), caption)


def _binned_means(axes: Axes, x: Array, y: Array, rows: Predictions, kind: Range) -> None:
    """Draw the mean of y in each quantile bin of x that has enough people, and the diagonal."""
    count = int(np.clip(len(x) // ROWS_PER_BIN, 3, MAX_BINS))
    bins = np.ceil(pd.Series(x).rank(pct=True).to_numpy() * count)
    parts = {number: np.flatnonzero(bins == number) for number in np.unique(bins)}
    for number in parts.keys() - too_small(parts, rows.group):
        place, mean = (rows.mean(values, kind, bins == number) for values in (x, y))
        low, high = mean.interval(rows.group) or [mean.value] * 2
        axes.vlines(place.value, low, high, color=BLUE, linewidth=1)
        axes.plot(place.value, mean.value, "o", color=BLUE, markersize=4)
    axes.plot([x.min(), x.max()], [x.min(), x.max()], "--", color="black", linewidth=1)


def roc_points(p: Array, positive: Array, weight: Array) -> list[Array]:
    """Give the rates of false and true positives. scikit-learn's takes a second to import."""
    rank = np.unique(-p, return_inverse=True)[1] + 1
    totals = (np.bincount(rank, weight * own).cumsum() for own in (~positive, positive))
    return [own / own[-1] for own in totals]


def _roc(p: Array, rows: Predictions, classes: list[int]) -> Picture:
    axes = new_plot(SIZE, "false alarms (1 - specificity)", "cases found (sensitivity)")
    for k in classes:
        axes.plot(*roc_points(p[:, k], rows.y == k, rows.weight), color=BLUE, linewidth=1.5)
    axes.plot([0, 1], [0, 1], "--", color="black", linewidth=1)
    caption = (
        "ROC curve: the cases found and the false alarms at each threshold. Higher is better, and "
        "the dashed line is chance."
    )
    if len(classes) > 1:
        caption += " Each line is one class against the rest."
    return Picture(plot_url(axes, in_percent="xy"), caption)


def net_benefit(p: Array, positive: Array, weight: Array, thresholds: Array) -> Array:
    """Compute true positives less t / (1 - t) times false ones, per row (Vickers and Elkin)."""
    gains = (weight @ ((p >= t) * (positive - t)) / (1 - t) for t in thresholds)
    return np.fromiter(gains, float) / weight.sum()


def _decision_curve(p: Array, rows: Predictions, threshold: float | None) -> Picture:
    axes = new_plot(SIZE, "threshold probability", "net benefit per row")
    positive, weight = rows.y == 1, rows.weight
    rate = float(np.average(positive, weights=weight))
    end = min(max(float(np.quantile(p, 0.99)), 2 * rate, 1.2 * (threshold or 0)), 0.95)
    thresholds = np.linspace(0, end, 96)
    everyone = net_benefit(np.ones(len(p)), positive, weight, thresholds)
    axes.plot(thresholds, net_benefit(p, positive, weight, thresholds), color=BLUE, label="model")
    axes.plot(thresholds, everyone, color=GREY, label="act on all")
    axes.plot([0, end], [0, 0], "--", color="black", linewidth=1, label="act on none")
    if threshold is not None:
        axes.axvline(threshold, color=ORANGE, linewidth=1, label="its threshold")
    axes.set_ylim(-rate / 4, 1.1 * rate)
    axes.legend(fontsize=8, edgecolor="none", framealpha=0.9, loc="upper right")
    caption = (
        "Decision curve: the benefit of finding cases, minus the cost of false alarms. The model "
        "is worth using at the thresholds where its line is above both others."
    )
    return Picture(plot_url(axes, in_percent="xy"), caption)
