"""95% intervals by the delta method, which allow any dependence within a group of rows.

An estimate's error is about the sum of its rows' influences. Summing them by group gives its
variance, and subtracting those of two models gives the variance of their paired difference.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array

Range = Literal["share", "positive", "below one", "any"]
Interval = list[float]


@dataclass(frozen=True)
class Estimate:
    value: float
    influence: Array
    range: Range = "any"
    """The values that it can take, which its interval stays within."""
    decisive: Array | None = None
    """Marks the rows that its precision mostly rests on, such as the positives."""
    parts: tuple["Estimate", ...] = ()
    """The shares that it is the mean of. A share of few rows has a lopsided interval."""

    @classmethod
    def mean(
        cls, values: Array, kind: Range, among: Array | None = None, weight: Array | None = None
    ) -> "Estimate":
        """Weights are sampling weights: only their ratios matter, and unequal ones add variance."""
        counted = np.ones(len(values)) if weight is None else weight
        counted = counted if among is None else counted * among
        value = float((values * counted).sum() / counted.sum())
        return cls(value, (values - value) * counted / counted.sum(), kind, among)

    def __sub__(self, other: "Estimate") -> "Estimate":
        influence = self.influence - other.influence
        return Estimate(self.value - other.value, influence, "any", self.decisive)

    def variance(self, group: Array) -> tuple[float, int]:
        """Return the variance, and the number of groups that it rests on. Groups count from 0."""
        count = np.count_nonzero(np.bincount(group, self.decisive))
        sums = np.bincount(group, self.influence)
        return float(sums @ sums * count / max(count - 1, 1)), int(count)

    def interval(self, group: Array, level: float = 0.05) -> Interval | None:
        """None with fewer than two groups."""
        if not self.parts:
            return interval_of(self.value, *self.variance(group), self.range, level)
        # Newcombe's rule joins the parts' distances to their ends, on each side.
        ends = [
            np.subtract(part.interval(group, level) or [0, 1], part.value) for part in self.parts
        ]
        below, above = np.linalg.norm(ends, axis=0) / len(ends)
        return (
            [max(self.value - below, 0.0), min(self.value + above, 1.0)] if np.ptp(group) else None
        )


def interval_of(
    value: float, variance: float, groups: int, kind: Range, level: float = 0.05
) -> Interval | None:
    if groups < 2:
        return None
    t = float(special.stdtrit(groups - 1, 1 - level / 2))
    if kind == "share":  # Wilson's interval, at the number of rows that would give this variance.
        spread = value * (1 - value)
        k = t**2 * (variance / spread if min(variance, spread) > 1e-18 else 1 / groups)
        reach = (k * max(spread, 0) + k**2 / 4) ** 0.5
        ends = ((value + k / 2 + sign * reach) / (1 + k) for sign in (-1, 1))
        return [float(np.clip(end, 0, 1)) for end in ends]
    centre, variance = unbounded(value, variance, kind)
    return bounded(centre, t * variance**0.5, kind)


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
