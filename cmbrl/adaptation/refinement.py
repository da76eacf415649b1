"""Learn from labels what recalibration leaves unexplained, by kernel ridge regression.

The kernel is a linear one plus a Gaussian one in random Fourier features. The fits for several
penalties are averaged by their errors when one person is left out at a time. For classes, the
regression is one Newton step on the log loss.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.step import PRIOR_ODDS, PredictedRows, Proposal, too_few_labels
from cmbrl.inputs.dataset import Array
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected, observed, row_errors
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
        if reason := too_few_labels(seen):
            return reason
        design = Design(seen.design.person, seen.label_counts)
        step = self._scaled_for(seen.inputs, design)
        errors, weight = _working_errors(seen.output, seen.y, design.weight)
        weights, changes = ridge_path(step.features(seen.inputs), errors, weight, design.index)
        gains = [_gain(seen.output, seen.output + change, seen.y, design) for change in changes]
        # Changing nothing takes its share of the average too.
        shares = special.softmax([np.log(PRIOR_ODDS), *gains])[1:]
        step = replace(step, weights=np.tensordot(shares, weights, 1))
        held_out = step(rows.labelled).output
        held_out[: len(seen.y)] = seen.output + np.tensordot(shares, changes, 1)
        evidence = float(np.logaddexp.reduce(gains) - np.log(len(gains)))
        return Proposal(step, evidence=evidence, held_out=held_out)

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        return rows.with_output(rows.output + self.features(rows.inputs) @ self.weights)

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


def _working_errors(output: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """Give the targets and the weights of the regression, as in a step of IRLS for classes."""
    p = expected(output)
    errors = observed(y, output.shape[1]) - p
    if output.shape[1] == 1:
        return errors, weight
    # A row's own variance is mixed with the mean one, since a confident row may be wrong.
    variance = 2 * (p * (1 - p)).max(1)
    mean = np.average(variance + np.square(errors).sum(1), weights=weight)
    variance = (variance + mean) / 3 + 1e-6
    return errors / variance[:, None], 2 * weight * variance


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


def _gain(before: Array, after: Array, y: Array, design: Design) -> float:
    """Compute the log-likelihood that the new outputs gain, less its standard error."""
    counts, size = design.weight, design.weight.sum()
    loss = _losses(before, y)
    gains = loss - _losses(after, y)
    total = counts @ gains
    total -= np.linalg.norm(design.totals(counts * (gains - total / size)))
    if before.shape[1] > 1:
        return float(total)
    return float(-size / 2 * np.log1p(-min(total / (counts @ loss + 1e-12), 0.999)))


def _losses(output: Array, y: Array) -> Array:
    if output.shape[1] == 1:
        return row_errors(output, y)
    return np.logaddexp.reduce(output, 1) - output[np.arange(len(y)), y]
