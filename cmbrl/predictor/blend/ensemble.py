"""The blend as a learner with fixed members and weights, and the ensemble that it fits."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from cmbrl.learners.base import Ensemble, Fit, Learner
from cmbrl.nn.training import Curve
from cmbrl.predictor.blend.members import Member, View, knots_of, viewed
from cmbrl.predictor.blend.mixture import Mixture
from cmbrl.utils.folds import Splits
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows


@dataclass(frozen=True)
class Blend(Ensemble):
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
    members: list[Member]
    mixture: Mixture
    curve: Curve = field(default_factory=list)
    """Of the trial that settled it."""
    decay: float = 1.0
    """Among periods, each counts this share of the next."""
    name = "blend"

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        """The members' complexity is settled, so no held-out row stops them."""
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
