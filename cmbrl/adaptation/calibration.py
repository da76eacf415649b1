"""Recalibrate on a few labels: a new intercept and slope, shrunk toward no change.

The adapted output is output + intercept + slope * output. Both changes have Gaussian priors, whose
widths come from how much the training domains needed when each was left out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import expected, observed

NEWTON_STEPS = 30
WIDTHS = np.array([(0.1, 0.1), (1, 1), (3, 1), (10, 1), (30, 30)])
WIDTH_WEIGHTS = (0.6, 0.3, 0.075, 0.02, 0.005)
"""A few domains give only a rough width, so the prior is a mixture of these multiples of it."""
LEAST_SPREAD = np.array([0.05, 0.04])
USUAL_SPREAD = np.array([0.4, 0.2])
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
    output: Array, y: Array, spread: Array, centre: Array | None = None, tolerance: float = 1e-3
) -> LineFit:
    """Find the most probable line, given the priors' standard deviations.

    The slope turns about `centre`, the typical output, so that the two priors are independent.
    """
    width, truth = output.shape[1], observed(y, output.shape[1])
    centre = output.mean(0) if centre is None else centre
    centred = output - centre
    prior = np.append(np.full(width, spread[0]), spread[1]) ** -2.0
    noise = _noise(centred[:, 0], y - output[:, 0]) if width == 1 else 1.0

    def loss(theta: Array) -> float:
        moved = output + theta[:-1] + theta[-1] * centred
        fit = np.square(moved - truth).sum() / (2 * noise)
        if width > 1:
            fit = -(special.log_softmax(moved, axis=1) * truth).sum()
        return float(fit + prior @ theta**2 / 2)

    theta, current = np.zeros(width + 1), np.inf
    for _ in range(NEWTON_STEPS):
        p = expected(output + theta[:-1] + theta[-1] * centred)
        gradient = np.append((p - truth).sum(0), ((p - truth) * centred).sum()) / noise
        curvature = _curvature(p, centred) / noise + np.diag(prior)
        step = np.linalg.solve(curvature, gradient + prior * theta)
        while (tried := loss(theta - step)) > current + 1e-9:
            step = step / 2
        theta, gain, current = theta - step, current - tried, tried
        if gain < tolerance or width == 1:
            break
    covariance = np.linalg.inv(curvature)
    own = np.eye(width) - (width > 1) / width  # A constant added to all logits changes nothing.
    variances = np.array([np.trace(own @ covariance[:-1, :-1]) / width, covariance[-1, -1]])
    evidence = -current + (np.log(prior).sum() - np.linalg.slogdet(curvature)[1]) / 2
    return LineFit(Line(theta[:-1] - theta[-1] * centre, float(theta[-1])), variances, evidence)


def _noise(x: Array, residual: Array) -> float:
    """Estimate the variance about the best line. Three rows of the present error steady it."""
    design = np.column_stack([np.ones(len(x)), x])
    left = residual - design @ np.linalg.lstsq(design, residual)[0]
    return float((left @ left + 3 * np.mean(residual**2)) / (len(x) + 1) + 1e-9)


def _curvature(p: Array, centred: Array) -> Array:
    if p.shape[1] == 1:
        by_intercept, weighted = np.array([[float(len(p))]]), centred
    else:
        by_intercept = np.diag(p.sum(0)) - p.T @ p
        weighted = p * (centred - (p * centred).sum(1, keepdims=True))
    shared = weighted.sum(0)
    return np.block([[by_intercept, shared[:, None]], [shared, (weighted * centred).sum()]])


def needed_change(output: Array, y: Array, centre: Array) -> Array:
    """Estimate the squared intercept and slope that one domain needs, less what chance adds."""
    line, variances, _ = fit_line(output, y, 4 * USUAL_SPREAD, centre)
    at_centre = line.intercept + line.slope * centre
    return np.array([np.mean(at_centre**2), line.slope**2]) - variances


def spread_of(changes: list[Array]) -> Array:
    """Set the priors' widths from the `needed_change` of some domains."""
    if not changes:
        return USUAL_SPREAD
    return np.sqrt(np.mean(changes, 0).clip(0) + LEAST_SPREAD**2)


def recalibrate(output: Array, y: Array, spread: Array, centre: Array) -> tuple[Line, float]:
    """Average the lines of the prior's parts, each by how well it explains the labels.

    Also returns the weight of all the parts but the first, which stands for no change.
    """
    fits = [fit_line(output, y, widths * spread, centre) for widths in WIDTHS]
    weights = special.softmax(np.log(WIDTH_WEIGHTS) + [fit.evidence for fit in fits])
    intercept = weights @ np.stack([fit.line.intercept for fit in fits])
    return Line(intercept, float(weights @ [fit.line.slope for fit in fits])), 1 - weights[0]
