"""Express a prediction as a probability for each level of the label.

The levels of a classifier are its classes, and those of a number are bins of equal frequency. So
one piece of code can add new evidence by Bayes' rule, whatever the task.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.utils.calibration import fit_line
from cmbrl.utils.outputs import normal_scores
from cmbrl.utils.privacy import pooled_quantiles

BINS, KNOTS = 24, 33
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


@dataclass(frozen=True)
class NumberLevels:
    """The probabilities of a number's bins, by a Gaussian copula of it and the prediction."""

    knots: Array
    """Evenly spaced quantiles of the prediction."""
    correlation: float
    values: Array
    """The mean of the label in each bin."""
    slope: float
    intercept: float
    """They give the label's regression on the prediction."""

    @classmethod
    def fit(cls, output: Array, y: Array, person: Array) -> Self:
        knots = pooled_quantiles(output[:, 0], person, _midpoints(KNOTS))
        scores = _normal_scores_among(knots, output)
        correlation = np.mean(scores * normal_scores(y)) / max(scores.std(), 1e-6)
        correlation = float(np.clip(correlation, 0, 0.995))
        values = pooled_quantiles(y, person, _midpoints(20 * BINS)).reshape(BINS, -1).mean(1)
        line = fit_line(output, y, WIDE_PRIOR).line
        return cls(knots, correlation, values, 1 + line.slope, float(line.intercept[0]))

    @property
    def codes(self) -> Array:
        return special.ndtri(_midpoints(BINS))[None]

    def probabilities(self, output: Array) -> Array:
        edges = special.ndtri(np.linspace(0, 1, BINS + 1))
        mean = self.correlation * _normal_scores_among(self.knots, output)[:, None]
        return np.diff(special.ndtr((edges - mean) / (1 - self.correlation**2) ** 0.5)) + 1e-9

    def of_labels(self, y: Array) -> Array:
        distance = np.abs(y[:, None] - self.values)
        nearest = np.isclose(distance, distance.min(1, keepdims=True))
        return nearest / nearest.sum(1, keepdims=True)

    def updated(self, output: Array, evidence: Array) -> Array:
        before = self.probabilities(output)
        after = special.softmax(np.log(before) + evidence, axis=1)
        return self.slope * output + self.intercept + ((after - before) @ self.values)[:, None]


def _midpoints(count: int) -> Array:
    return (np.arange(count) + 0.5) / count


def _normal_scores_among(knots: Array, output: Array) -> Array:
    """Give each prediction its normal score. Equal knots share the mean of theirs."""
    distinct, index = np.unique(knots, return_inverse=True)
    scores = np.bincount(index, special.ndtri(_midpoints(KNOTS))) / np.bincount(index)
    return np.interp(output[:, 0], distinct, scores)
