"""Each metric of some outputs, with every row's influence on it. An undefined one is None."""

import numpy as np
from scipy import special

from cmbrl.adaptation.calibration import fit_line
from cmbrl.evaluation.intervals import Estimate
from cmbrl.inputs.dataset import Array

Estimates = dict[str, Estimate | None]
MAX_CALIBRATED = 50
FLAT = np.array([1e3, 1e3])


def number_estimates(output: Array, y: Array, unit: float) -> Estimates:
    """`unit` is the label's standard deviation in training, by which both were scaled."""
    errors = output[:, 0] - y
    squared = Estimate.mean(errors**2, "positive")
    variance, root = Estimate.mean((y - y.mean()) ** 2, "positive"), squared.value**0.5
    r2 = None
    if np.ptp(y) > 0:
        ratio = squared.value / variance.value
        influence = (ratio * variance.influence - squared.influence) / variance.value
        r2 = Estimate(1 - ratio, influence, "below one")
    return {
        "rmse": Estimate(root * unit, squared.influence * unit / (2 * root or 1), "positive"),
        "r2": r2,
        "mae": Estimate.mean(np.abs(errors) * unit, "positive"),
        "mean_error": Estimate.mean(errors * unit, "any"),
    }


def class_estimates(logits: Array, y: Array) -> Estimates:
    """A class that training lacked has a number past the last logit, and the probability 0.

    Of two classes the second is the positive one. More are each ranked against the rest.
    """
    classes, present = logits.shape[1], np.unique(y)
    log_p, known = special.log_softmax(logits, axis=1), y < classes
    p, right = np.exp(log_p), (logits.argmax(1) == y).astype(float)
    of_truth = log_p[np.arange(len(y)), y.clip(max=classes - 1)]
    brier = (np.square(p).sum(1) - 2 * np.exp(of_truth) * known + 1) / (2 if classes == 2 else 1)
    recalls = {k: Estimate.mean(right, "share", y == k) for k in present}
    ranked = [k for k in present if (classes == 2) <= k < classes and len(present) > 1]
    found: Estimates = {
        "accuracy": Estimate.mean(right, "share"),
        "balanced_accuracy": _average(list(recalls.values()), joined=True),
        "auroc": _average([_auroc(y == k, p[:, k]) for k in ranked]),
        "average_precision": _average([_average_precision(y == k, p[:, k]) for k in ranked]),
        "brier": Estimate.mean(brier.clip(0), "positive"),
        "log_loss": Estimate.mean(-of_truth, "positive") if known.all() else None,
        "calibration_slope": _calibration_slope(logits, y) if known.all() else None,
    }
    if classes == 2:
        found |= {"sensitivity": recalls.get(1), "specificity": recalls.get(0)}
        found["mean_error"] = Estimate.mean(p[:, 1] - (y == 1), "any")
    return found


def _average(parts: list[Estimate], joined: bool = False) -> Estimate | None:
    if not parts:
        return None
    value = float(np.mean([part.value for part in parts]))
    influence = np.mean([part.influence for part in parts], 0)
    marks = [part.decisive for part in parts if part.decisive is not None]
    rarest = min(marks, key=np.count_nonzero) if len(parts) <= 2 else None
    return Estimate(value, influence, "share", rarest, tuple(parts) if joined else ())


def _auroc(positive: Array, score: Array) -> Estimate:
    """Compute DeLong's placements: the share of the other class that each row is ranked against."""

    def below(values: Array, others: Array) -> Array:
        ordered = np.sort(others)
        return (
            (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2 / len(others)
        )

    high, low = score[positive], score[~positive]
    value, influence = float(below(high, low).mean()), np.empty(len(score))
    influence[positive] = (below(high, low) - value) / len(high)
    influence[~positive] = (1 - below(low, high) - value) / len(low)
    return Estimate(value, influence, "share", positive if len(high) < len(low) else ~positive)


def _average_precision(positive: Array, score: Array) -> Estimate:
    """A row adds its own precision if it is positive, and moves that of each positive below it."""
    level = np.unique(score, return_inverse=True)[1]
    hits = np.bincount(level, positive)
    caught, flagged = (count[::-1].cumsum()[::-1] for count in (hits, np.bincount(level)))
    precision = caught / flagged
    value = float(hits @ precision / positive.sum())
    raised, lowered = (hits / flagged).cumsum(), (hits * precision / flagged).cumsum()
    influence = positive * (precision - value + raised)[level] - lowered[level]
    return Estimate(value, influence / positive.sum(), "share", positive)


def _calibration_slope(logits: Array, y: Array) -> Estimate | None:
    """Regress the label on the logits. 1 is right, and less means that the model is too sure."""
    present, y = np.unique(y, return_inverse=True)
    logits = logits[:, present] - logits[:, present].mean(0)
    logits -= logits.mean(1, keepdims=True)
    if not 1 < len(present) <= MAX_CALIBRATED or np.ptp(logits, axis=0).max() < 1e-6:
        return None
    line = fit_line(logits, y, FLAT, tolerance=1e-8).line
    if (line(logits).argmax(1) == y).all():
        return None  # The classes are separated, so no slope is steep enough.
    p = special.softmax(line(logits), axis=1)
    shared = (p * (logits - (p * logits).sum(1, keepdims=True))).sum(0)
    left = logits - np.linalg.lstsq(np.diag(p.sum(0)) - p.T @ p, shared, 1e-10)[0]
    left -= (p * left).sum(1, keepdims=True)
    return Estimate(1 + line.slope, left[np.arange(len(y)), y] / ((p * left**2).sum() + 1e-12))
