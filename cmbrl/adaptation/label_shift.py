"""Follow a changed class rate without labels (label shift).

If only the rates have changed, the new rows are another mixture of the same classes, and EM finds
the rates from the predictions (Saerens et al., 2002). Under any other shift that estimate
overshoots, so the inputs must first pass a test for being that mixture.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.step import SIGNIFICANCE, PredictedRows, Proposal, log_likelihood_ratio
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import CLIP
from cmbrl.utils.calibration import fit_line
from cmbrl.utils.outputs import observed
from cmbrl.utils.privacy import MIN_PEOPLE

MAX_COLUMNS = 16
WIDE_PRIOR = np.full(2, 3.0)


@dataclass(frozen=True)
class ClassLevels:
    """Calibrated class probabilities: softmax(slope * logits + intercept)."""

    slope: float
    intercept: Array

    @classmethod
    def fit(cls, output: Array, y: Array) -> Self:
        line = fit_line(output, y, WIDE_PRIOR).line
        return cls(1 + line.slope, line.intercept)

    @property
    def codes(self) -> Array:
        """The matrix that turns a score for each output into one for each level."""
        return np.eye(len(self.intercept))

    def probabilities(self, output: Array) -> Array:
        return special.softmax(self.slope * output + self.intercept, axis=1)

    def of_labels(self, y: Array) -> Array:
        """Give the probabilities of the levels for rows whose label is known."""
        return self.codes[y]

    def updated(self, output: Array, evidence: Array) -> Array:
        """Compute the outputs, given each level's log-likelihood ratio."""
        return self.slope * output + self.intercept + evidence


def rate_shift(p: Array, usual: Array, weight: Array, prior_rows: int = 5) -> Array:
    """Estimate each class's log rate over its usual one, by EM on calibrated probabilities."""
    ratio = np.ones(len(usual))
    for _ in range(100):
        counts = ratio * (p.T @ (weight / (p @ ratio)))
        ratio = (counts / usual + prior_rows) / (weight.sum() + prior_rows)
    return np.log(ratio)


@dataclass(frozen=True)
class LabelShift:
    """The step that adds to the logits the change of the classes' log rates."""

    name: ClassVar[str] = "class rate"
    effect: ClassVar[str] = "The rows are the training classes at other rates, which it follows."
    levels: ClassLevels
    columns: list[int]
    """The inputs that say most about the class."""
    means: Array
    """Of those inputs and their squares, in each class."""
    precision: Array
    """The inverse of their covariance within a class."""
    counts: Array
    """The independent training rows of each class."""
    shift: Array | None = None

    @classmethod
    def from_training(cls, rows: PredictedRows) -> Self | None:
        """Summarise the classes. None for numbers, or if a class has too few people."""
        z, y, classes = rows.inputs, rows.y, rows.output.shape[1]
        if classes == 1 or not z.shape[1]:
            return None
        if min(rows.design[y == k].people for k in range(classes)) < MIN_PEOPLE:
            return None
        truth = observed(y, classes)
        sizes = truth.sum(0)[:, None]
        between = (np.square(truth.T @ (z - z.mean(0))) / sizes).sum(0)
        columns = np.argsort(-between / (z.var(0) + 1e-9), kind="stable")[:MAX_COLUMNS].tolist()
        moments = _moments(z[:, columns])
        means = truth.T @ moments / sizes
        within = moments - means[y]
        covariance = within.T @ within / len(y) + 0.01 * np.eye(moments.shape[1])
        counts = truth.T @ rows.design.counts(within, rows.output)
        levels = ClassLevels.fit(rows.output, y)
        return cls(levels, columns, means, np.linalg.inv(covariance), counts)

    def fit(self, rows: PredictedRows) -> Proposal | str:
        if reason := rows.too_few_rows():
            return reason
        usual = self.counts / self.counts.sum()
        moments = _moments(rows.inputs[:, self.columns])
        weight = rows.design.counts(moments, rows.output)
        shift = rate_shift(self.levels.probabilities(rows.output), usual, weight)
        if self.levels.slope <= 0 or not self._is_mixture(moments, weight, usual * np.exp(shift)):
            return "The rows do not show a change of the class rates alone."
        step = replace(self, shift=shift / self.levels.slope)
        return Proposal(step, step(rows), log_likelihood_ratio(step(rows), rows))

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        assert self.shift is not None
        return replace(rows, output=rows.output + self.shift)

    def _is_mixture(self, moments: Array, weight: Array, rates: Array) -> bool:
        """Test whether the classes at these rates explain the inputs' moments.

        Each explanation gets a chi-squared statistic of what it leaves. Label shift must fit, and
        beat two rivals: no change, and covariate shift, in which the inputs only move.
        """
        mean = np.average(moments, 0, weight)
        variance = 1 / weight.sum() + (rates**2 / self.counts).sum()

        def misfit(predicted: Array) -> float:
            return float((mean - predicted) @ self.precision @ (mean - predicted) / variance)

        unchanged = self.counts @ self.means / self.counts.sum()
        centre, squares = np.split(unchanged, 2)
        moved = mean[: len(centre)]
        covariate_shift = misfit(np.append(moved, squares + moved**2 - centre**2))
        label_shift = misfit(rates @ self.means)
        degrees = max(len(mean) - len(rates) + 1, 1)
        fits = special.chdtrc(degrees, label_shift) > SIGNIFICANCE
        # Few rows fit any explanation, so the change must also be far larger than what is left.
        explained = misfit(unchanged) - label_shift
        changed = explained > max(2 * degrees, special.chdtri(len(rates) - 1, SIGNIFICANCE / 10))
        return bool(fits and changed and label_shift - degrees < covariate_shift - len(centre))


def _moments(z: Array) -> Array:
    z = z.clip(-CLIP, CLIP)
    return np.hstack([z, z**2])
