"""Learn from labels what recalibration leaves unexplained, by kernel ridge regression.

The kernel is a linear one plus a Gaussian one in random Fourier features. Each label is predicted
from those of the other people, and those errors decide how much is learnt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from cmbrl.adaptation.step import ODDS, Batch, Proposal, too_few
from cmbrl.inputs.dataset import Array
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected, observed, row_errors
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import numpy_generator

N_FOURIER_FEATURES, MAX_LABELS = 128, 5_000
PENALTIES = np.logspace(2.5, -2, 10)
MAX_LEVERAGE = 0.5
"""No penalty is used at which the fit at the typical row owes more than this to its own person."""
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
        seen = batch.head(min(len(batch.y), MAX_LABELS))
        if reason := too_few(seen, needs_labels=True):
            return reason
        z, output, y = seen.inputs, seen.output, seen.y
        design = Design(seen.design.person, seen.label_counts)
        # An input in which only a few people stand out would single them out.
        shared = np.count_nonzero(design.totals(z != np.median(z, 0)), 0) >= MIN_PEOPLE
        centre = np.average(z, 0, design.weight)
        spread = np.sqrt(np.average(np.square(z - centre), 0, design.weight)) * shared
        scale = shared / np.sqrt(spread**2 + 0.1)
        scale /= max(np.linalg.norm(scale * spread), 1e-3)
        frequencies = numpy_generator(0, "refinement").normal(size=(len(scale), N_FOURIER_FEATURES))
        frequencies *= np.resize([1.0, 2.5], N_FOURIER_FEATURES)
        step = Refinement(centre * shared, 4 * spread, scale, frequencies)
        features = step._features(z)
        weights, change, evidence = _newton_step(features, output, y, design)
        # Numbers need one step. Classes take up to three, as their labels grow.
        for _ in range(
            min(round(design.weight.sum()) // 300, 2) * (output.shape[1] > 1 and evidence > 0)
        ):
            more, own, _ = _newton_step(features, output + change, y, design)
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


def _newton_step(
    features: Array, output: Array, y: Array, design: Design
) -> tuple[Array, Array, float]:
    """Take one step for each penalty, and average them by their errors on left-out people.

    Returns the weights, each row's change had its person not been seen, and the nats gained.
    """
    p, counts, size = expected(output), design.weight, design.weight.sum()
    residual = observed(y, output.shape[1]) - p
    variance = np.ones((len(y), 1))
    if output.shape[1] > 1:  # A row's own variance is damped, since a sure row may be wrong.
        variance = 2 * (p * (1 - p)).max(1, keepdims=True)
        usual = counts @ (variance[:, 0] + np.square(residual).sum(1)) / size
        variance = (variance + usual) / 3 + 1e-6
    # Scaled by that of a coin's toss, a penalty allows the same change of logits in every model.
    root = np.sqrt(counts[:, None] * variance / (0.5 if output.shape[1] > 1 else 1))
    left, singular, right = np.linalg.svd(features * root, full_matrices=False)
    target, before = root * residual / variance, _losses(output, y)
    projected, left_out = left.T @ target, _leave_one_person_out(left, design.index)
    scores: list[float] = []
    steps, held_out = [], []
    for penalty in PENALTIES:
        kept = singular**2 / (singular**2 + penalty)
        if scores and kept.sum() / size > MAX_LEVERAGE:
            break
        errors = left_out(kept, target - left @ (kept[:, None] * projected))
        held_out.append((target - errors) / root)
        gains = before - _losses(output + held_out[-1], y)
        nats = counts @ gains  # Less its standard error.
        nats -= np.linalg.norm(design.totals(counts * (gains - nats / size)))
        if output.shape[1] == 1:
            nats = -size / 2 * np.log1p(-min(nats / (counts @ before + 1e-12), 0.999))
        scores.append(nats)
        steps.append(right.T @ ((singular / (singular**2 + penalty))[:, None] * projected))
    shares = special.softmax([np.log(ODDS), *scores])[1:]
    evidence = float(np.logaddexp.reduce(scores) - np.log(len(scores)))
    return np.tensordot(shares, steps, 1), np.tensordot(shares, held_out, 1), evidence


def _leave_one_person_out(left: Array, person: Array) -> Callable[[Array, Array], Array]:
    """Make the function that turns a fit's errors into those of fits without each row's person.

    The fit's hat matrix is H = left diag(kept) left', and a person's errors e become
    (I - H)^-1 e, with that person's block of H. A QR decomposition keeps large blocks cheap.
    """
    order, sizes = person.argsort(kind="stable"), np.bincount(person)
    blocks = [order[sizes[person[order]] == size].reshape(-1, size) for size in np.unique(sizes)]
    factors = [np.linalg.qr(left[rows]) for rows in blocks]

    def left_out(kept: Array, errors: Array) -> Array:
        found = errors.copy()
        for rows, (q, r) in zip(blocks, factors, strict=True):
            own, hat = q.swapaxes(1, 2) @ errors[rows], (r * kept) @ r.swapaxes(1, 2)
            found[rows] += q @ (np.linalg.solve(np.eye(r.shape[1]) - hat, own) - own)
        return found

    return left_out
