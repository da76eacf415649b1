"""The invariance check: does y follow the out-of-fold prediction with one slope in all domains?

Each domain has intercepts of its own, since a change in the base rate alone is no shortcut.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special
from torch import Tensor

from cmbrl.data.dataset import Array
from cmbrl.data.rows import Rows

MIN_ROWS = 10
"""A domain takes part if it has this many rows outside its largest class."""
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
    """As `scipy.stats.chi2.sf`, which takes a second longer to import."""
    return special.chdtrc(degrees, np.maximum(statistic, 0))


def check_invariance(prediction: Tensor, rows: Rows) -> Check | None:
    """`prediction` holds logits, or one column for regression. None if nothing can be compared."""
    output, y, u = prediction.double().cpu().numpy(), rows.y.cpu().numpy(), rows.u.cpu().numpy()
    domains = {}
    for number, name in enumerate(rows.domains):
        here = u == number
        commonest = np.unique(y[here], return_counts=True)[1].max(initial=0)
        if here.sum() - commonest >= MIN_ROWS and np.ptp(output[here], axis=0).max() > 1e-9:
            domains[name] = (output[here], y[here])
    if len(domains) < 2:
        return None
    compare = _wald if rows.classes is None else _likelihood_ratio
    statistic, slopes, skill = compare(list(domains.values()))
    loss = _residual_variance if rows.classes is None else _class_balanced_loss
    spread = float(np.std([loss(*domain) for domain in domains.values()]))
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


def _likelihood_ratio(domains: list[tuple[Array, Array]]) -> tuple[float, list[float], float]:
    """Multinomial regression on the logits: a slope per domain against one for all."""
    present = []
    for logits, y in domains:
        classes, y = np.unique(y, return_inverse=True)
        present.append((logits[:, classes] - logits[:, classes].mean(0), y))
    scale = np.sqrt(np.mean([logits.var() for logits, _ in present])) or 1.0
    present = [(logits / scale, y) for logits, y in present]
    common, _ = _fit_slope(present)
    separate = [_fit_slope([domain]) for domain in present]
    rows = sum(len(y) for _, y in present)
    base = sum(len(y) * special.entr(np.bincount(y) / len(y)).sum() for _, y in present)
    statistic = 2 * (common - sum(loss for loss, _ in separate))
    slopes = [float(slope / scale) for _, slope in separate]
    return max(float(statistic), 0.0), slopes, float((base - common) / rows)


def _fit_slope(domains: list[tuple[Array, Array]]) -> tuple[float, float]:
    """The least total cross-entropy of slope * logits + intercepts[domain], and that slope."""
    ends = np.cumsum([logits.shape[1] for logits, _ in domains])
    rows = sum(len(y) for _, y in domains)

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        slope, penalty = theta[-1], RIDGE * len(domains)
        loss, by_slope, by_intercept = 0.5 * penalty * slope**2, penalty * slope, []
        for (logits, y), intercepts in zip(domains, np.split(theta[:-1], ends[:-1]), strict=True):
            log_p = special.log_softmax(slope * logits + intercepts, axis=1)
            truth = np.arange(len(y)), y
            error = np.exp(log_p)
            error[truth] -= 1
            loss -= log_p[truth].sum()
            by_slope += (error * logits).sum()
            by_intercept.append(error.sum(0))
        return loss / rows, np.concatenate([*by_intercept, [by_slope]]) / rows

    start = np.concatenate([*(np.log(np.bincount(y)) for _, y in domains), [0.0]])
    tolerances = {"ftol": 1e-12, "gtol": 1e-8}
    fit = optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=tolerances
    )
    return fit.fun * rows, fit.x[-1]


def _wald(domains: list[tuple[Array, Array]]) -> tuple[float, list[float], float]:
    """Least squares in each domain, with heteroscedasticity-robust (HC3) variances."""
    centred = [(output[:, 0] - output.mean(), y - y.mean(dtype=float)) for output, y in domains]
    slopes, variances = np.empty((2, len(domains)))
    for number, (x, y) in enumerate(centred):
        slopes[number] = x @ y / (x @ x)
        leverage = np.minimum(1 / len(x) + x**2 / (x @ x), 0.99)
        residual = (y - slopes[number] * x) / (1 - leverage)
        variances[number] = np.sum((x * residual) ** 2) / (x @ x) ** 2 + 1e-12
    common = np.average(slopes, weights=1 / variances)
    x, y = (np.concatenate(parts) for parts in zip(*centred, strict=True))
    skill = -0.5 * np.log(max(1 - (x @ y) ** 2 / (x @ x) / (y @ y), 1e-12))
    return float(np.sum((slopes - common) ** 2 / variances)), slopes.tolist(), float(skill)
