"""How large a row's error is likely to be, by which its prediction interval is scaled.

It is a gamma regression of the held-out absolute errors, with a log link and a ridge penalty, on
a linear spline of the prediction and on the model's inputs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import pooled_quantiles

KNOTS, MAX_COLUMNS, CLIP = 5, 64, 3.0
PENALTY, STEPS = 0.1, 10


@dataclass(frozen=True)
class Difficulty:
    ends: Array
    """Of the spline."""
    columns: list[int]
    weights: Array
    """The last is the intercept."""
    limits: Array
    """No row is taken to be easier or harder than nearly all training rows."""

    @classmethod
    def fit(cls, inputs: Array, output: Array, error: Array, share: Array, person: Array) -> Self:
        """`share` weights the rows."""
        share, error = share / share.sum(), error + 1e-9
        relation = np.abs((share * (error - share @ error)) @ inputs.clip(-CLIP, CLIP))
        columns = np.argsort(-relation, kind="stable")[:MAX_COLUMNS].tolist()
        ends = pooled_quantiles(output[:, 0], person, [0.02, 0.98])
        untrained = cls(ends, columns, np.empty(0), np.empty(0))
        features = untrained._features(inputs, output)
        features -= (centre := share @ features)
        weights = np.zeros(len(centre))
        inverse = np.linalg.inv((features.T * share) @ features + PENALTY * np.eye(len(centre)))
        for _ in range(STEPS):  # Fisher scoring, damped since a few errors may be huge.
            ratio = share * error / np.exp(features @ weights)
            weights += 0.7 * inverse @ ((ratio / ratio.sum()) @ features - PENALTY * weights)
        limits = pooled_quantiles(features @ weights, person, [0.01, 0.99])
        return replace(untrained, weights=np.append(weights, -centre @ weights), limits=limits)

    def __call__(self, inputs: Array, output: Array) -> Array:
        """Compute the logarithm of each row's scale, which is 0 on average."""
        found = self._features(inputs, output) @ self.weights[:-1] + self.weights[-1]
        return found.clip(*self.limits)

    def _features(self, inputs: Array, output: Array) -> Array:
        place = ((output - self.ends[0]) / (np.ptp(self.ends) + 1e-9)).clip(0, 1) * (KNOTS - 1)
        spline = 2 * (1 - np.abs(place - np.arange(KNOTS))).clip(0)
        own = inputs[:, self.columns].clip(-CLIP, CLIP) / max(len(self.columns), 1) ** 0.5
        return np.hstack([spline, own])
