"""95% intervals by the delta method, which allow any dependence within a group of rows.

An estimate's error is about the sum of its rows' influences. Summing them by group gives its
variance, and subtracting those of two models gives the variance of their paired difference.

A large group pulls the estimate towards itself, and so hides its own error. The variance corrects
for that as CR2 does, and Student's t has Bell and McCaffrey's degrees of freedom. A share gets
Wilson's interval at Korn and Graubard's effective sample size.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array

Range = Literal["share", "positive", "below one", "any"]
Interval = list[float]
NO_VARIANCE = 1e-18


class Variance(NamedTuple):
    value: float
    degrees: float
    """Of freedom. Equal groups give their number less one, and so a single group gives 0."""
    least: float = 0.0
    """For a share, one over the largest effective sample size that is believed."""


@dataclass(frozen=True)
class Estimate:
    value: float
    influence: Array
    leverages: tuple[Array, ...]
    """For each sample that it rests on, such as a class, each row's share of that sample."""
    range: Range = "any"
    """The values that it can take, which its interval stays within."""
    parts: tuple["Estimate", ...] = ()
    """The shares that it is the mean of. A share of few rows has a lopsided interval."""
    is_mean: bool = False

    @classmethod
    def mean(
        cls, values: Array, kind: Range, among: Array | None = None, weight: Array | None = None
    ) -> "Estimate":
        """Weights are sampling weights: only their ratios matter, and unequal ones add variance."""
        counted = np.ones(len(values)) if weight is None else weight.astype(float)
        counted = counted if among is None else counted * among
        value, leverage = float((values * counted).sum() / counted.sum()), counted / counted.sum()
        return cls(value, (values - value) * leverage, (leverage,), kind, is_mean=True)

    def __sub__(self, other: "Estimate") -> "Estimate":
        pairs = zip(other.leverages, self.leverages, strict=False)
        leverages = self.leverages + tuple(h for h, own in pairs if not np.array_equal(h, own))
        return Estimate(self.value - other.value, self.influence - other.influence, leverages)

    def variance(self, group: Array) -> Variance:
        """Groups count from 0. Of several samples, the one with the least to go on decides."""
        samples = [np.bincount(group, own) for own in self.leverages]
        shown, degrees = zip(*map(_small_sample, samples), strict=True)
        value = float((np.bincount(group, self.influence) ** 2 / np.min(shown, axis=0)).sum())
        # A share is no surer than one of independent rows, by Kish's effective sample size. If it
        # shows no variance at all, nothing says that a group counts for more than one row.
        units = samples if value < NO_VARIANCE else self.leverages * self.is_mean
        return Variance(value, min(degrees), max((float(h @ h) for h in units), default=0.0))

    def interval(self, group: Array, level: float = 0.05) -> Interval | None:
        """None with fewer than two groups."""
        if not self.parts:
            return interval_of(self.value, self.variance(group), self.range, level)
        # Newcombe's rule joins the parts' distances to their ends, on each side.
        ends = [
            np.subtract(part.interval(group, level) or [0, 1], part.value) for part in self.parts
        ]
        below, above = np.linalg.norm(ends, axis=0) / len(ends)
        return (
            [max(self.value - below, 0.0), min(self.value + above, 1.0)] if np.ptp(group) else None
        )


def _small_sample(h: Array) -> tuple[Array, float]:
    """Give the share of each group's variance that its residual shows, and the degrees of freedom.

    `h` holds the groups' leverages, which sum to 1. The working model is that the groups' means
    are independent and vary alike. Their residuals then have the covariance C = I + a1' + 1a',
    with a = h'h / 2 - h. The estimated variance weights their squares by D = h² / diag(C), and has
    tr(DC)² / tr(DCDC) degrees of freedom.
    """
    if np.count_nonzero(h) < 2:
        return np.ones(len(h)), 0.0
    a = h @ h / 2 - h
    shown = np.maximum(1 + 2 * a, (1 - h) ** 2).clip(1e-12)
    d, top = h**2 / shown, h.argmax()
    # The largest group's terms are summed apart, since they would cancel to rounding errors.
    rest, b = np.delete(d, top), np.delete(a, top)
    trace = rest**2 @ (1 + 4 * b) + 2 * rest.sum() * (rest @ b**2) + 2 * (rest @ b) ** 2
    trace += h[top] ** 4 + 2 * d[top] * (rest @ (b + a[top]) ** 2)
    return shown, max(float((h @ h) ** 2 / trace), 1.0)


def total(variances: list[Variance]) -> Variance:
    """Add independent variances. The degrees of freedom are Satterthwaite's."""
    values, degrees, least = np.array(variances).T
    if not degrees.all() or not values.any():
        count = degrees.sum() * degrees.all()
    else:
        count = 1 / ((values / values.sum()) ** 2 / degrees).sum()
    return Variance(float(values.sum()), float(count), float(least.sum()))


def interval_of(
    value: float, variance: Variance, kind: Range, level: float = 0.05
) -> Interval | None:
    if not variance.degrees:
        return None
    t = float(special.stdtrit(variance.degrees, 1 - level / 2))
    if kind == "share":  # Wilson's interval, at the number of rows that would give this variance.
        spread, z = max(value * (1 - value), NO_VARIANCE), special.ndtri(1 - level / 2)
        k = max(t**2 * variance.value / spread, z**2 * variance.least)
        reach = (k * spread + k**2 / 4) ** 0.5
        ends = ((value + k / 2 + sign * reach) / (1 + k) for sign in (-1, 1))
        return [float(np.clip(end, 0, 1)) for end in ends]
    centre, moved = unbounded(value, variance.value, kind)
    return bounded(centre, t * moved**0.5, kind)


def unbounded(value: float, variance: float, kind: Range) -> tuple[float, float]:
    """Move an estimate and its variance to a scale without ends: logits or logarithms."""
    if kind == "any":
        return value, variance
    if kind == "share":
        value = float(np.clip(value, 0.002, 0.998))
        return float(special.logit(value)), variance / (value * (1 - value)) ** 2
    size = max(value if kind == "positive" else 1 - value, 1e-100)
    return float(np.log(size)), variance / size**2


def bounded(centre: float, reach: float, kind: Range) -> Interval:
    """Bring an interval back from that scale."""
    ends = np.array([centre - reach, centre + reach])
    if kind == "share":
        ends = special.expit(ends)
    elif kind != "any":
        ends = np.exp(ends.clip(max=100))
    return sorted((1 - ends if kind == "below one" else ends).tolist())
