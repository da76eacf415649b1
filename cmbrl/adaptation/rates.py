"""Allow without labels for a changed class rate (label shift).

If only the rate has changed, the rows are a new mixture of the same classes, and the rate follows
from the predictions (Saerens et al., 2002). Where domains differ in other ways that estimate
overshoots, so the rows must first pass a test for being such a mixture.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.levels import ClassLevels
from cmbrl.adaptation.step import Batch, Proposal, too_few
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import CLIP
from cmbrl.utils.outputs import observed
from cmbrl.utils.privacy import MIN_PEOPLE

MAX_CLASSES, MAX_COLUMNS = 50, 16


def rate_shift(p: Array, usual: Array, weight: Array, prior_rows: int = 5) -> Array:
    """Estimate each class's log rate over its usual one, by EM on calibrated probabilities."""
    ratio = np.ones(len(usual))
    for _ in range(100):
        counts = ratio * (p.T @ (weight / (p @ ratio)))
        ratio, before = (counts / usual + prior_rows) / (weight.sum() + prior_rows), ratio
        if np.abs(ratio - before).max() < 1e-4:
            break
    return np.log(ratio)


@dataclass(frozen=True)
class ClassRate:
    name: ClassVar[str] = "class rate"
    effect: ClassVar[str] = "The rows are the training classes at other rates, which it follows."
    levels: ClassLevels
    columns: list[int]
    """The inputs that say most about the class."""
    means: Array
    """Of those inputs and their squares, in each class."""
    precision: Array
    counts: Array
    """The independent rows of each class."""
    shift: Array | None = None

    @classmethod
    def from_training(cls, rows: Batch) -> Self | None:
        """None unless there are a few classes, each with several people."""
        z, y, classes = rows.inputs, rows.y, rows.output.shape[1]
        if not (1 < classes <= MAX_CLASSES and z.shape[1]):
            return None
        if min(rows.design[y == k].people for k in range(classes)) < MIN_PEOPLE:
            return None
        truth = observed(y, classes)
        counts = truth.sum(0)
        between = (np.square(truth.T @ (z - z.mean(0))) / counts[:, None]).sum(0)
        columns = np.argsort(-between / (z.var(0) + 1e-9), kind="stable")[:MAX_COLUMNS].tolist()
        moments = _moments(z[:, columns])
        means = truth.T @ moments / counts[:, None]
        within = moments - means[y]
        covariance = within.T @ within / len(y) + 0.01 * np.eye(moments.shape[1])
        levels = ClassLevels.fit(rows.output, y)
        counts = truth.T @ rows.design.counts(within, rows.output)
        return cls(levels, columns, means, np.linalg.inv(covariance), counts)

    def fit(self, batch: Batch) -> Proposal | str:
        if reason := too_few(batch, needs_labels=False):
            return reason
        usual = self.counts / self.counts.sum()
        moments = _moments(batch.inputs[:, self.columns])
        weight = batch.design.counts(moments, batch.output)
        if self.levels.slope > 0.1 and (rates := self._mixture(moments, weight, usual)) is not None:
            shift = rate_shift(self.levels.probabilities(batch.output), usual, weight)
            # The inputs and the predictions must tell of the same rates.
            if 4 * np.abs(usual * np.exp(shift) - rates).max() < np.abs(rates - usual).max():
                return Proposal(replace(self, shift=shift / self.levels.slope))
        return "The rows do not show a change of the class rates alone."

    def __call__(self, batch: Batch) -> Batch:
        assert self.shift is not None
        return batch.with_output(batch.output + self.shift)

    def _mixture(self, moments: Array, weight: Array, usual: Array) -> Array | None:
        """Estimate the class rates from the inputs' moments, if other rates alone explain them."""
        gap = np.average(moments, 0, weight) - usual @ self.means
        ways = (self.means[1:] - self.means[0]).T
        change = np.linalg.pinv(ways.T @ self.precision @ ways) @ ways.T @ self.precision @ gap
        rates = usual + np.append(-change.sum(), change)
        # The rival explanation is covariate shift: the inputs have moved, and kept their spread.
        (moved, squares), centre = np.split(gap, 2), usual @ self.means[:, : len(self.columns)]
        beyond_rival = np.append(0 * moved, squares - moved * (2 * centre + moved))
        noise = 1 / weight.sum() + (rates.clip(0, 1) ** 2 / self.counts).sum()
        explained, left, rival = (
            max(part @ self.precision @ part / noise, 0)
            for part in (ways @ change, gap - ways @ change, beyond_rival)
        )
        degrees = max(len(gap) - len(change), 1)
        changed = special.chdtrc(len(change), explained) < 1e-3
        # Few rows would pass the test of the rest whatever it held, so the change must dwarf it.
        fits = special.chdtrc(degrees, left) > 0.01 and explained > 2 * max(left, degrees)
        return rates if changed and fits and left - degrees < rival - len(moved) else None


def _moments(z: Array) -> Array:
    z = z.clip(-CLIP, CLIP)
    return np.hstack([z, z**2])
