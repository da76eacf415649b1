"""Recalibrate on a few labels: a new intercept and slope, shrunk toward no change.

The adapted output is output + intercept + slope * output. Both changes have Gaussian priors, whose
widths come from how much the training domains needed when each was left out.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.step import Batch, Proposal, too_few
from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import observed

PRIOR = {(0.1, 0.1): 0.6, (1, 1): 0.3, (3, 1): 0.075, (10, 3): 0.02, (30, 30): 0.005}
"""A few domains give only rough widths, so the prior mixes these multiples of them, with these
weights. The first stands for no change."""
USUAL_SPREAD = (0.4, 0.2)
"""Of the intercept and the slope, where there is no second domain to measure them."""


@dataclass(frozen=True)
class Line:
    intercept: Array
    slope: float

    def __call__(self, output: Array) -> Array:
        return (1 + self.slope) * output + self.intercept


class LineFit(NamedTuple):
    line: Line
    variances: Array
    """Of the estimates: the intercepts' mean, and the slope's."""
    evidence: float
    """The log-probability of the labels under the prior, by Laplace's approximation."""


def fit_line(
    output: Array,
    y: Array,
    spread: Array,
    centre: Array | None = None,
    tolerance: float = 1e-3,
    weight: Array | None = None,
) -> LineFit:
    """Find the most probable line, given the priors' standard deviations.

    The slope turns about `centre`, the typical output, so that the two priors are independent.
    `weight` says how many independent rows each counts as.
    """
    width, truth = output.shape[1], observed(y, output.shape[1])
    centre = output.mean(0) if centre is None else centre
    centred, w = output - centre, np.ones((len(y), 1)) if weight is None else weight[:, None]
    prior = np.append(np.full(width, spread[0]), spread[1]) ** -2.0
    noise = _noise(centred[:, 0], y - output[:, 0], w[:, 0]) if width == 1 else 1.0

    def loss(theta: Array) -> tuple[float, Array]:
        """Also returns the expected labels."""
        moved, penalty = output + theta[:-1] + theta[-1] * centred, prior @ theta**2 / 2
        if width == 1:
            return float((w * np.square(moved - truth)).sum() / (2 * noise) + penalty), moved
        moved -= np.logaddexp.reduce(moved, 1, keepdims=True)
        return float(penalty - np.vdot(moved, w * truth)), np.exp(moved)

    theta = np.zeros(width + 1)
    current, p = loss(theta)
    for _ in range(30):
        errors = w * (p - truth)
        gradient = np.append(errors.sum(0), np.vdot(errors, centred)) / noise
        curvature = _curvature(p, centred, w) / noise + np.diag(prior)
        step = np.linalg.solve(curvature, gradient + prior * theta)
        while (tried := loss(theta - step))[0] > current + 1e-9:
            step = step / 2
        theta, gain, (current, p) = theta - step, current - tried[0], tried
        if gain < tolerance or width == 1:
            break
    covariance = np.linalg.inv(curvature)
    own = np.eye(width) - (width > 1) / width  # A constant added to all logits changes nothing.
    variances = np.array([np.trace(own @ covariance[:-1, :-1]) / width, covariance[-1, -1]])
    volume = np.log(prior).sum() - np.linalg.slogdet(curvature)[1] - w.sum() * np.log(noise)
    evidence = volume / 2 - current
    return LineFit(Line(theta[:-1] - theta[-1] * centre, float(theta[-1])), variances, evidence)


def _noise(x: Array, residual: Array, w: Array) -> float:
    """Estimate the variance about the best line. Three rows of the present error steady it."""
    root = np.sqrt(w)
    design, residual = np.column_stack([root, root * x]), root * residual
    left = residual - design @ np.linalg.lstsq(design, residual)[0]
    return float((left @ left + 3 * (residual @ residual) / w.sum()) / (w.sum() + 1) + 1e-9)


def _curvature(p: Array, centred: Array, w: Array) -> Array:
    if p.shape[1] == 1:
        by_intercept, weighted = w.sum(keepdims=True), w * centred
    else:
        by_intercept = np.diag((w * p).sum(0)) - (w * p).T @ p
        weighted = w * p * (centred - (p * centred).sum(1, keepdims=True))
    found = np.empty((p.shape[1] + 1,) * 2)
    found[:-1, :-1], found[-1, -1] = by_intercept, np.vdot(weighted, centred)
    found[-1, :-1] = found[:-1, -1] = weighted.sum(0)
    return found


@dataclass(frozen=True)
class Recalibration:
    name: ClassVar[str] = "recalibration"
    effect: ClassVar[str] = "The predictions get a new intercept and slope."
    spread: Array = field(default_factory=lambda: np.array(USUAL_SPREAD))
    """The prior's widths."""
    centre: Array | None = None
    """The mean output in training."""
    line: Line | None = None

    @classmethod
    def from_training(cls, domains: list[Batch], left_out: bool) -> Self:
        """Set the widths from what each labelled domain needs, less what chance adds.

        Outputs of a model that had seen the domain understate that, so they get a floor.
        """
        usual = np.array(USUAL_SPREAD)
        if not domains:
            return cls()
        centre, changes = np.concatenate([own.output for own in domains]).mean(0), []
        for own in domains:
            line, variances, _ = fit_line(
                own.output, own.y, 4 * usual, centre, weight=own.label_counts
            )
            at_centre = line.intercept + line.slope * centre
            changes.append(np.array([np.mean(at_centre**2), line.slope**2]) - variances)
        spread = np.sqrt(np.mean(changes, 0).clip(0) + 0.05**2) if len(domains) > 1 else usual
        return cls(spread if left_out else np.maximum(spread, usual / 2), centre)

    def _fits(self, batch: Batch, counts: Array) -> tuple[list[Line], Array]:
        """Fit a line for each part of the prior, with its joint log-probability with the labels."""
        output = batch.output[: len(batch.y)]
        fits = [
            fit_line(output, batch.y, self.spread * widths, self.centre, weight=counts)
            for widths in PRIOR
        ]
        joint = np.log(list(PRIOR.values())) + [fit.evidence for fit in fits]
        return [fit.line for fit in fits], joint

    def log_likelihood(self, batch: Batch, counts: Array) -> float:
        """Score the outputs by predicting each label after recalibrating on those before it."""
        return float(np.logaddexp.reduce(self._fits(batch, counts)[1]))

    def fit(self, batch: Batch) -> Proposal | str:
        """Average the lines, each by how well it explains the labels."""
        if reason := too_few(batch, needs_labels=True):
            return reason
        lines, joint = self._fits(batch, batch.label_counts)
        weights, unchanged = special.softmax(joint), next(iter(PRIOR.values()))
        intercept = weights @ np.stack([line.intercept for line in lines])
        line = Line(intercept, float(weights @ [line.slope for line in lines]))
        evidence = np.logaddexp.reduce(joint[1:]) - joint[0] + special.logit(unchanged)
        return Proposal(replace(self, line=line), evidence=float(evidence))

    def __call__(self, batch: Batch) -> Batch:
        assert self.line is not None
        return batch.with_output(self.line(batch.output))
