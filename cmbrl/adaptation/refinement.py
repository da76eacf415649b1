"""Learn from labels what recalibration leaves unexplained, by kernel ridge regression.

The kernel is a linear one plus a Gaussian one in random features, so the result holds no row.
Each label is predicted from the others, and those errors decide how much is learnt.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import expected, observed, row_errors

WAVES = 128
PENALTIES = np.logspace(2.5, -2, 10)
NO_CHANGE_ODDS = 30.0
"""The prior odds that nothing is to be learnt, against any one penalty."""
DOUBT = 1.5
"""A gain counts less by this many of its standard errors."""
ROWS_PER_ROUND, MOST_ROUNDS = 300, 3
"""Classes take a Newton step in each round. Numbers need only one."""
REACH = 4.0
"""Standard deviations of the labelled rows. Nothing is extrapolated beyond."""


@dataclass(frozen=True)
class Refinement:
    centre: Array
    reach: Array
    scale: Array
    frequencies: Array
    weights: Array

    def features(self, z: Array) -> Array:
        x = (z - self.centre).clip(-self.reach, self.reach) * self.scale
        angles = x @ self.frequencies
        waves = np.hstack([np.cos(angles), np.sin(angles)]) / WAVES**0.5
        return np.hstack([x, waves, np.ones((len(z), 1))])

    def __call__(self, z: Array) -> Array:
        """Compute what is added to the outputs."""
        return self.features(z) @ self.weights


class Refined(NamedTuple):
    refinement: Refinement
    belief: float
    """The weight that the labels give to there being something to learn, from 0 to 1."""
    held_out: Array
    """What it would add to each labelled row, had it not seen that row's label."""


def fit_refinement(z: Array, output: Array, y: Array, rng: np.random.Generator) -> Refined:
    spread = z.std(0)
    scale = 1 / np.sqrt(spread**2 + 0.1)
    scale /= max(np.linalg.norm(scale * spread), 1e-3)
    frequencies = rng.normal(size=(z.shape[1], WAVES)) * np.resize([1.0, 2.5], WAVES)
    blank = Refinement(z.mean(0), REACH * spread, scale, frequencies, np.zeros(1))
    features = blank.features(z)
    weights, held_out, belief = _step(features, output, y)
    more = min(len(y) // ROWS_PER_ROUND, MOST_ROUNDS - 1) * (output.shape[1] > 1 and belief > 0.5)
    for _ in range(more):
        step, own, _ = _step(features, output + held_out, y)
        weights, held_out = weights + step, held_out + own
    return Refined(replace(blank, weights=weights), belief, held_out)


def _losses(output: Array, y: Array) -> Array:
    if output.shape[1] == 1:
        return row_errors(output, y)
    return -special.log_softmax(output, axis=1)[np.arange(len(y)), y]


def _step(features: Array, output: Array, y: Array) -> tuple[Array, Array, float]:
    """Take one Newton step for each penalty, and average them by their leave-one-out errors."""
    p = expected(output)
    residual = observed(y, output.shape[1]) - p
    variance = np.ones((len(y), 1))
    if output.shape[1] > 1:  # A row's own variance is damped, since a sure row may be wrong.
        variance = 2 * (p * (1 - p)).max(1, keepdims=True)
        variance = (variance + variance.mean() + np.square(residual).sum(1).mean()) / 3 + 1e-6
    root, target = np.sqrt(variance / variance.mean()), residual / variance
    left, singular, right = np.linalg.svd(features * root, full_matrices=False)
    projected, before, squares = left.T @ (target * root), _losses(output, y), left**2
    scores, steps, held_out = [], [], []
    for penalty in PENALTIES:
        kept = singular**2 / (singular**2 + penalty)
        fitted, leverage = left @ (kept[:, None] * projected) / root, (squares @ kept)[:, None]
        held_out.append((fitted - leverage * target) / (1 - leverage))
        gains = before - _losses(output + held_out[-1], y)
        nats = gains.sum() - DOUBT * np.linalg.norm(gains - gains.mean())
        if output.shape[1] == 1:
            nats = -len(y) / 2 * np.log1p(-min(nats / (before.sum() + 1e-12), 0.999))
        scores.append(nats)
        steps.append(right.T @ ((singular / (singular**2 + penalty))[:, None] * projected))
    shares = special.softmax([np.log(NO_CHANGE_ODDS), *scores])[1:]
    return np.tensordot(shares, steps, 1), np.tensordot(shares, held_out, 1), float(shares.sum())
