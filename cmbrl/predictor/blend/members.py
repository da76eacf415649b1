"""The members of the blend. Each is a quick learner that sees the columns in a view of its own."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.protocol import Fit, Learner
from cmbrl.nn.crossfit import best_step
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.privacy import pooled_quantiles
from cmbrl.utils.rows import Rows

View = Literal["plain", "squashed", "ranks"]
KNOTS, KNOT_ROWS = 64, 5_000
SQUASH = 3.0
"""A squashed value stays within this many standard deviations."""
MANY_CLASSES = 20
"""With more, trees would take far longer than the other members."""
MIN_TREES = 15
STILL_LEARNING, MORE_TREES = 0.6, 1.6
"""Trees that are best after this share of their rounds get that many times as many."""


def knots_of(rows: Rows) -> Tensor:
    """Find evenly spaced quantiles of each column, as (columns, KNOTS). None is one person's."""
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
        return super().settings(rows) | {
            "colsample_bylevel": min(20 / rows.x.shape[1], 0.5 + 0.5 * (rows.x.shape[1] < 4)),
            "bootstrap_type": "No",
            "leaf_estimation_iterations": 1,
        }

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if not fit.curve:
            return self
        best = best_step(fit.curve)
        factor = growth**0.5 * (MORE_TREES if best > STILL_LEARNING * self.n_estimators else 1)
        return replace(self, n_estimators=max(round(best * min(factor, 2)), MIN_TREES))


@dataclass
class _Linear(LinearLearner):
    tolerance = 1e-5


@dataclass
class _Network(NetworkLearner):
    """It is tried for a part of its steps, and takes them all if it is still learning then."""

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
    linear, has_trees = Member("linear", _Linear()), (rows.classes or 0) <= MANY_CLASSES
    if quick and has_trees and rows.hints.removable:
        return [trees, linear]
    if has_trees and rows.hints.removable:
        ranks = Member("linear on ranks", _Linear(), "ranks")
        return [trees, linear, ranks, Member("network", _small_network(params), "squashed")]
    network: NetworkLearner = _Network(params, patience=150, steps=-(-params.max_steps // 3))
    network = _small_network(params) if quick else network
    return [trees] * has_trees + [linear, Member("network", network, restarts=3)]


def _small_network(params: PredictorParams) -> NetworkLearner:
    """It takes a few large steps, which a strong decay keeps from overfitting."""
    smaller = replace(
        params,
        hidden=-(-params.hidden // 3),
        max_steps=-(-params.max_steps // 10),
        batch_size=2 * params.batch_size,
        learning_rate=6 * params.learning_rate,
        weight_decay=5 * params.weight_decay,
    )
    return NetworkLearner(smaller, patience=100)
