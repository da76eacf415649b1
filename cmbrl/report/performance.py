"""Plot calibration, the ROC and decision curves or, for numbers, observed against predicted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from cmbrl.evaluation.intervals import Estimate, Range
from cmbrl.evaluation.metrics import ranked_classes
from cmbrl.evaluation.scores import Scorer
from cmbrl.inputs.dataset import Array
from cmbrl.model.trained import Model
from cmbrl.report.figures import BLUE, GREY, ORANGE, Picture, new_plot, plot_url
from cmbrl.utils.outputs import expected
from cmbrl.utils.privacy import too_small

MAX_BINS, ROWS_PER_BIN, MAX_POINTS, MAX_CURVES = 10, 25, 2_000, 20
SIZE = (3.6, 3.2)


def performance_plots(output: Array, scorer: Scorer, model: Model) -> list[Picture]:
    p, target = expected(output), model.preprocessing.target
    if target.classes is None:
        predicted, observed = (own * target.std + target.mean for own in (p[:, 0], scorer.y))
        return [_scatter(predicted, observed, scorer)]
    plots = [_calibration(p, scorer)]
    if ranked := ranked_classes(scorer.y, target.classes):
        plots.append(_roc(p, scorer, ranked[:MAX_CURVES]))
        if target.classes == 2:
            plots.append(_decision_curve(p[:, 1], scorer, model.threshold))
    return plots


def _scatter(predicted: Array, observed: Array, scorer: Scorer) -> Picture:
    axes = new_plot(SIZE, "predicted", "observed")
    step = len(observed) // MAX_POINTS + 1
    axes.plot(predicted[::step], observed[::step], ".", color=GREY, markersize=2, alpha=0.5)
    _binned_means(axes, predicted, observed, scorer, "any")
    caption = (
        "Each grey dot is a row. Each blue dot is the mean of rows with similar predictions, and "
        "should lie on the dashed line."
    )
    return Picture(plot_url(axes), caption)


def _calibration(p: Array, scorer: Scorer) -> Picture:
    if p.shape[1] == 2:
        predicted, observed, what = p[:, 1], scorer.y == 1, "positive"
    else:
        predicted, observed, what = p.max(1), p.argmax(1) == scorer.y, "classified correctly"
    axes = new_plot(SIZE, "predicted probability", f"share {what}")
    _binned_means(axes, predicted, observed.astype(float), scorer, "share")
    axes.plot([0], [0])  # Both axes start at zero.
    caption = (
        f"Calibration: each dot shows how many rows with a similar prediction were {what}. The "
        "dots should lie on the dashed line."
    )
    return Picture(_in_percent(axes), caption)


def _binned_means(
    axes: Axes, predicted: Array, observed: Array, scorer: Scorer, kind: Range
) -> None:
    """Draw the observed mean in each quantile bin of the prediction that has enough people."""
    count = int(np.clip(len(predicted) // ROWS_PER_BIN, 3, MAX_BINS))
    bins = np.ceil(pd.Series(predicted).rank(pct=True).to_numpy() * count)
    parts = {number: np.flatnonzero(bins == number) for number in np.unique(bins)}
    for number in parts.keys() - too_small(parts, scorer.group):
        mean = Estimate.mean(observed, kind, bins == number, scorer.weight)
        x = np.average(predicted[parts[number]], weights=scorer.weight[parts[number]])
        low, high = mean.interval(scorer.group) or [mean.value] * 2
        axes.vlines(x, low, high, color=BLUE, linewidth=1)
        axes.plot(x, mean.value, "o", color=BLUE, markersize=4)
    ends = [predicted.min(), predicted.max()]
    axes.plot(ends, ends, "--", color="black", linewidth=1)


def _roc(p: Array, scorer: Scorer, classes: list[int]) -> Picture:
    axes = new_plot(SIZE, "false alarms (1 - specificity)", "cases found (sensitivity)")
    for k in classes:
        false_alarms, found, _ = roc_curve(scorer.y == k, p[:, k], sample_weight=scorer.weight)
        axes.plot(false_alarms, found, color=BLUE, linewidth=1.5)
    axes.plot([0, 1], [0, 1], "--", color="black", linewidth=1)
    caption = (
        "ROC curve: the cases found and the false alarms at each threshold. Higher is better, and "
        "the dashed line is chance."
    )
    if len(classes) > 1:
        caption += " Each line is one class against the rest."
    return Picture(_in_percent(axes), caption)


def net_benefit(p: Array, positive: Array, weight: Array, thresholds: Array) -> Array:
    """Compute true positives less t / (1 - t) times false ones, per row (Vickers and Elkin)."""
    gains = (weight @ ((p >= t) * (positive - t)) / (1 - t) for t in thresholds)
    return np.fromiter(gains, float) / weight.sum()


def _decision_curve(p: Array, scorer: Scorer, threshold: float | None) -> Picture:
    axes = new_plot(SIZE, "threshold probability", "net benefit per row")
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
        "Decision curve: the benefit of finding cases, minus the cost of false alarms. The model "
        "is worth using at the thresholds where its line is above both others."
    )
    return Picture(_in_percent(axes), caption)


def _in_percent(axes: Axes) -> str:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return plot_url(axes)
