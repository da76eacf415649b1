"""The members of the blend. Each is a quick learner that sees the columns in a view of its own."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import PENALTIES, LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.protocol import Fit, Learner
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.rows import Rows

View = Literal["plain", "squashed", "ranks"]
KNOTS, KNOT_ROWS = 64, 20_000
SQUASH = 3.0
"""A squashed value stays within this many standard deviations."""
MANY_CLASSES = 20
"""With more, trees would take far longer than the other members."""
FEWEST_TREES = 20
STILL_LEARNING = 0.6
"""Trees that are best after this share of their rounds may have twice the rounds."""


def knots_of(x: Tensor) -> Tensor:
    """Find evenly spaced quantiles of each column, as (columns, KNOTS)."""
    ordered = x[:: len(x) // KNOT_ROWS + 1].sort(0).values
    return ordered[((torch.arange(KNOTS) + 0.5) * len(ordered) / KNOTS).long()].T.contiguous()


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
            "early_stopping_rounds": 60,
        }


@dataclass
class _Linear(LinearLearner):
    precise: ClassVar[bool] = False


@dataclass(frozen=True)
class Member:
    name: str
    learner: Learner
    view: View = "plain"

    def limited_as(self, fit: Fit) -> "Member":
        """Allow no more complexity than had the lowest held-out loss in that fit."""
        learner = self.learner
        if not fit.curve:
            return self
        best = int(min(fit.curve, key=lambda point: point["held_out_loss"])["step"])
        if isinstance(learner, _Linear):
            learner = _Linear(PENALTIES[best - 1])
        elif isinstance(learner, _Trees):
            early = best < STILL_LEARNING * learner.n_estimators
            rounds = max(best, FEWEST_TREES) if early else 2 * learner.n_estimators
            learner = replace(learner, n_estimators=rounds)
        elif isinstance(learner, NetworkLearner):
            learner = NetworkLearner(replace(learner.params, max_steps=best))
        return replace(self, learner=learner)


def members_for(rows: Rows, params: PredictorParams) -> list[Member]:
    """List the members, the trees first. Their rounds are bounded by `params.max_steps` too.

    A table's columns may be skewed, so they get a linear model on their ranks as well. Their
    network is a smaller and quicker one, since the trees learn the fine detail.
    """
    rounds, rate, depth = (100, 0.25, 4) if (rows.classes or 0) > 2 else (300, 0.1, 5)
    trees = _Trees(min(rounds, params.max_steps), rate, depth, max_bin=32)
    common = [Member("trees", trees), Member("linear", _Linear())]
    if (rows.classes or 0) > MANY_CLASSES:
        return [common[1], Member("network", NetworkLearner(params))]
    if not rows.hints.removable:
        return [*common, Member("network", NetworkLearner(params))]
    quick = replace(
        params,
        hidden=-(-params.hidden // 2),
        max_steps=-(-params.max_steps // 6),
        batch_size=2 * params.batch_size,
        learning_rate=2 * params.learning_rate,
    )
    return [
        *common,
        Member("linear on ranks", _Linear(), "ranks"),
        Member("network", NetworkLearner(quick), "squashed"),
    ]
