"""Regress the label on a model's outputs, which gives the calibration intercept and slope.

For classes this is a multinomial regression on the logits, with an intercept for each class and one
slope. For a number it is a linear regression.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmbrl.utils.outputs import expected, observed

Array = NDArray[Any]
FLAT_PRIOR = np.full(2, 1e3)


@dataclass(frozen=True)
class Line:
    """A change of the outputs. With an intercept and a slope of 0 they stay as they are."""

    intercept: Array
    slope: float

    def __call__(self, output: Array) -> Array:
        return (1 + self.slope) * output + self.intercept


class LineFit(NamedTuple):
    line: Line
    covariance: Array
    """Of the intercepts at the centre, followed by the slope."""
    log_evidence: float
    """The log-probability of the labels under the prior, by Laplace's approximation."""


class CalibrationSlope(NamedTuple):
    value: float
    """1 is right, and less means that the model is too sure."""
    influence: Array
    """Each row's part in the estimate's error. Sum them by person for a sandwich variance."""
    information: Array
    """Each row's part in the Fisher information about the slope."""


def calibration_slope(output: Array, y: Array, weight: Array) -> CalibrationSlope | None:
    """Estimate the slope. None if the outputs are constant, or separate the classes perfectly.

    >>> output = np.array([[0.0], [1.0], [2.0], [3.0]])
    >>> round(calibration_slope(output, np.array([0, 2.0, 4, 6]), np.ones(4)).value, 3)
    2.0
    """
    has_classes = output.shape[1] > 1
    if has_classes:
        present, y = np.unique(y, return_inverse=True)
        output = output[:, present] - output[:, present].mean(1, keepdims=True)
    output = output - output.mean(0)
    if np.ptp(output, axis=0).max() < 1e-6:
        return None
    weight = weight / weight.mean()
    line, covariance, _ = fit_line(output, y, FLAT_PRIOR, weight=weight)
    p = expected(line(output))
    if has_classes and (p.argmax(1) == y).all():
        return None
    # The part of the outputs that the intercepts cannot take up.
    regressor = output + covariance[:-1, -1] / covariance[-1, -1]
    information = weight * (regressor * _times_variance(regressor, p)).sum(1)
    score = weight * (regressor * (observed(y, p.shape[1]) - p)).sum(1)
    return CalibrationSlope(1 + line.slope, score / (information.sum() + 1e-12), information)


def fit_line(
    output: Array,
    y: Array,
    prior_sd: Array,
    centre: Array | None = None,
    weight: Array | None = None,
) -> LineFit:
    """Find the most probable line by Newton's method, under Gaussian priors around no change.

    `prior_sd` holds the standard deviations of the intercept and of the slope. The line turns about
    `centre`, the typical output, so that the two priors are independent. `weight` says how many
    independent rows each row counts as.
    """
    width = output.shape[1]
    truth = observed(y, width)
    centre = output.mean(0) if centre is None else centre
    centred = output - centre
    w = np.ones((len(y), 1)) if weight is None else weight[:, None]
    precision = np.append(np.full(width, prior_sd[0]), prior_sd[1]) ** -2.0
    noise = _noise_variance(centred, truth - output, w) if width == 1 else 1.0

    def loss_and_prediction(theta: Array) -> tuple[float, Array]:
        moved = output + theta[:-1] + theta[-1] * centred
        penalty = precision @ theta**2 / 2
        if width == 1:
            return float(penalty + (w * np.square(moved - truth)).sum() / (2 * noise)), moved
        log_p = moved - np.logaddexp.reduce(moved, 1, keepdims=True)
        return float(penalty - np.vdot(log_p, w * truth)), np.exp(log_p)

    theta = np.zeros(width + 1)
    loss, p = loss_and_prediction(theta)
    for _ in range(30):
        errors = w * (p - truth)
        gradient = np.append(errors.sum(0), np.vdot(errors, centred)) / noise + precision * theta
        hessian = _fisher_information(p, centred, w) / noise + np.diag(precision)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-9:
            break
        new_loss, p = loss_and_prediction(theta - step)
        while new_loss > loss + 1e-9:
            step = step / 2
            new_loss, p = loss_and_prediction(theta - step)
        theta -= step
        loss = new_loss
    log_volume = np.log(precision).sum() - np.linalg.slogdet(hessian)[1] - w.sum() * np.log(noise)
    line = Line(theta[:-1] - theta[-1] * centre, float(theta[-1]))
    return LineFit(line, np.linalg.inv(hessian), log_volume / 2 - loss)


def _noise_variance(x: Array, errors: Array, w: Array) -> float:
    """Estimate the variance about the best line, steadied by three rows of the present error."""
    root = np.sqrt(w)
    given = np.hstack([root, root * x])
    errors = root * errors
    residuals = errors - given @ np.linalg.lstsq(given, errors)[0]
    squares = np.square(residuals).sum() + 3 * np.square(errors).sum() / w.sum()
    return float(squares / (w.sum() + 1) + 1e-9)


def _times_variance(values: Array, p: Array) -> Array:
    """Multiply each row by the covariance of its label: diag(p) - p p', or 1 for a number."""
    if p.shape[1] == 1:
        return values
    return p * (values - (p * values).sum(1, keepdims=True))


def _fisher_information(p: Array, centred: Array, w: Array) -> Array:
    if p.shape[1] == 1:
        of_intercepts = w.sum(keepdims=True)
    else:
        of_intercepts = np.diag((w * p).sum(0)) - (w * p).T @ p
    weighted = w * _times_variance(centred, p)
    information = np.empty((p.shape[1] + 1, p.shape[1] + 1))
    information[:-1, :-1] = of_intercepts
    information[-1, :-1] = information[:-1, -1] = weighted.sum(0)
    information[-1, -1] = np.vdot(weighted, centred)
    return information
