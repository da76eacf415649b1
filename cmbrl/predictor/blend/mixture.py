"""Weigh the members' predictions and calibrate their sum, by squared error or the Brier score."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from cmbrl.learners.protocol import base_rate
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.rows import Rows

SHARPNESS = 4
"""Half of the weight is dealt in proportion to a member's own error to the power of minus this."""
MIN_WEIGHT = 0.05
SLOPES = torch.linspace(0.1, 1.2, 23).tolist()
LEVEL_SHARE, LEVEL_ROWS = 0.5, 30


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
    def fit(cls, outputs: Tensor, rows: Rows) -> Self:
        """Learn from held-out outputs, to which the rows' offset is added.

        A domain counts by the square root of its rows. The next domain is more like an average
        domain than an average row, so the level moves half of the way there.
        """
        sizes, target = rows.u.bincount()[rows.u, None], observed(rows.y, rows.classes or 1)
        offset, weight = rows.offset, 1 if rows.weight is None else rows.weight[:, None]
        share, by_domain = weight * sizes**-0.5, weight / (sizes + LEVEL_ROWS)
        share, by_domain = share / share.sum(), by_domain / by_domain.sum()

        def predicted(output: Tensor) -> Tensor:
            return expected(output if offset is None else output + offset)

        weights = _weights((predicted(outputs) - target) * share.sqrt(), hedged=offset is None)
        centre = base_rate(rows) * (offset is None)
        mean = cls(weights, 1.0, [0.0], rows.classes)(outputs) - centre

        def error(slope: float) -> float:
            return float((share * (predicted(centre + slope * mean) - target) ** 2).sum())

        slope = min(SLOPES, key=error)
        true, found = ((by_domain * v).sum(0) for v in (target, predicted(centre + slope * mean)))
        gap = true - found if rows.classes is None else ((true + 1e-3) / (found + 1e-3)).log()
        intercept = (1 - slope) * centre + LEVEL_SHARE * gap
        return cls(weights, slope, intercept.tolist(), rows.classes)


def _weights(errors: Tensor, hedged: bool) -> list[float]:
    """Find the best weights. Hedging averages them with ones that follow each member's own error.

    A few domains are little evidence, and the best weights alone would stake all on one member.
    Beside an offset, though, even a poor member has nearly the error of the best.
    `errors` is (members, rows, outputs).
    """
    columns = errors.flatten(1).T.double().numpy()
    own = np.square(columns).sum(0) + 1e-12
    # With the errors as columns, a row of ones turns non-negative least squares into the simplex's.
    system = np.vstack([np.linalg.qr(columns / own.mean() ** 0.5, "r"), np.ones(len(own))])
    best = scipy.optimize.nnls(system, np.eye(len(system))[-1])[0]
    alone = (own.min() / own) ** SHARPNESS
    weights = (best / best.sum() + hedged * alone / alone.sum()) / (1 + hedged)
    weights[weights < MIN_WEIGHT] = 0
    return (weights / weights.sum()).tolist()
