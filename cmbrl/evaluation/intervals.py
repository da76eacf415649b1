"""Confidence intervals for metrics, with cluster-robust variances by the delta method.

An estimate's error is about the sum of its rows' influences. Summing them by group gives its
variance, and subtracting those of two models gives the variance of their paired difference.

A large group pulls the estimate towards itself, and so hides its own error. The variance corrects
for that as CR2 does, and Student's t has Bell and McCaffrey's degrees of freedom. A proportion gets
Wilson's interval at Korn and Graubard's effective sample size.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array

Range = Literal["share", "positive", "below one", "any"]
"""The values that a metric can take, which its interval stays within."""
Interval = list[float]
ALPHA = 0.05
NO_VARIANCE = 1e-18


class Variance(NamedTuple):
    value: float
    degrees: float
    """Degrees of freedom. Equal groups give their number less one, so a single group gives 0."""
    floor: float = 0.0
    """For a proportion, one over the largest effective sample size that is allowed."""


@dataclass(frozen=True)
class Estimate:
    """The value of a metric, and each row's influence on it."""

    value: float
    influence: Array
    leverages: tuple[Array, ...]
    """For each sample that it rests on, such as a class, each row's share of that sample."""
    range: Range = "any"
    parts: tuple["Estimate", ...] = ()
    """The proportions that it averages, as balanced accuracy averages the recalls."""
    is_mean: bool = False

    @classmethod
    def mean(
        cls, values: Array, kind: Range, among: Array | None = None, weight: Array | None = None
    ) -> "Estimate":
        """Estimate the mean of the rows in the mask `among`, under sampling weights."""
        counted = np.ones(len(values)) if weight is None else weight.astype(float)
        if among is not None:
            counted = counted * among
        value = float(np.average(values, weights=counted))
        leverage = counted / counted.sum()
        return cls(value, (values - value) * leverage, (leverage,), kind, is_mean=True)

    def __sub__(self, other: "Estimate") -> "Estimate":
        pairs = zip(other.leverages, self.leverages, strict=False)
        leverages = self.leverages + tuple(h for h, own in pairs if not np.array_equal(h, own))
        return Estimate(self.value - other.value, self.influence - other.influence, leverages)

    def variance(self, group: Array) -> Variance:
        """Estimate the variance, for groups that are numbered from 0.

        Of several samples, the one with the fewest effective groups sets the correction.
        """
        samples = [np.bincount(group, own) for own in self.leverages]
        visible, degrees = zip(*map(_small_sample_correction, samples), strict=True)
        squares = np.bincount(group, self.influence) ** 2
        value = float((squares / np.min(visible, axis=0)).sum())
        floor = 0.0
        if value < NO_VARIANCE:  # As with a perfect score. Each group then counts as one row.
            floor = max(float(h @ h) for h in samples)
        elif self.is_mean:  # Kish's effective sample size, divided by the groups' design effect.
            design_effect = max(squares.sum() / (self.influence @ self.influence), 1)
            floor = float(design_effect * (self.leverages[0] @ self.leverages[0]))
        return Variance(value, min(degrees), floor)

    def interval(self, group: Array, alpha: float = ALPHA) -> Interval | None:
        """Give the confidence interval, or None with fewer than two groups."""
        if not np.ptp(group):
            return None
        if not self.parts:
            return interval_of(self.value, self.variance(group), self.range, alpha)
        # Newcombe's method combines the parts' intervals, which are lopsided with few rows.
        margins = [np.subtract(p.interval(group, alpha) or [0, 1], p.value) for p in self.parts]
        below, above = np.linalg.norm(margins, axis=0) / len(margins)
        return [max(self.value - below, 0.0), min(self.value + above, 1.0)]


def _small_sample_correction(h: Array) -> tuple[Array, float]:
    """Give the share of each group's variance that its residual shows, and the degrees of freedom.

    `h` holds the groups' leverages, which sum to 1. The working model is that the groups' means
    are independent and vary alike. Their residuals then have the covariance C = I + a1' + 1a',
    with a = h'h / 2 - h. The estimated variance weights their squares by D = h² / diag(C), and has
    tr(DC)² / tr(DCDC) degrees of freedom.
    """
    if np.count_nonzero(h) < 2:
        return np.ones(len(h)), 0.0
    a = h @ h / 2 - h
    visible = np.maximum(1 + 2 * a, (1 - h) ** 2).clip(1e-12)
    d = h**2 / visible
    # The largest group's terms are summed apart, since they would cancel to rounding errors.
    top = h.argmax()
    rest, b = np.delete(d, top), np.delete(a, top)
    trace = rest**2 @ (1 + 4 * b) + 2 * rest.sum() * (rest @ b**2) + 2 * (rest @ b) ** 2
    trace += h[top] ** 4 + 2 * d[top] * (rest @ (b + a[top]) ** 2)
    return visible, max(float((h @ h) ** 2 / trace), 1.0)


def add_variances(variances: list[Variance]) -> Variance:
    """Add independent variances, with Satterthwaite's degrees of freedom."""
    values, degrees, floors = np.array(variances).T
    if not degrees.all():
        combined = 0.0
    elif not values.any():
        combined = degrees.sum()
    else:
        combined = 1 / ((values / values.sum()) ** 2 / degrees).sum()
    return Variance(float(values.sum()), float(combined), float(floors.sum()))


def interval_of(
    value: float, variance: Variance, kind: Range, alpha: float = ALPHA
) -> Interval | None:
    """Give Wilson's interval for a proportion, and otherwise Student's on an unbounded scale."""
    if not variance.degrees:
        return None
    t = float(special.stdtrit(variance.degrees, 1 - alpha / 2))
    if kind != "share":
        centre, transformed = unbounded(value, variance.value, kind)
        return bounded(centre, t * transformed**0.5, kind)
    binomial = max(value * (1 - value), NO_VARIANCE)
    z = special.ndtri(1 - alpha / 2)
    k = max(t**2 * variance.value / binomial, z**2 * variance.floor)  # Wilson's z² / n.
    margin = (k * binomial + k**2 / 4) ** 0.5
    return [float(np.clip((value + k / 2 + side * margin) / (1 + k), 0, 1)) for side in (-1, 1)]


def unbounded(value: float, variance: float, kind: Range) -> tuple[float, float]:
    """Transform an estimate and its variance to a scale without bounds: logits or logarithms."""
    if kind == "any":
        return value, variance
    if kind == "share":
        value = float(np.clip(value, 0.002, 0.998))
        return float(special.logit(value)), variance / (value * (1 - value)) ** 2
    size = max(value if kind == "positive" else 1 - value, 1e-100)
    return float(np.log(size)), variance / size**2


def bounded(centre: float, margin: float, kind: Range) -> Interval:
    """Transform an interval back from the scale of `unbounded`."""
    ends = np.array([centre - margin, centre + margin])
    if kind == "share":
        ends = special.expit(ends)
    elif kind != "any":
        ends = np.exp(ends.clip(max=100))
    return sorted((1 - ends if kind == "below one" else ends).tolist())
