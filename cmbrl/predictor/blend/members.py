"""The members of the blend. Each is a quick learner that sees the columns in a view of its own."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.learners.base import Fit, Learner
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.nn.training import best_step
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Splits
from cmbrl.utils.privacy import pooled_quantiles
from cmbrl.utils.rows import Rows

View = Literal["plain", "squashed", "ranks"]
KNOTS, KNOT_ROWS = 64, 5_000
SQUASH = 3.0
"""A squashed value stays within this many standard deviations."""
MANY_CLASSES = 20
"""With more, trees would take far longer than the other members."""
MORE_TREES = 1.5
"""A factor on the trial's best number of trees. In a blend, too few cost more than too many."""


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


@dataclass
class _Trees(BoostingLearner):
    """All folds keep the same number of trees, so that no left-out domain chooses its own."""

    stop_together: ClassVar[bool] = True

    def settings(self, rows: Rows) -> dict[str, Any]:
        return super().settings(rows) | _quick_settings(rows.x.shape[1], 20, 0.5)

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


@dataclass
class _FineTrees(BoostingLearner):
    """Each split sees fewer columns, which makes the trees both quicker and more diverse."""

    def settings(self, rows: Rows) -> dict[str, Any]:
        return super().settings(rows) | _quick_settings(rows.x.shape[1], 10, 0.34)


def _quick_settings(columns: int, count: int, share: float) -> dict[str, Any]:
    """Try at most that count and share of the columns at each split, unless they are very few."""
    return {
        "colsample_bylevel": 1 if columns < 4 else min(count / columns, share),
        "bootstrap_type": "No",
        "leaf_estimation_iterations": 1,
    }


@dataclass
class _Linear(LinearLearner):
    tolerance = 1e-5


@dataclass
class _Network(NetworkLearner):
    """A network whose trial has only some of its steps. If it is still learning, it gets all."""

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if fit.curve and best_step(fit.curve) == self.steps:
            return replace(self, steps=None)
        return super().fixed_at(fit, growth)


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
