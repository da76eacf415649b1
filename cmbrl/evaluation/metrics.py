"""The metrics of a model's outputs, each with every row's influence. An undefined one is None."""

from functools import partial

import numpy as np
from scipy import special

from cmbrl.evaluation.intervals import Estimate
from cmbrl.inputs.dataset import Array
from cmbrl.utils.calibration import calibration_slope
from cmbrl.utils.outputs import expected

Estimates = dict[str, Estimate | None]
MAX_CALIBRATED = 50
"""With more classes than this there is no calibration slope."""


def estimates(
    output: Array,
    y: Array,
    unit: float,
    weight: Array | None = None,
    threshold: float | Array | None = None,
    fixed: bool = False,
) -> Estimates:
    """Estimate the metrics of a regression if `y` holds floats, and else those of a classifier.

    `unit` is the standard deviation by which a number was scaled. A `fixed` model always answers
    with the commonest class of these rows.
    """
    weight = np.ones(len(y)) if weight is None else weight
    if y.dtype.kind == "f":
        return _regression_estimates(output[:, 0], y, unit, weight)
    classes = output.shape[1]
    if fixed:
        answers = np.full(len(y), np.bincount(y, weight, classes)[:classes].argmax())
    elif threshold is None:
        answers = output.argmax(1)
    else:
        answers = (expected(output)[:, 1] >= threshold).astype(int)
    return _classification_estimates(output, y, weight, answers)


def _regression_estimates(prediction: Array, y: Array, unit: float, weight: Array) -> Estimates:
    mean = partial(Estimate.mean, weight=weight)
    errors = prediction - y
    mse = mean(errors**2, "positive")
    rmse = mse.value**0.5
    r2 = None
    if np.ptp(y) > 0:
        variance = mean((y - np.average(y, weights=weight)) ** 2, "positive")
        ratio = mse.value / variance.value
        influence = (ratio * variance.influence - mse.influence) / variance.value
        r2 = Estimate(1 - ratio, influence, mse.leverages, "below one")
    rmse_influence = mse.influence * unit / (2 * rmse or 1)
    return {
        "rmse": Estimate(rmse * unit, rmse_influence, mse.leverages, "positive"),
        "r2": r2,
        "mae": mean(np.abs(errors) * unit, "positive"),
        "mean_error": mean(errors * unit, "any"),
    }


def _classification_estimates(logits: Array, y: Array, weight: Array, answers: Array) -> Estimates:
    """Of two classes the second is the positive one, and more are each ranked against the rest.

    A class that training lacked has a number past the last logit, and the probability 0.
    """
    mean = partial(Estimate.mean, weight=weight)
    classes = logits.shape[1]
    known = y < classes
    log_p = special.log_softmax(logits, axis=1)
    p = np.exp(log_p)
    log_likelihood = log_p[np.arange(len(y)), y.clip(max=classes - 1)]
    brier = np.square(p).sum(1) - 2 * np.exp(log_likelihood) * known + 1
    right = (answers == y).astype(float)
    recalls = {k: mean(right, "share", y == k) for k in np.unique(y)}
    ranked = ranked_classes(y, classes)
    found: Estimates = {
        "accuracy": mean(right, "share"),
        "balanced_accuracy": _macro_average(list(recalls.values()), keep_parts=True),
        "auroc": _macro_average([_auroc(y == k, p[:, k], weight) for k in ranked]),
        "average_precision": _macro_average(
            [_average_precision(y == k, p[:, k], weight) for k in ranked]
        ),
        "brier": mean(brier.clip(0) / (2 if classes == 2 else 1), "positive"),
        "log_loss": mean(-log_likelihood, "positive") if known.all() else None,
        "calibration_slope": _calibration_slope(logits, y, weight) if known.all() else None,
    }
    if classes != 2:
        return found
    precisions = {k: mean(right, "share", answers == k) for k in np.unique(answers)}
    return found | {
        "sensitivity": recalls.get(1),
        "specificity": recalls.get(0),
        "ppv": precisions.get(1),
        "npv": precisions.get(0),
        "mean_error": mean(p[:, 1] - (y == 1), "any"),
        "prevalence": mean((y == 1).astype(float), "share"),
    }


def ranked_classes(y: Array, classes: int) -> list[int]:
    """List the classes that have an ROC curve: of two the positive one, and else all that occur."""
    candidates = [1] if classes == 2 else range(classes)
    return np.intersect1d(candidates, y).tolist() if np.ptp(y) else []


def _macro_average(parts: list[Estimate], keep_parts: bool = False) -> Estimate | None:
    if not parts:
        return None
    value = float(np.mean([part.value for part in parts]))
    influence = np.mean([part.influence for part in parts], 0)
    leverages = tuple(own for part in parts for own in part.leverages)
    if len(parts) > 2:  # No one class decides the precision of a mean over many.
        leverages = tuple(np.mean([part.leverages for part in parts], 0))
    return Estimate(value, influence, leverages, "share", tuple(parts) if keep_parts else ())


def _auroc(positive: Array, score: Array, weight: Array) -> Estimate:
    """Estimate the area under the ROC curve, with DeLong's placements as the influences."""
    level = np.unique(score, return_inverse=True)[1]
    high, low = (weight * side / (weight * side).sum() for side in (positive, ~positive))

    def below(shares: Array) -> Array:
        tied = np.bincount(level, shares)
        return (tied.cumsum() - tied / 2)[level]

    value = float(np.clip(high @ below(low), 0, 1).round(12))
    influence = high * (below(low) - value) + low * (1 - below(high) - value)
    return Estimate(value, influence, (high, low), "share")


def _average_precision(positive: Array, score: Array, weight: Array) -> Estimate:
    """Estimate the average precision. A row changes the precision of each positive below it."""
    level = np.unique(score, return_inverse=True)[1]
    hits, rows = np.bincount(level, weight * positive), np.bincount(level, weight)
    caught, flagged = (count[::-1].cumsum()[::-1] for count in (hits, rows))
    precision = caught / flagged
    value = float(hits @ precision / hits.sum())
    raised, lowered = (hits / flagged).cumsum(), (hits * precision / flagged).cumsum()
    influence = positive * (precision - value + raised)[level] - lowered[level]
    leverages = _leverages(weight * positive, weight)
    return Estimate(value, weight * influence / hits.sum(), leverages, "share")


def _calibration_slope(logits: Array, y: Array, weight: Array) -> Estimate | None:
    slope = calibration_slope(logits, y, weight) if len(np.unique(y)) <= MAX_CALIBRATED else None
    if slope is None:
        return None
    within_class = weight / np.bincount(y, weight)[y]
    return Estimate(slope.value, slope.influence, _leverages(slope.information, within_class))


def _leverages(*weights: Array) -> tuple[Array, ...]:
    return tuple(own / own.sum() for own in weights)
