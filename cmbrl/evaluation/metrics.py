"""Each metric of some outputs, with every row's influence on it. An undefined one is None."""

from functools import partial

import numpy as np
from scipy import special

from cmbrl.adaptation.calibration import fit_line
from cmbrl.evaluation.intervals import Estimate
from cmbrl.inputs.dataset import Array

Estimates = dict[str, Estimate | None]
MAX_CALIBRATED = 50
FLAT = np.array([1e3, 1e3])


def number_estimates(output: Array, y: Array, unit: float, weight: Array) -> Estimates:
    """`unit` is the label's standard deviation in training, by which both were scaled."""
    errors, mean = output[:, 0] - y, partial(Estimate.mean, weight=weight)
    squared = mean(errors**2, "positive")
    variance = mean((y - np.average(y, weights=weight)) ** 2, "positive")
    root, r2 = squared.value**0.5, None
    if np.ptp(y) > 0:
        ratio = squared.value / variance.value
        influence = (ratio * variance.influence - squared.influence) / variance.value
        r2 = Estimate(1 - ratio, influence, squared.leverages, "below one")
    of_root = squared.influence * unit / (2 * root or 1)
    return {
        "rmse": Estimate(root * unit, of_root, squared.leverages, "positive"),
        "r2": r2,
        "mae": mean(np.abs(errors) * unit, "positive"),
        "mean_error": mean(errors * unit, "any"),
    }


def class_estimates(logits: Array, y: Array, weight: Array, answers: Array) -> Estimates:
    """A class that training lacked has a number past the last logit, and the probability 0.

    Of two classes the second is the positive one. More are each ranked against the rest.
    """
    classes, present, mean = logits.shape[1], np.unique(y), partial(Estimate.mean, weight=weight)
    log_p, known = special.log_softmax(logits, axis=1), y < classes
    p, right = np.exp(log_p), (answers == y).astype(float)
    of_truth = log_p[np.arange(len(y)), y.clip(max=classes - 1)]
    brier = (np.square(p).sum(1) - 2 * np.exp(of_truth) * known + 1) / (2 if classes == 2 else 1)
    recalls = {k: mean(right, "share", y == k) for k in present}
    ranked = [k for k in present if (classes == 2) <= k < classes and len(present) > 1]
    found: Estimates = {
        "accuracy": mean(right, "share"),
        "balanced_accuracy": _average(list(recalls.values()), joined=True),
        "auroc": _average([_auroc(y == k, p[:, k], weight) for k in ranked]),
        "average_precision": _average(
            [_average_precision(y == k, p[:, k], weight) for k in ranked]
        ),
        "brier": mean(brier.clip(0), "positive"),
        "log_loss": mean(-of_truth, "positive") if known.all() else None,
        "calibration_slope": _calibration_slope(logits, y, weight) if known.all() else None,
    }
    if classes == 2:
        precisions = {k: mean(right, "share", answers == k) for k in np.unique(answers)}
        found |= {"sensitivity": recalls.get(1), "specificity": recalls.get(0)}
        found |= {"ppv": precisions.get(1), "npv": precisions.get(0)}
        found["mean_error"] = mean(p[:, 1] - (y == 1), "any")
        found["prevalence"] = mean((y == 1).astype(float), "share")
    return found


def _average(parts: list[Estimate], joined: bool = False) -> Estimate | None:
    if not parts:
        return None
    value = float(np.mean([part.value for part in parts]))
    influence = np.mean([part.influence for part in parts], 0)
    leverages = tuple(own for part in parts for own in part.leverages)
    if len(parts) > 2:  # No one class decides the precision of a mean over many.
        leverages = tuple(np.mean([part.leverages for part in parts], 0))
    return Estimate(value, influence, leverages, "share", tuple(parts) if joined else ())


def _auroc(positive: Array, score: Array, weight: Array) -> Estimate:
    """Compute DeLong's placements: the share of the other class that each row is ranked against."""
    level = np.unique(score, return_inverse=True)[1]
    high, low = (weight * side / (weight * side).sum() for side in (positive, ~positive))

    def below(shares: Array) -> Array:
        tied = np.bincount(level, shares)
        return (tied.cumsum() - tied / 2)[level]

    value = float(np.clip(high @ below(low), 0, 1).round(12))
    influence = high * (below(low) - value) + low * (1 - below(high) - value)
    return Estimate(value, influence, (high, low), "share")


def _average_precision(positive: Array, score: Array, weight: Array) -> Estimate:
    """A row adds its own precision if it is positive, and moves that of each positive below it."""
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
    """Regress the label on the logits. 1 is right, and less means that the model is too sure."""
    present, y = np.unique(y, return_inverse=True)
    logits = logits[:, present] - logits[:, present].mean(0)
    logits -= logits.mean(1, keepdims=True)
    if not 1 < len(present) <= MAX_CALIBRATED or np.ptp(logits, axis=0).max() < 1e-6:
        return None
    line = fit_line(logits, y, FLAT, tolerance=1e-8, weight=weight / weight.mean()).line
    if (line(logits).argmax(1) == y).all():
        return None  # The classes are separated, so no slope is steep enough.
    p = special.softmax(line(logits), axis=1)
    mass = p * weight[:, None]
    shared = (mass * (logits - (p * logits).sum(1, keepdims=True))).sum(0)
    left = logits - np.linalg.lstsq(np.diag(mass.sum(0)) - mass.T @ p, shared, 1e-10)[0]
    left -= (p * left).sum(1, keepdims=True)
    by_class = weight / np.bincount(y, weight)[y]
    influence = weight * left[np.arange(len(y)), y] / ((mass * left**2).sum() + 1e-12)
    return Estimate(1 + line.slope, influence, _leverages((mass * left**2).sum(1), by_class))


def _leverages(*weights: Array) -> tuple[Array, ...]:
    return tuple(own / own.sum() for own in weights)
