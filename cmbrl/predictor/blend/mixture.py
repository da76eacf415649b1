"""Weigh the members' predictions and calibrate their sum, by squared error or the Brier score."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from torch import Tensor

from cmbrl.learners.base import base_rate
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.rows import Rows

MAX_SOURCES = 50
"""However many rows there are, the next domain will differ from them."""
MIN_WEIGHT = 0.05
SLOPES = [step / 20 for step in range(2, 25)]
LEVEL_SHARE, LEVEL_ROWS = 0.25, 30


@dataclass(frozen=True)
class Mixture:
    """output = slope * (the weighted mean, or for classes its logarithm) + intercept."""

    weights: list[float]
    slope: float
    intercept: list[float]
    classes: int | None

    def __call__(self, outputs: Tensor) -> Tensor:
        """Combine the members' outputs, given as (members, rows, outputs)."""
        weights = outputs.new_tensor(self.weights)[:, None, None]
        if self.classes is None:
            mean = (weights * outputs).sum(0)
        else:
            mean = (outputs.log_softmax(2) + weights.log()).logsumexp(0)
        return self.slope * mean + outputs.new_tensor(self.intercept)

    @classmethod
    def fit(
        cls,
        outputs: Tensor,
        rows: Rows,
        prior: Sequence[float],
        sources: int,
        centres: Tensor | None = None,
    ) -> Self:
        """Learn from held-out outputs.

        The weights are shrunk towards the `prior` and the slope towards 1, the less the more
        independent `sources` the rows have: left-out domains, or else groups.

        `centres` holds, for each row, the base rate that its model learnt from. Where domains
        differ in level, scaling around the base rate of all rows makes the slope too small, since
        that has seen the left-out labels. Scaling around `centres` makes it too large, to make up
        for the level. So the slope leaves 1 only as far as both agree.

        A domain counts by the square root of its rows. The next domain is more like an average
        domain than an average row, so the level moves a part of the way there.
        """
        sizes, target = rows.u.bincount()[rows.u, None], observed(rows.y, rows.classes or 1)
        weight = 1 if rows.weight is None else rows.weight[:, None]
        share, by_domain = weight * sizes**-0.5, weight / (sizes + LEVEL_ROWS)
        share, by_domain = share / share.sum(), by_domain / by_domain.sum()
        penalty = 1 / min(sources, MAX_SOURCES)
        weights = _weights((expected(outputs) - target) * share.sqrt(), prior, penalty)
        centre = base_rate(rows)
        mean = cls(weights, 1.0, [0.0], rows.classes)(outputs)
        # A mean of probabilities is too unsure, so for classes the slope may exceed 1.
        slopes = SLOPES if rows.classes else [s for s in SLOPES if s <= 1]

        def best_slope(around: Tensor) -> float:
            def error(slope: float) -> float:
                return float((share * (expected(around.lerp(mean, slope)) - target) ** 2).sum())

            scale = error(1)
            return min(slopes, key=lambda slope: error(slope) + penalty * scale * (slope - 1) ** 2)

        slope = best_slope(centre)
        if centres is not None:
            slope = statistics.median([slope, best_slope(centres), 1.0])
        true, found = ((by_domain * v).sum(0) for v in (target, expected(centre.lerp(mean, slope))))
        gap = true - found if rows.classes is None else ((true + 1e-3) / (found + 1e-3)).log()
        intercept = (1 - slope) * centre + LEVEL_SHARE * gap
        return cls(weights, slope, intercept.tolist(), rows.classes)


def _weights(errors: Tensor, prior: Sequence[float], penalty: float) -> list[float]:
    """Minimise error / the best member's error + penalty * |weights - prior|² on the simplex.

    `errors` is (members, rows, outputs).
    """
    columns, count = errors.flatten(1).T.double().numpy(), len(errors)
    least = np.square(columns).sum(0).min() + 1e-12
    apart = np.eye(count) - np.divide(prior, sum(prior))[:, None]
    # With the errors as columns, a row of ones turns non-negative least squares into the simplex's.
    system = np.vstack([np.linalg.qr(columns / least**0.5, "r"), penalty**0.5 * apart, [1] * count])
    weights = scipy.optimize.nnls(system, np.eye(len(system))[-1])[0]
    weights[weights < MIN_WEIGHT * weights.sum()] = 0
    return (weights / weights.sum()).tolist()
