"""Measure what is left of a nuisance in the prediction, and erase what is left in the latents."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cmbrl.learners.base import cross_validate
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.shortcuts.findings import Finding
from cmbrl.shortcuts.remedy import Balancing, Projection, Remedy
from cmbrl.utils.adjustment import (
    coefficients,
    label_columns,
    r_squared,
    variance_of,
    weights_of,
    within_label,
)
from cmbrl.utils.folds import Folds
from cmbrl.utils.groups import MIN_GROUPS, Groups, sums_by
from cmbrl.utils.nuisance import Nuisance, coarse_bins
from cmbrl.utils.outputs import blanked, expected, observed
from cmbrl.utils.rows import Rows, positions
from cmbrl.utils.runtime import CPU, torch_generator

TOLERANCE = 0.03
"""Where the label is predicted with an accuracy of 80%, this share costs a group about 6 points."""
MAX_ROWS = 10_000
PRIOR_ROWS = 50
"""The ridge penalty, as a number of rows."""
MAX_CLASSES = 20
"""With more, the erasure's trial is slow, and the prediction is as wide as most blankets."""


@dataclass(frozen=True)
class Reliance:
    """The share of the held-out prediction's variance that a nuisance explains."""

    before: float
    """Of a quick model that may lean on it."""
    after: float
    interval: list[float]
    """Of `after`, at 95%."""

    @property
    def is_left(self) -> bool:
        return self.after > TOLERANCE and self.interval[0] > 0


class ValueEffects:
    """Estimates Var b in `rows.x = a(given) + b(value) + noise`, as a share of some variance.

    It averages the products of two people's residuals at the same value. So neither many values nor
    one person's many rows inflate it. A ridge penalty keeps `a` steady where few rows are known, so
    take out of `rows.x` first what `given` explains in all rows.

    This is a fixed-effects analysis of variance. It knows nothing of how a nuisance was removed.
    """

    def __init__(self, rows: Rows, given: Tensor, value: Tensor, variance: float) -> None:
        self.x, self.given = rows.x.double(), given.double()
        self.weight, self.variance = weights_of(rows), variance
        centred = self.given - self.weight @ self.given
        self.penalty = (centred.T * self.weight) @ centred * PRIOR_ROWS / max(len(rows), 1)
        distinct, self.value = value.unique(return_inverse=True)
        # Where each value is one group's, such as a site's, only rows can be compared.
        are_shared = len(torch.stack([value, rows.group]).T.unique(dim=0)) > len(distinct)
        self.people = Groups.at_least(MIN_GROUPS if are_shared else len(rows), rows.group)
        pairs = self.value * self.people.count + self.people.index
        pairs, self.pair = pairs.unique(return_inverse=True)
        self.value_of_pair = pairs // self.people.count

    @classmethod
    def on_prediction(cls, rows: Rows, value: Tensor) -> "ValueEffects":
        """Measure how far a prediction follows a nuisance among rows with the same label.

        `rows.x` holds outputs, and `value` numbers the nuisance's values, with -1 for unknown.
        A prediction that hardly varies is measured against a share of the label's variance.
        """
        rows = rows.to(CPU).with_x(expected(rows.x.cpu()))
        label = observed(rows.y, rows.classes or 1)
        variance = max(variance_of(rows.x, rows), TOLERANCE * variance_of(label, rows))
        known = (value >= 0).nonzero()[:, 0]
        known = known[torch.randperm(len(known), generator=torch_generator(0, "known"))[:MAX_ROWS]]
        rows = rows.with_x(within_label(rows.x, rows))
        return cls(rows.take(known), label_columns(rows)[known], value[known], variance)

    def share(self, weight: Tensor | None = None) -> float:
        """Estimate the share, under the rows' own weights or under others."""
        if not len(self.value):
            return 0.0
        weight = (self.weight if weight is None else weight)[:, None]
        totals = sums_by(self.value, weight)
        within = self.given - (sums_by(self.value, weight * self.given) / totals)[self.value]
        inverse = torch.linalg.pinv((weight * within).T @ within + self.penalty, rtol=1e-9)
        residual = self.x - self.given @ (inverse @ ((weight * within).T @ self.x))
        residual -= (weight * residual).sum(0) / weight.sum()

        def products_across_people(values: Tensor) -> Tensor:
            by_person = sums_by(self.pair, values)
            everyone = sums_by(self.value_of_pair, by_person).square()
            return ((everyone - sums_by(self.value_of_pair, by_person.square())) / totals).sum()

        scale = (products_across_people(weight) * self.variance).clamp(min=1e-12)
        return float((products_across_people(weight * residual) / scale).clamp(0, 1))

    def interval(self) -> list[float]:
        """Give a 95% interval of the share, by the Bayesian bootstrap over people."""
        draws = torch.empty(100, self.people.count)
        draws.exponential_(generator=torch_generator(0, "bootstrap"))
        shares = torch.tensor([self.share(self.weight * own[self.people.index]) for own in draws])
        return shares.quantile(torch.tensor([0.025, 0.975])).tolist()

    def exceeds(self, share: float) -> bool:
        """Whether the estimate is over that share, and significantly over zero."""
        return self.share() > share and self.interval()[0] > 0


def measure_reliance(
    finding: Finding, nuisance: Nuisance, before: Rows, after: Rows
) -> tuple[Finding, Reliance]:
    """Measure two models' reliance on a nuisance. The rows' x holds their held-out outputs.

    It counts as removed if every row was reweighted, and the prediction does not follow it.
    """
    plain = ValueEffects.on_prediction(before, nuisance.distinct(before.origin))
    final = ValueEffects.on_prediction(after, nuisance.distinct(after.origin))
    reliance = Reliance(plain.share(), final.share(), final.interval())
    low, high = reliance.interval
    evidence = (
        f"{finding.evidence} Among rows with the same label, the nuisance explains "
        f"{reliance.after:.0%} ({low:.0%} to {high:.0%}) of the variance of the model's held-out "
        "predictions."
    )
    if reliance.is_left:
        evidence += f" That is over {TOLERANCE:.0%}, so the model still follows it."
    is_learnt = bool(finding.latents) or nuisance.probe is None or nuisance.probe.is_useful
    if not is_learnt:
        evidence += " It could not be learnt for the rows that lack it."
    return replace(finding, removed=is_learnt and not reliance.is_left, evidence=evidence), reliance


@dataclass(frozen=True)
class ExplainedPart:
    """A linear regression of the latents on the predictor's outputs."""

    coefficients: Tensor

    def __call__(self, outputs: Tensor) -> Tensor:
        return _log_odds(outputs) @ self.coefficients


def fit_erasure(
    remedy: Remedy,
    nuisances: list[Nuisance],
    rows: Rows,
    cleaned: Rows,
    blanket: list[int],
    seed: int,
) -> Projection | ExplainedPart:
    """Fit what `transform` applies to the latents of the `blanket`, which another model will read.

    Weights keep the predictor from using a shortcut, but leave it in the latents, where a model
    that is fitted without them finds it again. So the directions in which it moves them, at the
    same label, are projected out. If a trial with boosted trees still finds it, or the projection
    loses signal, each latent keeps only the part that the prediction explains.

    `rows` have their own weights, and their held-out outputs as x. `cleaned` holds the rows under
    the remedy, with all the latents.
    """
    rows, cleaned = rows.sample(MAX_ROWS, torch_generator(seed, "erasure")), cleaned.to(CPU)
    balanced = cleaned.take(positions(cleaned.origin, rows.origin))
    outputs, rows = rows.x, rows.with_x(balanced.x)
    # A column that was left out is no longer read, but a VAE's latent is still computed.
    z = blanked(rows.x, remedy.dropped if rows.hints.removable else [])[:, blanket]
    fallback = ExplainedPart(coefficients(z, _log_odds(outputs), balanced))
    if (rows.classes or 0) > MAX_CLASSES:
        return fallback

    suggested = _suggested_label(remedy, rows)
    projection = _projection(rows.with_x(z), suggested)
    kept = [i for i, latent in enumerate(blanket) if latent not in remedy.dropped]
    erased, label = projection(z)[:, kept], observed(rows.y, rows.classes or 1)
    if r_squared(label, z[:, kept], balanced) - r_squared(label, erased, balanced) >= TOLERANCE:
        return fallback

    trees = BoostingLearner(40, 0.3, 4, max_bin=32)
    trial = cross_validate(trees, rows.with_x(erased), Folds(rows, 2, seed), seed).out_of_fold
    shortcut = suggested.argmax(1) if (rows.classes or 0) > 2 else coarse_bins(suggested[:, -1])
    for value in [shortcut, *(nuisance.distinct(rows.origin) for nuisance in nuisances)]:
        of_model = ValueEffects.on_prediction(rows.with_x(outputs), value).share()
        if ValueEffects.on_prediction(rows.with_x(trial), value).exceeds(max(TOLERANCE, of_model)):
            return fallback
    return projection


def _suggested_label(remedy: Remedy, rows: Rows) -> Tensor:
    """Predict the label from the shortcuts alone, as a model that knows no domains would."""
    shortcuts = [step.position for step in remedy.steps if isinstance(step, Balancing)]
    pooled = replace(rows, u=torch.zeros_like(rows.u), domains=rows.domains[:1])
    balancing = Balancing.fit(lambda some: torch.cat([own(some) for own in shortcuts], 1), pooled)
    return balancing.label_and_estimate(pooled)[1]


def _projection(rows: Rows, suggested: Tensor) -> Projection:
    """Take out the canonical directions that follow the suggested label, at the same true one."""
    root = weights_of(rows).sqrt()[:, None]
    z, s = (root * within_label(values, rows) for values in (rows.x, suggested))
    whiten = _whitener(z)
    directions, correlations, _ = torch.linalg.svd((z @ whiten).T @ s @ _whitener(s), False)
    chance = z.shape[1] * float(root.pow(4).sum())
    axes = whiten @ directions[:, correlations**2 > TOLERANCE + chance]
    return Projection(axes.float(), ((z @ axes).T @ z).float())


def _whitener(values: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(values.T @ values)
    varies = variances > 1e-5 * variances.sum()
    return directions[:, varies] / variances[varies].sqrt()


def _log_odds(outputs: Tensor) -> Tensor:
    """Give a constant, and each class's logit less the first's. A number stays as it is."""
    if outputs.shape[1] > 1:
        outputs = outputs[:, 1:] - outputs[:, :1]
    return torch.cat([torch.ones_like(outputs[:, :1]), outputs], 1)
