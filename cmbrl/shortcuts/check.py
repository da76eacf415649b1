"""The invariance check: does y follow the out-of-fold prediction with one slope in all domains?

Each domain has intercepts of its own, since a change in the base rate alone is no shortcut.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
import torch
from scipy import special
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.pools import pools_of, subjects
from cmbrl.utils.groups import Groups
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

RIDGE = 1e-3
"""Keeps a slope finite where the classes are perfectly separated."""


@dataclass(frozen=True)
class Check:
    statistic: float
    """Chi-squared under invariance."""
    degrees: int
    p_value: float
    slopes: dict[str, float]
    """For each domain that was tested. Pooled domains share theirs."""
    skill: float
    """The nats per row that the prediction gains over the domains' base rates."""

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
    weight: Array


def compare_slopes(prediction: Tensor, rows: Rows) -> Check | None:
    """Run the check on logits, or on one column for regression. None without two pools."""
    rows, output = rows.with_x(prediction).to(CPU), prediction.double().cpu()
    subject, pools = subjects(rows), []
    weight = np.ones(len(rows)) if rows.weight is None else rows.weight.double().numpy()
    for numbers in pools_of(rows):
        members = {rows.domains[number]: rows.u == number for number in numbers}
        pool = {
            name: _Domain(
                output[here].numpy(),
                rows.y[here].numpy(),
                Groups(subject[here]),
                weight[here.numpy()],
            )
            for name, here in members.items()
        }
        if max(np.ptp(domain.output, axis=0).max() for domain in pool.values()) > 1e-9:
            pools.append(pool)
    if len(pools) < 2:
        return None
    compare = _wald if rows.classes is None else _likelihood_ratio
    statistic, slopes, skill = compare([list(pool.values()) for pool in pools])
    by_domain = {name: slope for pool, slope in zip(pools, slopes, strict=True) for name in pool}
    degrees = len(pools) - 1
    return Check(statistic, degrees, float(chi2_tail(statistic, degrees)), by_domain, skill)


def _likelihood_ratio(pools: list[list[_Domain]]) -> tuple[float, list[float], float]:
    """Compare multinomial regressions on the logits: a slope per pool against one for all.

    Where rows share groups or have weights, each pool's likelihood is divided by its design effect.
    """

    def own_classes(domain: _Domain) -> _Domain:
        classes, y = np.unique(domain.y, return_inverse=True)
        logits = domain.output[:, classes]
        return domain._replace(output=logits - logits.mean(0), y=y)

    pools = [[own_classes(domain) for domain in pool] for pool in pools]
    scale = np.sqrt(np.mean([domain.output.var() for pool in pools for domain in pool])) or 1.0
    pools = [[domain._replace(output=domain.output / scale) for domain in pool] for pool in pools]
    separate = [_fit_slope(pool, [1.0] * len(pool)) for pool in pools]
    weights = [
        1 / _design_effect(pool, theta) for pool, (_, theta) in zip(pools, separate, strict=True)
    ]
    domains = [domain for pool in pools for domain in pool]
    each = np.repeat(weights, [len(pool) for pool in pools]).tolist()
    common, _ = _fit_slope(domains, each)
    counts = [np.bincount(domain.y, domain.weight) for domain in domains]
    rows = np.dot(each, [own.sum() for own in counts])
    base = np.dot(each, [own.sum() * special.entr(own / own.sum()).sum() for own in counts])
    statistic = 2 * (common - np.dot(weights, [loss for loss, _ in separate]))
    slopes = [float(theta[-1] / scale) for _, theta in separate]
    return max(float(statistic), 0.0), slopes, float((base - common) / rows)


def _design_effect(pool: list[_Domain], theta: Array) -> float:
    """Estimate it from each row's gradient in the slope, less what the intercepts can take up."""
    groups, weight = _joined_groups(pool), np.concatenate([domain.weight for domain in pool])
    if not groups.repeat and (weight == 1).all():
        return 1.0
    ends, scores = np.cumsum([domain.output.shape[1] for domain in pool]), []
    for (logits, y, *_), intercepts in zip(pool, np.split(theta[:-1], ends[:-1]), strict=True):
        p = special.softmax(theta[-1] * logits + intercepts, axis=1)
        shared = (p * (logits - (p * logits).sum(1, keepdims=True))).sum(0)
        left = logits - np.linalg.lstsq(np.diag(p.sum(0)) - p.T @ p, shared)[0]
        scores.append(left[np.arange(len(y)), y] - (p * left).sum(1))
    score = np.concatenate(scores)
    by_weights = np.square(weight * score).sum() / max(weight @ score**2, 1e-300)
    return float(groups.design_effect(torch.from_numpy(weight * score)) * max(by_weights, 1e-12))


def _joined_groups(pool: list[_Domain]) -> Groups:
    indices = [domain.groups.index * len(pool) + number for number, domain in enumerate(pool)]
    return Groups(torch.cat(indices))


def _fit_slope(domains: list[_Domain], weights: list[float]) -> tuple[float, Array]:
    """Minimise the total cross-entropy of slope * logits + intercepts[domain].

    Returns that loss, and the intercepts followed by the slope.
    """
    ends = np.cumsum([domain.output.shape[1] for domain in domains])
    rows = np.dot(weights, [domain.weight.sum() for domain in domains])

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        slope, penalty = theta[-1], RIDGE * sum(weights)
        loss, by_slope, by_intercept = 0.5 * penalty * slope**2, penalty * slope, []
        parts = zip(domains, weights, np.split(theta[:-1], ends[:-1]), strict=True)
        for (logits, y, _, by_row), weight, intercepts in parts:
            log_p = special.log_softmax(slope * logits + intercepts, axis=1)
            truth = np.arange(len(y)), y
            error = np.exp(log_p)
            error[truth] -= 1
            error *= by_row[:, None]
            loss -= weight * (by_row @ log_p[truth])
            by_slope += weight * (error * logits).sum()
            by_intercept.append(weight * error.sum(0))
        return loss / rows, np.concatenate([*by_intercept, [by_slope]]) / rows

    start = np.concatenate([*(np.log(np.bincount(own.y, own.weight)) for own in domains), [0.0]])
    tolerances = {"ftol": 1e-12, "gtol": 1e-8}
    fit = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=tolerances
    )
    return fit.fun * rows, fit.x


def _wald(pools: list[list[_Domain]]) -> tuple[float, list[float], float]:
    """Compare least-squares slopes, with variances robust to unequal noise and to groups (HC3)."""

    def whitened(domain: _Domain) -> list[Array]:
        w, pair = domain.weight, (domain.output[:, 0], domain.y.astype(float))
        return [*(w**0.5 * (v - np.average(v, weights=w)) for v in pair), w / w.sum()]

    centred = [np.hstack([whitened(domain) for domain in pool]) for pool in pools]
    slopes, variances = np.empty((2, len(pools)))
    for number, (x, y, by_intercept) in enumerate(centred):
        slopes[number] = x @ y / (x @ x)
        by_row = np.stack([x * (y - slopes[number] * x), by_intercept + x**2 / (x @ x)], 1)
        scores, leverage = _joined_groups(pools[number]).sums(torch.from_numpy(by_row)).numpy().T
        variances[number] = (
            np.sum((scores / (1 - leverage.clip(max=0.99))) ** 2) / (x @ x) ** 2 + 1e-12
        )
    common = np.average(slopes, weights=1 / variances)
    x, y, _ = np.hstack(centred)
    skill = -0.5 * np.log(max(1 - (x @ y) ** 2 / (x @ x) / (y @ y), 1e-12))
    return float(np.sum((slopes - common) ** 2 / variances)), slopes.tolist(), float(skill)
