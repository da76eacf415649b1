"""Plot calibration, the ROC and decision curves or, for numbers, observed against predicted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cmbrl.evaluation.intervals import Estimate, Range
from cmbrl.evaluation.scores import Scorer
from cmbrl.inputs.dataset import Array
from cmbrl.model.trained import Model
from cmbrl.report.figures import BLUE, GREY, ORANGE, png, single_plot
from cmbrl.report.pictures import Picture
from cmbrl.report.templates import data_url
from cmbrl.utils.outputs import expected
from cmbrl.utils.privacy import too_small

MAX_BINS, ROWS_PER_BIN, MAX_POINTS, MAX_CURVES = 10, 25, 2_000, 20
SIZE = (3.6, 3.2)


def performance_plots(output: Array, scorer: Scorer, model: Model) -> list[Picture]:
    p, y, target = expected(output), scorer.y, model.preprocessing.target
    if target.classes is None:
        predicted, observed = (values * target.std + target.mean for values in (p[:, 0], y))
        figure, axes = single_plot(SIZE, "predicted", "observed")
        step = len(y) // MAX_POINTS + 1
        axes.plot(predicted[::step], observed[::step], ".", color=GREY, markersize=2, alpha=0.5)
        _binned(axes, predicted, observed, scorer, "any")
        caption = (
            "Each grey dot is a row. The blue means of similar rows should lie on the dashed line."
        )
        return [Picture(data_url(png(figure)), caption)]
    two = target.classes == 2
    figure, axes = single_plot(
        SIZE, "predicted probability", "observed share" if two else "share right"
    )
    claimed, came_true = (p[:, 1], y == 1) if two else (p.max(1), p.argmax(1) == y)
    _binned(axes, claimed, came_true.astype(float), scorer, "share")
    axes.plot([0], [0])  # Both axes start at zero.
    caption = (
        f"Calibration{'' if two else ' of the most likely class'}: rows with a similar prediction, "
        "and how often it came true. They should lie on the dashed line."
    )
    plots = [Picture(_in_percent(figure, axes), caption)]
    ranked = [k for k in np.unique(y) if two <= k < target.classes and (y != k).any()]
    plots += [_roc(p, scorer, ranked[:MAX_CURVES])] if ranked else []
    return [*plots, _decision_curve(p[:, 1], scorer, model.threshold)] if two and ranked else plots


def net_benefit(p: Array, positive: Array, weight: Array, thresholds: Array) -> Array:
    """Compute true positives less t / (1 - t) times false ones, per row (Vickers and Elkin)."""
    gains = (weight @ ((p >= t) * (positive - t)) / (1 - t) for t in thresholds)
    return np.fromiter(gains, float) / weight.sum()


def _decision_curve(p: Array, scorer: Scorer, threshold: float | None) -> Picture:
    figure, axes = single_plot(SIZE, "threshold probability", "net benefit per row")
    positive, weight = scorer.y == 1, scorer.weight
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
        "Decision curve: positives caught, less false alarms at the price that a threshold sets. "
        "Acting on the model pays where its line is above both others."
    )
    return Picture(_in_percent(figure, axes), caption)


def _binned(axes: Axes, predicted: Array, observed: Array, scorer: Scorer, kind: Range) -> None:
    count = int(np.clip(len(predicted) // ROWS_PER_BIN, 3, MAX_BINS))
    bins = np.ceil(pd.Series(predicted).rank(pct=True).to_numpy() * count)
    parts = {number: (bins == number).nonzero()[0] for number in np.unique(bins)}
    for here in (bins == number for number in parts.keys() - too_small(parts, scorer.group)):
        mean = Estimate.mean(observed, kind, here, scorer.weight)
        x = np.average(predicted[here], weights=scorer.weight[here])
        low, high = mean.interval(scorer.group) or [mean.value] * 2
        axes.vlines(x, low, high, color=BLUE, linewidth=1)
        axes.plot(x, mean.value, "o", color=BLUE, markersize=4)
    ends = [predicted.min(), predicted.max()]
    axes.plot(ends, ends, "--", color="black", linewidth=1)


def _roc(p: Array, scorer: Scorer, classes: list[int]) -> Picture:
    figure, axes = single_plot(SIZE, "false alarms (1 - specificity)", "caught (sensitivity)")
    for k in classes:
        threshold = np.unique(-p[:, k], return_inverse=True)[1] + 1
        counts = (
            np.bincount(threshold, scorer.weight * side).cumsum()
            for side in (scorer.y != k, scorer.y == k)
        )
        axes.plot(*(n / n[-1] for n in counts), color=BLUE, linewidth=1 + (len(classes) == 1))
    axes.plot([0, 1], [0, 1], "--", color="black", linewidth=1)
    caption = "ROC: what each threshold would catch, and at what price. The dashed line is chance."
    caption += " Each line is one class against the rest." * (len(classes) > 1)
    return Picture(_in_percent(figure, axes), caption)


def _in_percent(figure: Figure, axes: Axes) -> str:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return data_url(png(figure))
