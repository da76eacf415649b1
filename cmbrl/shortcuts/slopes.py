"""The one test of invariance: fit a slope in each domain, and compare them by Cochran's Q.

Each domain has its own intercept, since a change in the base rate alone is no shortcut. The
variances are cluster-robust, so unequal noise, weights and a patient's many rows do no harm.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cmbrl.inputs.dataset import Array
from cmbrl.utils.groups import sums_by
from cmbrl.utils.outputs import expected, normal_scores, observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MIN_ROWS = 10
"""A domain has a slope of its own if this many rows, or groups, are outside its largest class."""
MIN_POOLED_ROWS = 5
"""The smaller domains share one slope, if together they have this many."""
MAX_CLASSES = 20
"""Only the commonest classes are tested."""
TINY = 1e-12

Given = Literal["nothing", "prediction", "other columns"]


@dataclass(frozen=True)
class Check:
    """The result of testing that y follows a prediction with the same slope in all domains."""

    statistic: float
    """Chi-squared under invariance."""
    degrees: int
    p_value: float
    slopes: dict[str, float]
    """For each domain that was tested. Pooled domains share theirs."""
    skill: float
    """The nats per row that the prediction gains over the base rates, for normal errors."""


@dataclass(frozen=True)
class Slopes:
    """Estimates and their inverse variances, each as (pools, outcomes, columns).

    A pool is one domain, or all the small ones. An outcome is the number to predict, or a class
    against the others. A precision is zero where there is no slope.
    """

    slopes: Array
    precisions: Array

    @classmethod
    def join(cls, parts: list[Self], axis: int) -> Self:
        slopes = np.concatenate([part.slopes for part in parts], axis)
        return cls(slopes, np.concatenate([part.precisions for part in parts], axis))

    def __getitem__(self, column: int) -> Self:
        return type(self)(self.slopes[..., [column]], self.precisions[..., [column]])

    def common(self) -> Array:
        """Average the pools' slopes, as (outcomes, columns)."""
        return (self.slopes * self.precisions).sum(0) / self.precisions.sum(0).clip(min=TINY)

    def cochran_q(self) -> Array:
        """Measure how far the slopes are from their average, as (outcomes, columns)."""
        return (np.square(self.slopes - self.common()) * self.precisions).sum(0)

    def degrees(self) -> Array:
        return ((self.precisions > 0).sum(0) - 1).clip(min=0)

    def p_values(self) -> Array:
        """Test that each column's slopes are equal, with Bonferroni's correction for outcomes."""
        tails = special.chdtrc(self.degrees().clip(min=1), self.cochran_q())
        return (len(tails) * tails.min(0)).clip(max=1)

    def heterogeneity(self) -> Array:
        """Give each column's Q less its degrees of freedom, which is about 0 for equal slopes."""
        return (self.cochran_q() - self.degrees()).sum(0)

    def strength(self) -> Array:
        """Give the chi-squared statistic of each column's average slope."""
        return (self.common() ** 2 * self.precisions.sum(0)).sum(0)


class DomainRegression:
    """Fits regressions within the domains of some rows, which are on the CPU.

    `values` are (rows, columns, outcomes). One outcome stands for all of them.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.subject = _subjects(rows)
        self.pools = _pools(rows, self.subject)
        pool_of_domain = torch.full([len(rows.domains)], len(self.pools))  # The untested are last.
        for number, pool in enumerate(self.pools):
            pool_of_domain[pool] = number
        self.pool = pool_of_domain[rows.u]
        self.weight = rows.weighted(torch.ones(len(rows))).double()[:, None]
        self.outcomes = outcomes_of(rows, MAX_CLASSES)
        self.y = observed(rows.y, rows.classes or 1)[:, self.outcomes].double()
        self.labels = self.centred(self.y if rows.classes else normal_scores(self.y))

    def by_outcome(self, output: Tensor) -> Tensor:
        """Turn outputs into the number, the log-odds, or the logits of the commonest classes."""
        if self.rows.classes is None:
            return output
        if self.rows.classes == 2:
            return output.diff(dim=-1)
        return (output - output.mean(-1, keepdim=True))[..., self.outcomes]

    def centred(self, values: Tensor, weight: Tensor | None = None) -> Tensor:
        """Subtract each domain's weighted mean from (rows, columns)."""
        weight = self.weight if weight is None else weight
        return values - _ratio_within(self.rows.u, weight * values, weight)

    def on_label(self, values: Tensor) -> Slopes:
        """Regress each column on the label, or on the normal score of a number's rank.

        A shortcut's slope differs between domains. So does that of a cause whose spread differs.
        """
        by_outcome = []
        for outcome, label in enumerate(self.labels.split(1, dim=1)):
            columns = values[..., outcome % values.shape[2]].split(64, dim=1)  # To bound memory.
            parts = [self._least_squares(label, self.centred(part.double())) for part in columns]
            by_outcome.append(Slopes.join(parts, axis=2))
        return self._without_rare_classes(by_outcome)

    def scatter(self, prediction: Tensor) -> Slopes:
        """Average the absolute residual of (rows, outcomes) from its regression on the label."""
        prediction, weighted = self.centred(prediction.double()), self.weight * self.labels
        slope = (weighted * prediction).sum(0) / (weighted * self.labels).sum(0).clamp(min=TINY)
        distances = (prediction - slope * self.labels).abs().split(1, dim=1)
        constant = torch.ones_like(self.weight)
        return self._without_rare_classes([self._least_squares(constant, d) for d in distances])

    def on_residual(self, values: Tensor, output: Tensor, given: Given = "nothing") -> Slopes:
        """Regress what a model's outputs leave of the label on each column, by one Newton step.

        These slopes are equal if p(y | z) is. `given` names the other terms of each regression.
        Given the prediction, a slope does not differ because a domain is merely harder. Given the
        other columns, it does not differ because one of theirs does.
        """
        by_outcome = []
        means = expected(output.double())[:, self.outcomes]
        for outcome, mean in enumerate(means.split(1, dim=1)):
            weight, residual = self.linearised(self.y[:, [outcome]], mean)
            x = self.centred(values[..., outcome % values.shape[2]].double(), weight)
            if given == "prediction":
                whole = self.centred(self.by_outcome(output)[:, [outcome]].double(), weight)
                x = x - whole * _ratio_within(self.pool, weight * whole * x, weight * whole**2)
            elif given == "other columns":
                for pool in range(len(self.pools)):
                    here = self.pool == pool
                    x[here] = _partial_residuals(x[here], weight[here])
            residual = self.centred(residual, weight)
            by_outcome.append(self.fit(weight * x * residual, weight * x**2, self.noise(residual)))
        return self._without_rare_classes(by_outcome)

    def linearised(self, y: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Give the weights and the working residuals of iteratively reweighted least squares."""
        if self.rows.classes is None:
            return self.weight, y - mean
        variance = (mean * (1 - mean)).clamp(min=1e-6)
        return self.weight * variance, (y - mean) / variance

    def noise(self, residual: Tensor) -> Tensor:
        """Give the dispersion of those residuals, which for classes is 1."""
        return torch.ones(1) if self.rows.classes else (self.weight * residual**2).mean(0)

    def fit(
        self, gradient: Tensor, curvature: Tensor, noise: Tensor, scores: Tensor | None = None
    ) -> Slopes:
        """Solve for each pool's slopes, from each row's w x y and w x² in every column.

        The variance is the sandwich estimate from the `scores`, which are the gradients at those
        slopes. With few rows that can be far too small. So it is never put below the classical
        one for that `noise`, times the design effect of the groups.
        """
        count = len(self.pools) + 1
        information = sums_by(self.pool, curvature, count)
        slopes = sums_by(self.pool, gradient, count) / information.clamp(min=TINY)
        if scores is None:
            scores = gradient - slopes[self.pool] * curvature

        pool_of_subject = self.pool.new_zeros(int(self.subject.max()) + 1)
        pool_of_subject[self.subject] = self.pool
        subjects = pool_of_subject.bincount(minlength=count)[:, None]
        clustered = sums_by(pool_of_subject, sums_by(self.subject, scores) ** 2, count)
        design_effect = clustered / sums_by(self.pool, scores**2, count).clamp(min=TINY)
        sandwich = clustered * subjects / (subjects - 2).clamp(min=1)
        variance = sandwich.maximum(noise * information * design_effect.clamp(min=1))
        precisions = torch.where(information > 1e-6, information**2 / (variance + TINY), 0)
        return Slopes(slopes[:-1, None].numpy(), precisions[:-1, None].numpy())

    def _least_squares(self, x: Tensor, y: Tensor) -> Slopes:
        """Regress each column of y on x. At least 1% of a column counts as noise."""
        gradient, curvature = self.weight * x * y, self.weight * x**2
        residual = y - x * _ratio_within(self.pool, gradient, curvature)
        noise, total = ((self.weight * part**2).mean(0) for part in (residual, y))
        return self.fit(gradient, curvature, noise.maximum(total / 100))

    def _without_rare_classes(self, by_outcome: list[Slopes]) -> Slopes:
        """Join the outcomes. A class counts only in the pools that have enough rows of it."""
        joined = Slopes.join(by_outcome, axis=1)
        if self.rows.classes is None:
            return joined
        counts = sums_by(self.pool, self.y, len(self.pools) + 1)[:-1, :, None].numpy()
        return Slopes(joined.slopes, joined.precisions * (counts >= MIN_POOLED_ROWS))


def compare_slopes(output: Tensor, rows: Rows) -> Check | None:
    """Test that the label's calibration slope on a model's outputs is the same in all domains.

    A pool's distance from the common slope is the signed root of the deviance that a slope of its
    own saves. So with equal weights and no groups, Q is close to the likelihood ratio, and keeps
    its power where the classes are nearly separated. Several classes share the slope, each on its
    log-odds against the others. The result is None unless the outputs vary within two pools.
    """
    regression = DomainRegression(rows.to(CPU))
    x = output.double().cpu()
    if rows.classes:
        x = x.softmax(1).logit(eps=1e-15)[:, regression.outcomes]
    spread = sums_by(regression.pool, regression.centred(x).abs().sum(1))
    tested = [number for number in range(len(regression.pools)) if spread[number] > 1e-6]
    if len(tested) < 2:
        return None

    common = _calibrate(regression, x, torch.zeros_like(regression.pool))
    separate = _calibrate(regression, x, regression.pool)
    # The scores at a pool's own slope show its design effect, in units of its own information.
    rescaling = _ratio_within(regression.pool, common.curvature, separate.curvature).sqrt()
    scores = separate.gradient * rescaling
    steps = regression.fit(common.gradient, common.curvature, common.noise, scores)
    saved = sums_by(regression.pool, common.deviance - separate.deviance).clamp(min=0)[tested]
    information = sums_by(regression.pool, common.curvature)[tested]
    distances = np.sign(steps.slopes[tested]) * (saved / information).sqrt().numpy()[:, None]
    slopes = {
        rows.domains[domain]: float(separate.slope[regression.pool == number][0])
        for number in tested
        for domain in regression.pools[number]
    }
    before, after = (
        float((regression.weight * errors**2).sum()) + TINY
        for errors in (regression.centred(regression.y), regression.y - common.mean)
    )
    statistic = Slopes(distances, steps.precisions[tested]).cochran_q().item()
    degrees = len(tested) - 1
    p_value = float(special.chdtrc(degrees, statistic))
    return Check(statistic, degrees, p_value, slopes, math.log(before / after) / 2)


class _Calibration(NamedTuple):
    """A fitted regression. All but `noise` have a row for each row."""

    slope: Tensor
    mean: Tensor
    gradient: Tensor
    curvature: Tensor
    deviance: Tensor
    noise: Tensor


def _calibrate(regression: DomainRegression, x: Tensor, sharing: Tensor) -> _Calibration:
    """Fit a logistic or linear regression of y on x, with an intercept for each domain and outcome.

    Rows with the same number in `sharing` have one slope.
    """
    slope, linear = torch.zeros(len(x), 1).double(), torch.zeros_like(x)
    for _ in range(25):
        mean = linear.sigmoid() if regression.rows.classes else linear
        weight, residual = regression.linearised(regression.y, mean)
        centred = regression.centred(x, weight)
        gradient = (weight * centred * residual).sum(1, keepdim=True)
        curvature = (weight * centred**2).sum(1, keepdim=True)
        step = _ratio_within(sharing, gradient, curvature)
        change = step * centred + residual - regression.centred(residual, weight)
        if (weight * change**2).mean() < 1e-10:
            break
        slope, linear = slope + step, linear + change
    if regression.rows.classes:
        errors = 2 * binary_cross_entropy_with_logits(linear, regression.y, reduction="none")
    else:
        errors = (regression.y - linear) ** 2
    deviance = regression.weight * errors.sum(1, keepdim=True)
    return _Calibration(slope, mean, gradient, curvature, deviance, regression.noise(residual))


def _subjects(rows: Rows) -> Tensor:
    """Number the groups within domains. In a domain that is one group, each row is a subject."""
    groups = int(rows.group.max()) + 1
    distinct, subject = (rows.u * groups + rows.group).unique(return_inverse=True)
    has_several = (distinct // groups).bincount()[rows.u] > 1
    alone = len(distinct) + torch.arange(len(rows))
    return torch.where(has_several, subject, alone).unique(return_inverse=True)[1]


def _pools(rows: Rows, subject: Tensor) -> list[list[int]]:
    """List the domains of each pool. A domain whose label never varies is in none."""
    counts = {}
    for domain in rows.u.unique().tolist():
        here = rows.u == domain
        is_minority = rows.y[here] != rows.y[here].mode().values
        counts[domain] = len(subject[here][is_minority].unique())
    pools = [[domain] for domain, count in counts.items() if count >= MIN_ROWS]
    small = [domain for domain, count in counts.items() if 0 < count < MIN_ROWS]
    if sum(counts[domain] for domain in small) >= MIN_POOLED_ROWS:
        pools.append(small)
    return pools


def outcomes_of(rows: Rows, limit: int) -> list[int]:
    """List the outputs that matter: the number, the second of two classes, or the commonest."""
    if rows.classes is None or rows.classes == 2:
        return [1] if rows.classes else [0]
    counts = rows.y.bincount(minlength=rows.classes)
    return counts.argsort(descending=True, stable=True)[:limit].tolist()


def _partial_residuals(x: Tensor, weight: Tensor) -> Tensor:
    """Give each column's residual from its regression on the others (Frisch, Waugh and Lovell)."""
    gram = x.T @ (weight * x)
    precision = torch.linalg.inv(gram + torch.diag(1e-6 * gram.diagonal() + 1e-9))
    return x @ (precision / precision.diagonal())


def _ratio_within(index: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Give each row the ratio of the two sums over the rows with its index."""
    return (sums_by(index, numerator) / sums_by(index, denominator).clamp(min=TINY))[index]
