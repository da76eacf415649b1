"""The default predictor: a weighted mixture of trees, linear models and a network.

Each member is a quick learner that sees the columns in a view of its own. `tuning.Stacking` chooses
their complexity and their weights.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import scipy
import torch
from torch import Tensor

from cmbrl.learners.base import Ensemble, Fit, Learner, base_rate
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.nn.training import Curve, best_step
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Splits
from cmbrl.utils.outputs import blanked, expected, observed
from cmbrl.utils.privacy import pooled_quantiles
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows

View = Literal["plain", "squashed", "ranks"]
KNOTS, KNOT_ROWS = 64, 5_000
SQUASH = 3.0
"""A squashed value stays within this many standard deviations."""
MANY_CLASSES = 20
"""With more, trees would take far longer than the other members."""
MORE_TREES = 1.5
"""A factor on the trial's best number of trees. In a blend, too few cost more than too many."""
MAX_SOURCES = 50
"""The shrinkage never falls below that for so many sources, since the next domain will differ."""
MIN_WEIGHT = 0.05
SLOPES = [step / 20 for step in range(2, 25)]
LEVEL_SHARE = 0.25
PRIOR_ROWS = 30
"""A small domain's statistics are shrunk as if it had so many more average rows."""


@dataclass(frozen=True)
class Member:
    name: str
    learner: Learner
    view: View = "plain"
    restarts: int = 1
    """How many models to average in a fit on all rows."""
    prior: float = 1.0
    """In proportion to its weight before any evidence."""


def members_for(rows: Rows, params: PredictorParams, quick: bool = False) -> list[Member]:
    """List the members, the trees first. Their rounds are bounded by `params.max_steps` too.

    A table's columns may be skewed, so they get a linear model on their ranks as well. Their
    network is a smaller one, since the trees learn the fine detail. `quick` members take fewer and
    larger steps, for the search for shortcuts.
    """
    rounds, rate, depth = (100, 0.25, 4) if (rows.classes or 0) > 2 else (200, 0.15, 5)
    if quick:
        rounds, rate, depth = rounds // 3, 2 * rate, 4
    trees = Member("trees", _Trees(min(rounds, params.max_steps), rate, depth, max_bin=32))
    linear = Member("linear", _Linear())
    has_trees = (rows.classes or 0) <= MANY_CLASSES
    if quick and has_trees and rows.hints.removable:
        return [trees, linear]
    if has_trees and rows.hints.removable:
        ranks = Member("linear on ranks", _Linear(), "ranks")
        small = Member("network", _small_network(params, 16, 40), "squashed", restarts=2, prior=2)
        return [replace(trees, prior=6), linear, ranks, small]
    network: NetworkLearner = _Network(params, patience=150, steps=-(-params.max_steps // 3))
    network = _small_network(params, 10, 100) if quick else network
    trees = replace(trees, prior=0)  # Its splits follow the axes, and a VAE's are arbitrary.
    others = [linear, Member("network", network, restarts=3, prior=2)]
    return [trees, *others] if has_trees else others


def _small_network(params: PredictorParams, fewer: int, patience: int) -> NetworkLearner:
    """Make a narrow network with `fewer` times fewer steps, larger ones, and a strong decay."""
    smaller = replace(
        params,
        hidden=-(-params.hidden // 3),
        max_steps=-(-params.max_steps // fewer),
        batch_size=2 * params.batch_size,
        learning_rate=6 * params.learning_rate,
        weight_decay=5 * params.weight_decay,
    )
    return NetworkLearner(smaller, patience=patience)


class _FineTrees(BoostingLearner):
    """Each split sees few columns, which makes the trees both quicker and more diverse."""

    split_columns, split_share = 10, 0.34
    """A split tries at most this count and share of the columns, unless they are very few."""

    def settings(self, rows: Rows) -> dict[str, Any]:
        columns = rows.x.shape[1]
        share = 1 if columns < 4 else min(self.split_columns / columns, self.split_share)
        quick = {"bootstrap_type": "No", "leaf_estimation_iterations": 1}
        return super().settings(rows) | quick | {"colsample_bylevel": share}


class _Trees(_FineTrees):
    """All folds keep the same number of trees, so that no left-out domain chooses its own."""

    stop_together = True
    split_columns, split_share = 20, 0.5

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        """A fit on all rows takes twice as many steps, and smaller ones."""
        if not splits.is_whole:
            return super().fit(rows, splits, seed)
        rounds, rate, depth = 2 * self.n_estimators, self.learning_rate / 1.5, self.max_depth + 1
        return _FineTrees(rounds, rate, depth, max_bin=4 * self.max_bin).fit(rows, splits, seed)

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if not fit.curve:
            return self
        rounds = round(MORE_TREES * best_step(fit.curve) * growth**0.5)
        return replace(self, n_estimators=min(rounds, self.n_estimators))


class _Linear(LinearLearner):
    tolerance = 1e-5


@dataclass
class _LinearOnSome(_Linear):
    """Sees only some columns, and so gives the others no weight."""

    columns: tuple[int, ...] = ()

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        others = sorted({*range(rows.x.shape[1])} - {*self.columns})
        return super().fit(rows.with_x(blanked(rows.x, others)), splits, seed)


class _Network(NetworkLearner):
    """A network whose trial has only some of its steps. If it is still learning, it gets all."""

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if fit.curve and best_step(fit.curve) == self.steps:
            return replace(self, steps=None)
        return super().fixed_at(fit, growth)


def knots_of(rows: Rows) -> Tensor:
    """Find evenly spaced quantiles of each column, as (columns, KNOTS). Each pools five people."""
    some = slice(None, None, len(rows) // KNOT_ROWS + 1)
    x, person = rows.x[some].cpu().numpy(), rows.group[some].cpu().numpy()
    levels = (np.arange(KNOTS) + 0.5) / KNOTS
    knots = np.stack([pooled_quantiles(column, person, levels) for column in x.T])
    return torch.from_numpy(knots).float().nan_to_num(0)


def viewed(x: Tensor, view: View, knots: Tensor) -> Tensor:
    """Show the columns as they are, with their tails pulled in, or as their training ranks."""
    if view == "plain":
        return x
    if view == "squashed":
        return x / (1 + (x / SQUASH) ** 2).sqrt()
    columns, knots = x.T.contiguous(), knots.to(x.device)
    ranks = torch.searchsorted(knots, columns, out_int32=True)
    ranks += torch.searchsorted(knots, columns, out_int32=True, right=True)
    return (ranks.T.contiguous() / KNOTS).sub_(1).mul_(3**0.5)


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
        independent `sources` the rows have: folds of left-out domains, or else groups.

        `centres` holds, for each row, the base rate that its model learnt from. Where domains
        differ in level, scaling around the base rate of all rows makes the slope too small, since
        that has seen the left-out labels. Scaling around `centres` makes it too large, to make up
        for the level. So the slope leaves 1 only as far as both agree.

        A domain counts by the square root of its rows, and its errors count relative to their mean.
        Otherwise a domain that no member can predict would choose for all the others. The next
        domain is more like an average domain than an average row, so the level moves a part of the
        way there.
        """
        sizes, target = rows.u.bincount()[rows.u, None], observed(rows.y, rows.classes or 1)
        weight = 1 if rows.weight is None else rows.weight[:, None]
        errors = expected(outputs) - target
        squares = errors.mean(0).square().sum(1) + 1e-12
        totals = rows.u.bincount(squares)[rows.u, None] + PRIOR_ROWS * squares.mean()
        by_domain = weight / (sizes + PRIOR_ROWS)
        share = weight * sizes**-0.5 * (sizes + PRIOR_ROWS) / totals
        share, by_domain = share / share.sum(), by_domain / by_domain.sum()
        penalty = 1 / min(sources, MAX_SOURCES)
        weights = _weights(errors * share.sqrt(), prior, penalty)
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

    def averaged_with_linear(self, name: str, columns: list[int]) -> Self:
        """Give half of the weight to a linear model on those columns alone."""
        return self.averaged_with(Member(name, _LinearOnSome(columns=tuple(columns))), 0.5)

    def averaged_with(self, member: Member, share: float) -> Self:
        """Move that share of all the weights to a member, which may be one of these already."""
        members = self.members + [member] * (member not in self.members)
        weights = [(1 - share) * own for own in self.mixture.weights] + [0.0]
        weights[members.index(member)] += share
        mixture = replace(self.mixture, weights=weights[: len(members)])
        return replace(self, members=members, mixture=mixture)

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
