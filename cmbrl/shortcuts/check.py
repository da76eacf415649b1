"""The invariance check: does y follow the out-of-fold prediction with one slope in all domains?

Each domain has intercepts of its own, since a change in the base rate alone is no shortcut.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from cmbrl.groups import Groups
from cmbrl.inputs.dataset import Array
from cmbrl.rows import Rows

MIN_ROWS = 10
"""A domain takes part if it has this many rows, or groups, outside its largest class."""
REQUIRED_CUT = 5
RIDGE = 1e-3
"""Keeps a slope finite where the classes are perfectly separated."""


@dataclass(frozen=True)
class Check:
    statistic: float
    """Chi-squared under invariance."""
    degrees: int
    p_value: float
    slopes: dict[str, float]
    skill: float
    """The nats per row that the prediction gains over the domains' base rates."""
    loss_spread: float
    """The standard deviation over the domains of a loss that their base rates do not move."""

    @property
    def excess(self) -> float:
        return self.statistic - self.degrees


def chi2_tail(statistic: Array | float, degrees: Array | int) -> Array:
    """Compute `scipy.stats.chi2.sf`, which takes a second longer to import."""
    return special.chdtrc(degrees, np.maximum(statistic, 0))


class _Domain(NamedTuple):
    output: Array
    y: Array
    groups: Groups


def subjects_in(group: Tensor) -> Groups:
    """Find a domain's groups. In a domain that is one subject, only the rows can vary."""
    return Groups.at_least(2, group)


def can_be_tested(y: Tensor, groups: Groups) -> bool:
    """Whether enough groups have a row outside the commonest class."""
    return len(groups.index[y != y.mode().values].unique()) >= MIN_ROWS


def compare_slopes(prediction: Tensor, rows: Rows) -> Check | None:
    """Run the check on logits, or on one column for regression. None if two domains cannot be."""
    output, y, u, group = (part.cpu() for part in (prediction.double(), rows.y, rows.u, rows.group))
    domains = {}
    for number in u.unique().tolist():
        here = u == number
        domain = _Domain(output[here].numpy(), y[here].numpy(), subjects_in(group[here]))
        if can_be_tested(y[here], domain.groups) and np.ptp(domain.output, axis=0).max() > 1e-9:
            domains[rows.domains[number]] = domain
    if len(domains) < 2:
        return None
    compare = _wald if rows.classes is None else _likelihood_ratio
    statistic, slopes, skill = compare(list(domains.values()))
    loss = _residual_variance if rows.classes is None else _class_balanced_loss
    spread = float(np.std([loss(domain.output, domain.y) for domain in domains.values()]))
    degrees, by_domain = len(domains) - 1, dict(zip(domains, slopes, strict=True))
    return Check(statistic, degrees, float(chi2_tail(statistic, degrees)), by_domain, skill, spread)


def correction_helps(before: Check, after: Check, level: float) -> bool:
    """Did the correction remove a shortcut, and not the signal?

    It must cut the statistic, less its degrees of freedom, to a fifth. The statistic also falls in
    step with the predictor's skill, down to nothing for a useless one, so the cut is measured from
    what the loss of skill alone would have left.

    A small statistic falls that far by luck now and then. Such a cut counts only if the domains'
    losses also come closer, as they do when a shortcut that favoured some of them is gone.
    """
    expected = before.excess * min(after.skill / before.skill, 1) if before.skill > 0 else 0
    could_have_failed = chi2_tail(expected + after.degrees, after.degrees) < level
    allowed = expected / REQUIRED_CUT
    if not could_have_failed or after.excess > allowed:
        return False
    beyond_luck = special.chndtr(after.statistic, after.degrees, allowed) < level
    return bool(beyond_luck or after.loss_spread < before.loss_spread)


def _class_balanced_loss(logits: Array, y: Array) -> float:
    losses = -special.log_softmax(logits, axis=1)[np.arange(len(y)), y]
    return float(np.mean([losses[y == label].mean() for label in np.unique(y)]))


def _residual_variance(output: Array, y: Array) -> float:
    return float(np.var(y - output[:, 0]))


def _likelihood_ratio(domains: list[_Domain]) -> tuple[float, list[float], float]:
    """Compare multinomial regressions on the logits: a slope per domain against one for all.

    Where rows share groups, each domain's likelihood is divided by its design effect.
    """
    present = []
    for logits, y, _ in domains:
        classes, y = np.unique(y, return_inverse=True)
        present.append((logits[:, classes] - logits[:, classes].mean(0), y))
    scale = np.sqrt(np.mean([logits.var() for logits, _ in present])) or 1.0
    present = [(logits / scale, y) for logits, y in present]
    separate = [_fit_slope([domain], [1.0]) for domain in present]
    weights = [
        1 / _design_effect(*data, theta, domain.groups)
        for data, (_, theta), domain in zip(present, separate, domains, strict=True)
    ]
    common, _ = _fit_slope(present, weights)
    rows = np.dot(weights, [len(y) for _, y in present])
    base = np.dot(
        weights, [len(y) * special.entr(np.bincount(y) / len(y)).sum() for _, y in present]
    )
    statistic = 2 * (common - np.dot(weights, [loss for loss, _ in separate]))
    slopes = [float(theta[-1] / scale) for _, theta in separate]
    return max(float(statistic), 0.0), slopes, float((base - common) / rows)


def _design_effect(logits: Array, y: Array, theta: Array, groups: Groups) -> float:
    """Estimate it from each row's gradient in the slope, less what the intercepts can take up."""
    if not groups.repeat:
        return 1.0
    p = special.softmax(theta[-1] * logits + theta[:-1], axis=1)
    shared = (p * (logits - (p * logits).sum(1, keepdims=True))).sum(0)
    logits = logits - np.linalg.lstsq(np.diag(p.sum(0)) - p.T @ p, shared)[0]
    scores = logits[np.arange(len(y)), y] - (p * logits).sum(1)
    return float(groups.design_effect(torch.from_numpy(scores)))


def _fit_slope(domains: list[tuple[Array, Array]], weights: list[float]) -> tuple[float, Array]:
    """Minimise the total cross-entropy of slope * logits + intercepts[domain].

    Returns that loss, and the intercepts followed by the slope.
    """
    ends = np.cumsum([logits.shape[1] for logits, _ in domains])
    rows = np.dot(weights, [len(y) for _, y in domains])

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        slope, penalty = theta[-1], RIDGE * sum(weights)
        loss, by_slope, by_intercept = 0.5 * penalty * slope**2, penalty * slope, []
        parts = zip(domains, weights, np.split(theta[:-1], ends[:-1]), strict=True)
        for (logits, y), weight, intercepts in parts:
            log_p = special.log_softmax(slope * logits + intercepts, axis=1)
            truth = np.arange(len(y)), y
            error = np.exp(log_p)
            error[truth] -= 1
            loss -= weight * log_p[truth].sum()
            by_slope += weight * (error * logits).sum()
            by_intercept.append(weight * error.sum(0))
        return loss / rows, np.concatenate([*by_intercept, [by_slope]]) / rows

    start = np.concatenate([*(np.log(np.bincount(y)) for _, y in domains), [0.0]])
    tolerances = {"ftol": 1e-12, "gtol": 1e-8}
    fit = optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=tolerances
    )
    return fit.fun * rows, fit.x


def _wald(domains: list[_Domain]) -> tuple[float, list[float], float]:
    """Compare least-squares slopes, with variances robust to unequal noise and to groups (HC3)."""
    centred = [(output[:, 0] - output.mean(), y - y.mean(dtype=float)) for output, y, _ in domains]
    slopes, variances = np.empty((2, len(domains)))
    for number, (x, y) in enumerate(centred):
        slopes[number] = x @ y / (x @ x)
        by_row = np.stack([x * (y - slopes[number] * x), 1 / len(x) + x**2 / (x @ x)], 1)
        scores, leverage = domains[number].groups.sums(torch.from_numpy(by_row)).numpy().T
        variances[number] = (
            np.sum((scores / (1 - leverage.clip(max=0.99))) ** 2) / (x @ x) ** 2 + 1e-12
        )
    common = np.average(slopes, weights=1 / variances)
    x, y = (np.concatenate(parts) for parts in zip(*centred, strict=True))
    skill = -0.5 * np.log(max(1 - (x @ y) ** 2 / (x @ x) / (y @ y), 1e-12))
    return float(np.sum((slopes - common) ** 2 / variances)), slopes.tolist(), float(skill)
