"""Allow without labels for a changed class rate or, for numbers, a changed level.

If only the rate has changed, the rows are a new mixture of the same classes, and the rate follows
from the predictions (Saerens et al., 2002). Real domains differ in other ways too, and then that
estimate overshoots. So it is used in full only where the rows pass a test for being such a
mixture. Elsewhere the rehearsal decides what part of it is used, if any.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.check import chi2_tail
from cmbrl.utils.outputs import expected, observed

ROUNDS, PRIOR_ROWS = 100, 5
COLUMNS, CLIP = 16, 3.0
CHANGED, FITS, CLEARLY = 1e-3, 0.01, 2


def rate_shift(p: Array, usual: Array) -> Array:
    """Estimate each class's log rate over its usual one, from calibrated probabilities."""
    ratio = np.ones(len(usual))
    for _ in range(ROUNDS):
        counts = ratio * (p.T @ (1 / (p @ ratio)))
        ratio, before = (counts / usual + PRIOR_ROWS) / (len(p) + PRIOR_ROWS), ratio
        if np.abs(ratio - before).max() < 1e-4:
            break
    return np.log(ratio)


def level_shift(output: Array, usual: Array) -> Array:
    """Estimate the change to add to the outputs. `usual` is their mean prediction in training."""
    return output.mean(0) - usual if len(usual) == 1 else rate_shift(expected(output), usual)


@dataclass(frozen=True)
class Classes:
    """The first two moments, in each class, of the inputs that say most about the class."""

    columns: list[int]
    means: Array
    precision: Array
    counts: Array

    @classmethod
    def fit(cls, z: Array, y: Array, classes: int) -> Self:
        truth = observed(y, classes)
        counts = truth.sum(0).clip(min=1)
        between = (np.square(truth.T @ (z - z.mean(0))) / counts[:, None]).sum(0)
        columns = np.argsort(-between / (z.var(0) + 1e-9), kind="stable")[:COLUMNS].tolist()
        moments = _moments(z[:, columns])
        means = truth.T @ moments / counts[:, None]
        within = moments - means[y]
        covariance = within.T @ within / len(y) + 0.01 * np.eye(moments.shape[1])
        return cls(columns, means, np.linalg.inv(covariance), counts)

    def new_mixture(self, z: Array) -> bool:
        """Whether the rows differ from training as another class rate would, and no otherwise."""
        usual = self.counts / self.counts.sum()
        gap = _moments(z[:, self.columns]).mean(0) - usual @ self.means
        ways = (self.means[1:] - self.means[0]).T
        change = np.linalg.pinv(ways.T @ self.precision @ ways) @ ways.T @ self.precision @ gap
        along, rest = ways @ change, gap - ways @ change
        rates = (usual + np.append(-change.sum(), change)).clip(0, 1)
        noise = 1 / len(z) + (rates**2 / self.counts).sum()
        explained, left = (part @ self.precision @ part / noise for part in (along, rest))
        degrees = max(len(gap) - len(change), 1)
        changed = chi2_tail(explained, len(change)) < CHANGED
        # Few rows would pass the test of the rest whatever it held, so the change must dwarf it.
        clear = explained > CLEARLY * max(left, degrees)
        return bool(changed and clear and chi2_tail(left, degrees) > FITS)


def _moments(z: Array) -> Array:
    z = z.clip(-CLIP, CLIP)
    return np.hstack([z, z**2])
