"""The blend once its members and weights are fixed: their mixture, its ensemble and its learner."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from cmbrl.learners.base import Ensemble, Fit, Learner, base_rate
from cmbrl.nn.training import Curve
from cmbrl.predictor.blend.members import Member, View, knots_of, viewed
from cmbrl.utils.folds import Splits
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows

MAX_SOURCES = 50
"""The shrinkage never falls below that for so many sources, since the next domain will differ."""
MIN_WEIGHT = 0.05
SLOPES = [step / 20 for step in range(2, 25)]
LEVEL_SHARE, LEVEL_ROWS = 0.25, 30


@dataclass(frozen=True)
class Mixture:
    """The calibrated, weighted mean of the members' predictions.

    output = slope * (the weighted mean, or for classes its logarithm) + intercept
    """

    weights: list[float]
    slope: float
    intercept: list[float]
    classes: int | None

    def __call__(self, outputs: Tensor) -> Tensor:
        """Combine the members' outputs, given as (members, rows, outputs)."""
        weights = outputs.new_tensor(self.weights)[:, None, None]
        if self.classes is None:
            mean = (weights * outputs).sum(0)
        else:
            mean = (outputs.log_softmax(2) + weights.log()).logsumexp(0)
        return self.slope * mean + outputs.new_tensor(self.intercept)

    @classmethod
    def fit(
        cls,
        outputs: Tensor,
        rows: Rows,
        prior: Sequence[float],
        sources: int,
        centres: Tensor | None = None,
    ) -> Self:
        """Minimise the squared error or Brier score of the members' held-out outputs.

        The weights are shrunk towards the `prior` and the slope towards 1, the less the more
        independent `sources` the rows have: left-out domains, or else groups.

        `centres` holds, for each row, the base rate that its model learnt from. Where domains
        differ in level, scaling around the base rate of all rows makes the slope too small, since
        that has seen the left-out labels. Scaling around `centres` makes it too large, to make up
        for the level. So the slope leaves 1 only as far as both agree.

        A domain counts by the square root of its rows. The next domain is more like an average
        domain than an average row, so the level moves a part of the way there.
        """
        sizes, target = rows.u.bincount()[rows.u, None], observed(rows.y, rows.classes or 1)
        weight = 1 if rows.weight is None else rows.weight[:, None]
        share, by_domain = weight * sizes**-0.5, weight / (sizes + LEVEL_ROWS)
        share, by_domain = share / share.sum(), by_domain / by_domain.sum()
        penalty = 1 / min(sources, MAX_SOURCES)
        weights = _weights((expected(outputs) - target) * share.sqrt(), prior, penalty)
        centre = base_rate(rows)
        mean = cls(weights, 1.0, [0.0], rows.classes)(outputs)
        # A mean of probabilities is too unsure, so for classes the slope may exceed 1.
        slopes = SLOPES if rows.classes else [s for s in SLOPES if s <= 1]

        def best_slope(around: Tensor) -> float:
            def error(slope: float) -> float:
                return float((share * (expected(around.lerp(mean, slope)) - target) ** 2).sum())

            scale = error(1)
            return min(slopes, key=lambda slope: error(slope) + penalty * scale * (slope - 1) ** 2)

        slope = best_slope(centre)
        if centres is not None:
            slope = statistics.median([slope, best_slope(centres), 1.0])
        true, found = ((by_domain * v).sum(0) for v in (target, expected(centre.lerp(mean, slope))))
        gap = true - found if rows.classes is None else ((true + 1e-3) / (found + 1e-3)).log()
        intercept = (1 - slope) * centre + LEVEL_SHARE * gap
        return cls(weights, slope, intercept.tolist(), rows.classes)


def _weights(errors: Tensor, prior: Sequence[float], penalty: float) -> list[float]:
    """Minimise error / the best member's error + penalty * |weights - prior|² on the simplex.

    `errors` is (members, rows, outputs).
    """
    columns, count = errors.flatten(1).T.double().numpy(), len(errors)
    least = np.square(columns).sum(0).min() + 1e-12
    apart = np.eye(count) - np.divide(prior, sum(prior))[:, None]
    # With the errors as columns, a row of ones turns non-negative least squares into the simplex's.
    system = np.vstack([np.linalg.qr(columns / least**0.5, "r"), penalty**0.5 * apart, [1] * count])
    weights = scipy.optimize.nnls(system, np.eye(len(system))[-1])[0]
    weights[weights < MIN_WEIGHT * weights.sum()] = 0
    return (weights / weights.sum()).tolist()


@dataclass(frozen=True)
class Blend(Ensemble):
    """The fitted members, and their mixture."""

    names: list[str]
    views: list[View]
    parts: list[Ensemble]
    knots: Tensor
    """For the view of ranks. Empty if no member has it."""
    mixture: Mixture

    def member_outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Predict with each member, as (members, rows, outputs)."""
        pairs = zip(self.parts, self.views, strict=True)
        return torch.stack(
            [part.outputs(viewed(z, view, self.knots), fold) for part, view in pairs]
        )

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        return self.mixture(self.member_outputs(z, fold))


@dataclass
class BlendLearner(Learner):
    """Fits the members, at the complexity and with the mixture that `Stacking` chose."""

    members: list[Member]
    mixture: Mixture
    curve: Curve = field(default_factory=list)
    """Of the trial that settled it."""
    decay: float = 1.0
    """Among periods, each counts this share of the next."""
    name = "blend"

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        """Fit without early stopping, since the members' complexity is settled."""
        return Fit(self.fit_members(rows, Splits(splits.training, []), seed)[0], self.curve)

    def fit_members(self, rows: Rows, splits: Splits, seed: int) -> tuple[Blend, list[Fit]]:
        """Fit the trees in the background. The other members hold the GIL, and so take turns."""
        names, views = [m.name for m in self.members], [m.view for m in self.members]
        knots = knots_of(rows) if "ranks" in views else torch.empty(0)
        if self.decay < 1:
            weight = rows.weighted(self.decay ** (rows.u.max() - rows.u))
            rows = replace(rows, weight=weight / weight.mean())

        def fit(member: Member) -> Fit:
            own = Splits(splits.training * member.restarts, []) if splits.is_whole else splits
            return member.learner.fit(rows.with_x(viewed(rows.x, member.view, knots)), own, seed)

        with run_in_background(partial(fit, self.members[0])) as first:
            others = [fit(member) for member in self.members[1:]]
            fits = [first.result(), *others]
        return Blend(names, views, [fit.ensemble for fit in fits], knots, self.mixture), fits

    def limited(self, fits: list[Fit], mixture: Mixture, growth: float) -> Self:
        """Keep the members that have a weight, each as complex as its fit suggests."""
        members = [
            replace(member, learner=member.learner.fixed_at(fit, growth))
            for member, fit, weight in zip(self.members, fits, mixture.weights, strict=True)
            if weight
        ]
        weights = [weight for weight in mixture.weights if weight]
        return replace(self, members=members, mixture=replace(mixture, weights=weights))
