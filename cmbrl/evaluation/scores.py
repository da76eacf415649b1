"""Score a model's outputs: each metric with its confidence interval. An undefined one is None."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special
from torch import Tensor

from cmbrl.evaluation.intervals import ALPHA, Estimate, Range
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.calibration import calibration_slope
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import too_small
from cmbrl.utils.rows import Rows

Estimates = dict[str, Estimate | None]
Parts = dict[str, Array]
"""The positions of the rows of each domain, subgroup or batch."""
NOT_COMPARED = ("calibration_slope", "mean_error", "prevalence")
"""Neither a higher nor a lower value of these is always better."""
MAX_CALIBRATED = 50
"""With more classes than this there is no calibration slope."""
NAMED_IN_POOL = 5


@dataclass(frozen=True)
class Predictions:
    """A model's outputs for some rows, with their labels: floats for a number, or else integers."""

    output: Array
    y: Array
    group: Array
    unit: float
    """The standard deviation by which a number was scaled."""
    weight: Array
    threshold: float | Array | None = None
    fixed: bool = False
    """Whether the model always answers with the commonest class of these rows."""
    regions: Array | None = None
    """The prediction intervals or sets."""

    @classmethod
    def of(
        cls,
        rows: Rows,
        output: Tensor,
        target: Target,
        threshold: float | None = None,
        regions: Array | None = None,
    ) -> Self:
        y, group = as_array(rows.y), np.unique(rows.group.numpy(), return_inverse=True)[1]
        weight = np.ones(len(rows)) if rows.weight is None else as_array(rows.weight)
        return cls(as_array(output), y, group, target.std, weight, threshold, regions=regions)

    def take(self, rows: Array) -> Self:
        taken: Json = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **taken)

    def mean(self, values: Array, kind: Range, among: Array | None = None) -> Estimate:
        return Estimate.mean(values, kind, among, self.weight)

    def answers(self) -> Array:
        """Predict each row's class."""
        if self.fixed:
            counts = np.bincount(self.y, self.weight)[: self.output.shape[1]]
            return np.full(len(self.y), counts.argmax())
        if self.threshold is None:
            return self.output.argmax(1)
        return (expected(self.output)[:, 1] >= self.threshold).astype(int)

    @cached_property
    def estimates(self) -> Estimates:
        return _regression(self) if self.y.dtype.kind == "f" else _classification(self)

    def scores(self, alpha: float = ALPHA) -> Json:
        """List the metrics and their intervals, as metrics.json does."""
        if not len(self.y):
            return {"rows": 0, "groups": 0, "intervals": {}}
        return with_intervals(self.estimates, self.group, alpha)

    def differences(self, other: Self) -> Json | None:
        """Subtract another model's metrics, and give each difference its paired interval."""
        if not len(self.y):
            return None
        found: Estimates = {}
        for name, theirs in other.estimates.items():
            if (own := self.estimates[name]) and theirs and name not in NOT_COMPARED:
                found[name] = own - theirs
        differences = with_intervals(found, self.group)
        return {name: differences[name] for name in [*found, "intervals"]}


def with_intervals(found: Estimates, group: Array, alpha: float = ALPHA) -> Json:
    """List the values, the numbers of rows and groups, and the intervals."""
    people, group = np.unique(group, return_inverse=True)
    values: Json = {name: own.value if own else None for name, own in found.items()}
    intervals = {name: own.interval(group, alpha) if own else None for name, own in found.items()}
    return {**values, "rows": len(group), "groups": len(people), "intervals": intervals}


def domains_of(rows: Rows) -> Parts:
    """List the rows of each domain that has any."""
    u = rows.u.numpy()
    return {rows.domains[number]: np.flatnonzero(u == number) for number in np.unique(u)}


def shareable_domains(rows: Rows) -> Parts:
    """Pool the domains of so few people that their scores would give them away."""
    domains = domains_of(rows)
    if not (small := too_small(domains, rows.group.numpy())):
        return domains
    name = " + ".join(small[:NAMED_IN_POOL])
    if len(small) > NAMED_IN_POOL:
        name += f" + {len(small) - NAMED_IN_POOL:,} more"
    pooled = np.sort(np.concatenate([domains.pop(own) for own in small]))
    return domains | {name: pooled}


def split_scores(rows: Rows, predictions: Predictions) -> Json | None:
    """Score all the rows, and those of each domain. None if there are no rows."""
    whole, domains = predictions.scores(), shareable_domains(rows)
    each = {
        name: whole if len(domains) == 1 else predictions.take(own).scores()
        for name, own in domains.items()
    }
    return whole | {"per_domain": each} if each else None


def _regression(rows: Predictions) -> Estimates:
    y, unit, errors = rows.y, rows.unit, rows.output[:, 0] - rows.y
    mse, r2 = rows.mean(errors**2, "positive"), None
    if np.ptp(y) > 0:
        variance = rows.mean((y - np.average(y, weights=rows.weight)) ** 2, "positive")
        ratio = mse.value / variance.value
        influence = (ratio * variance.influence - mse.influence) / variance.value
        r2 = Estimate(1 - ratio, influence, mse.leverages, "below one")
    root = mse.value**0.5
    rmse = Estimate(root * unit, mse.influence * unit / (2 * root or 1), mse.leverages, "positive")
    found = {"rmse": rmse, "r2": r2, "mae": rows.mean(np.abs(errors) * unit, "positive")}
    found["mean_error"] = rows.mean(errors * unit, "any")
    if rows.regions is not None:
        low, high = rows.regions.T
        found["coverage"] = rows.mean((low <= y) & (y <= high), "share")
        found["interval_width"] = rows.mean((high - low) * unit, "positive")
    return found


def _classification(rows: Predictions) -> Estimates:
    """Of two classes the second is the positive one, and more are each ranked against the rest.

    A class that training lacked has a number past the last logit, and the probability 0.
    """
    y, answers, classes = rows.y, rows.answers(), rows.output.shape[1]
    known, right = y < classes, answers == y
    log_p = special.log_softmax(rows.output, axis=1)
    p, log_likelihood = np.exp(log_p), log_p[np.arange(len(y)), y.clip(max=classes - 1)]
    brier = np.square(p).sum(1) - 2 * np.exp(log_likelihood) * known + 1
    recalls = {k: rows.mean(right, "share", y == k) for k in np.unique(y)}
    ranked = [(y == k, p[:, k], rows.weight) for k in ranked_classes(y, classes)]
    found = {
        "accuracy": rows.mean(right, "share"),
        "balanced_accuracy": _macro_average(list(recalls.values()), keep_parts=True),
        "auroc": _macro_average([_auroc(*one) for one in ranked]),
        "average_precision": _macro_average([_average_precision(*one) for one in ranked]),
        "brier": rows.mean(brier.clip(0) / (2 if classes == 2 else 1), "positive"),
        "log_loss": rows.mean(-log_likelihood, "positive") if known.all() else None,
        "calibration_slope": None,
    }
    if known.all() and len(recalls) <= MAX_CALIBRATED:
        found["calibration_slope"] = _calibration_slope(rows.output, y, rows.weight)
    if classes == 2:
        precisions = {k: rows.mean(right, "share", answers == k) for k in np.unique(answers)}
        found |= {"sensitivity": recalls.get(1), "specificity": recalls.get(0)}
        found |= {"ppv": precisions.get(1), "npv": precisions.get(0)}
        found["mean_error"] = rows.mean(p[:, 1] - (y == 1), "any")
        found["prevalence"] = rows.mean(y == 1, "share")
    if rows.regions is not None:
        covered = (rows.regions & (np.arange(classes) == y[:, None])).any(1)
        found["coverage"] = rows.mean(covered, "share")
        found["set_size"] = rows.mean(rows.regions.sum(1), "positive")
    return found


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
    high, low = _leverages(weight * positive, weight * ~positive)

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
    if (slope := calibration_slope(logits, y, weight)) is None:
        return None
    within_class = weight / np.bincount(y, weight)[y]
    return Estimate(slope.value, slope.influence, _leverages(slope.information, within_class))


def _leverages(*weights: Array) -> tuple[Array, ...]:
    return tuple(own / own.sum() for own in weights)
