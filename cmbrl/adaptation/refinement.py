"""Learn from labels what recalibration leaves unexplained, by kernel ridge regression.

The kernel is a linear one plus a Gaussian one in random Fourier features. Each label is predicted
from the others, and those errors decide how much is learnt.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from cmbrl.adaptation.step import ODDS, Batch, Proposal, too_few
from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import expected, observed, row_errors
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import numpy_generator

N_FOURIER_FEATURES, MAX_LABELS = 128, 5_000
PENALTIES = np.logspace(2.5, -2, 10)
MAX_LEVERAGE = 0.5
"""No penalty is used at which the fit at the typical row owes more than this to its own label."""
_unset = partial(field, default_factory=partial(np.empty, 0))


@dataclass(frozen=True)
class Refinement:
    name: ClassVar[str] = "refinement"
    effect: ClassVar[str] = "It learns the part of the remaining errors that the inputs explain."
    centre: Array = _unset()
    reach: Array = _unset()
    """Nothing is extrapolated further from the centre."""
    scale: Array = _unset()
    frequencies: Array = _unset()
    weights: Array = _unset()

    def fit(self, batch: Batch) -> Proposal | str:
        if reason := too_few(batch, needs_labels=True):
            return reason
        seen = batch.head(min(len(batch.y), MAX_LABELS))
        z, output, y = seen.inputs, seen.output, seen.y
        # An input in which only a few labelled rows stand out would single them out.
        shared = (z != np.median(z, 0)).sum(0) >= MIN_PEOPLE
        spread = z.std(0) * shared
        scale = shared / np.sqrt(spread**2 + 0.1)
        scale /= max(np.linalg.norm(scale * spread), 1e-3)
        frequencies = numpy_generator(0, "refinement").normal(size=(len(scale), N_FOURIER_FEATURES))
        frequencies *= np.resize([1.0, 2.5], N_FOURIER_FEATURES)
        step = Refinement(z.mean(0) * shared, 4 * spread, scale, frequencies)
        features = step._features(z)
        weights, change, evidence = _newton_step(features, output, y)
        # Numbers need one step. Classes take up to three, as their labels grow.
        for _ in range(min(len(y) // 300, 2) * (output.shape[1] > 1 and evidence > 0)):
            more, own, _ = _newton_step(features, output + change, y)
            weights, change = weights + more, change + own
        step = replace(step, weights=weights)
        held_out = step(batch.labelled).output
        held_out[: len(y)] = output + change
        return Proposal(step, evidence=evidence, held_out=held_out)

    def __call__(self, batch: Batch) -> Batch:
        return batch.with_output(batch.output + self._features(batch.inputs) @ self.weights)

    def _features(self, z: Array) -> Array:
        x = (z - self.centre).clip(-self.reach, self.reach) * self.scale
        angles = x @ self.frequencies
        waves = np.hstack([np.cos(angles), np.sin(angles)]) / N_FOURIER_FEATURES**0.5
        return np.hstack([x, waves, np.ones((len(z), 1))])


def _losses(output: Array, y: Array) -> Array:
    if output.shape[1] == 1:
        return row_errors(output, y)
    return np.logaddexp.reduce(output, 1) - output[np.arange(len(y)), y]


def _newton_step(features: Array, output: Array, y: Array) -> tuple[Array, Array, float]:
    """Take one step for each penalty, and average them by their leave-one-out errors.

    Returns the weights, each row's change had its label not been seen, and the nats gained.
    """
    p = expected(output)
    residual = observed(y, output.shape[1]) - p
    variance = np.ones((len(y), 1))
    if output.shape[1] > 1:  # A row's own variance is damped, since a sure row may be wrong.
        variance = 2 * (p * (1 - p)).max(1, keepdims=True)
        variance = (variance + variance.mean() + np.square(residual).sum(1).mean()) / 3 + 1e-6
    # Scaled by that of a coin's toss, a penalty allows the same change of logits in every model.
    root, target = np.sqrt(variance / (0.5 if output.shape[1] > 1 else 1)), residual / variance
    left, singular, right = np.linalg.svd(features * root, full_matrices=False)
    projected, before, squares = left.T @ (target * root), _losses(output, y), left**2
    scores: list[float] = []
    steps, held_out = [], []
    for penalty in PENALTIES:
        kept = singular**2 / (singular**2 + penalty)
        fitted, leverage = left @ (kept[:, None] * projected) / root, (squares @ kept)[:, None]
        if scores and leverage.mean() > MAX_LEVERAGE:
            break
        held_out.append((fitted - leverage * target) / (1 - leverage))
        gains = before - _losses(output + held_out[-1], y)
        nats = gains.sum() - np.linalg.norm(gains - gains.mean())  # Less its standard error.
        if output.shape[1] == 1:
            nats = -len(y) / 2 * np.log1p(-min(nats / (before.sum() + 1e-12), 0.999))
        scores.append(nats)
        steps.append(right.T @ ((singular / (singular**2 + penalty))[:, None] * projected))
    shares = special.softmax([np.log(ODDS), *scores])[1:]
    evidence = float(np.logaddexp.reduce(scores) - np.log(len(scores)))
    return np.tensordot(shares, steps, 1), np.tensordot(shares, held_out, 1), evidence
