"""Learn from labels what recalibration leaves unexplained, by kernel ridge regression.

The kernel is a linear one plus a Gaussian one in random Fourier features. The fits for several
penalties are averaged by their errors when one person is left out at a time. For classes, the
regression is one Newton step on the log loss, with the same curvature for all rows.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.step import PRIOR_ODDS, PredictedRows, Proposal
from cmbrl.inputs.dataset import Array
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import numpy_generator

FREQUENCIES, MAX_LABELS = 128, 5_000
PENALTIES = np.logspace(2.5, -2, 10)
_unset = partial(field, default_factory=partial(np.empty, 0))


@dataclass(frozen=True)
class Refinement:
    """The step that adds to the outputs a regression of their errors on the inputs."""

    name: ClassVar[str] = "refinement"
    effect: ClassVar[str] = "It learns the part of the remaining errors that the inputs explain."
    centre: Array = _unset()
    reach: Array = _unset()
    """Inputs are clipped at this distance from the centre, so that nothing is extrapolated."""
    scale: Array = _unset()
    frequencies: Array = _unset()
    weights: Array = _unset()

    def fit(self, rows: PredictedRows) -> Proposal | str:
        seen = rows.head(min(len(rows.y), MAX_LABELS))
        if reason := seen.too_few_labels():
            return reason
        design = Design(seen.design.person, seen.label_counts)
        step = self._scaled_for(seen.inputs, design)
        p, weight = expected(seen.output), design.weight
        errors = observed(seen.y, p.shape[1]) - p
        if p.shape[1] > 1:
            # The curvature is averaged with the errors' variance, since the model may be too sure.
            curvature = (p * (1 - p)).max(1) + np.square(errors).sum(1) / 2
            variance = np.average(curvature, weights=weight) + 1e-6
            errors, weight = errors / variance, 2 * variance * weight
        weights, changes = ridge_path(step.features(seen.inputs), errors, weight, design.index)
        gains = [_gain(seen, change, design) for change in changes]
        # Changing nothing takes its share of the average too.
        shares = special.softmax([np.log(PRIOR_ODDS), *gains])[1:]
        step = replace(step, weights=np.tensordot(shares, weights, 1))
        after = step(rows)
        after.output[: len(seen.y)] = seen.output + np.tensordot(shares, changes, 1)
        return Proposal(step, after, special.logsumexp(gains) - np.log(len(gains)))

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        return replace(rows, output=rows.output + self.features(rows.inputs) @ self.weights)

    def features(self, z: Array) -> Array:
        x = (z - self.centre).clip(-self.reach, self.reach) * self.scale
        angles = x @ self.frequencies
        waves = np.hstack([np.cos(angles), np.sin(angles)]) / FREQUENCIES**0.5
        return np.hstack([x, waves, np.ones((len(z), 1))])

    @classmethod
    def _scaled_for(cls, z: Array, design: Design) -> Self:
        """Scale the inputs to a total variance of 1, and draw frequencies for two bandwidths."""
        # An input in which only a few people stand out would single them out, so it is not used.
        shared = np.count_nonzero(design.totals(z != np.median(z, 0)), 0) >= MIN_PEOPLE
        centre = np.average(z, 0, design.weight)
        sd = np.sqrt(np.average(np.square(z - centre), 0, design.weight)) * shared
        scale = shared / np.sqrt(sd**2 + 0.1)
        scale /= max(np.linalg.norm(scale * sd), 1e-3)
        frequencies = numpy_generator(0, "refinement").normal(size=(len(scale), FREQUENCIES))
        return cls(centre * shared, 4 * sd, scale, frequencies * np.resize([1, 2.5], FREQUENCIES))


def ridge_path(x: Array, y: Array, weight: Array, person: Array) -> tuple[Array, Array]:
    """Give for each penalty the slopes, and each row's prediction from a fit without its person.

    This is `RidgeCV`'s closed form, for people in place of rows. With the hat matrix
    H = U diag(kept) U', leaving a person out turns their errors e into (I - H)^-1 e, with their
    block of H. People with equally many rows are solved together, and QR keeps large blocks cheap.
    """
    root = np.sqrt(weight)[:, None]
    u, singular, v = np.linalg.svd(root * x, full_matrices=False)
    projected = u.T @ (root * y)
    factors = singular / (singular**2 + PENALTIES[:, None])
    kept = singular * factors
    errors = root * y - u @ (kept[:, :, None] * projected)
    order, sizes = person.argsort(kind="stable"), np.bincount(person)
    for size in np.unique(sizes):
        rows = order[sizes[person[order]] == size].reshape(-1, size)
        q, r = np.linalg.qr(u[rows])
        for own, shares in zip(errors, kept, strict=True):
            hat, inside = (r * shares) @ r.mT, q.mT @ own[rows]
            own[rows] += q @ (np.linalg.solve(np.eye(r.shape[1]) - hat, inside) - inside)
    return v.T @ (factors[:, :, None] * projected), y - errors / root


def _gain(rows: PredictedRows, change: Array, design: Design) -> float:
    """Compute the log-likelihood that a change of the outputs gains, less its standard error."""
    both, counts = np.stack([rows.output, rows.output + change]), design.weight
    if change.shape[1] > 1:
        log_likelihood = special.log_softmax(both, 2)[:, np.arange(len(rows.y)), rows.y]
    else:  # That of Gaussian errors, whose variance lies between those before and after.
        squares = np.square(both[..., 0] - rows.y)
        log_likelihood = -squares / (np.average(squares, 1, counts).sum() + 1e-12)
    gains = log_likelihood[1] - log_likelihood[0]
    deviations = counts * (gains - np.average(gains, weights=counts))
    return float(counts @ gains - np.linalg.norm(design.totals(deviations)))
