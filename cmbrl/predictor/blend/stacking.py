"""Stacking: cross-validate the members, and settle the blend by their held-out predictions.

This trial chooses the members' complexity, their weights, the calibration and the pruning. Its
folds are whole domains if possible, since ordinary folds reward learning the domains by heart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cmbrl.learners.base import (
    CrossValidated,
    Fit,
    Learner,
    base_rate,
    cross_validate,
    squared_error,
)
from cmbrl.learners.linear import LinearLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.blend.ensemble import Blend, BlendLearner, Mixture
from cmbrl.predictor.blend.members import Member, members_for
from cmbrl.predictor.pruning import filler, inferred_from, smallest_harmless
from cmbrl.utils.folds import DomainFolds, Folds, ForwardFolds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

DECAYS, DECAY_STEPS = (1.0, 0.5, 0.2), 6
"""The weights that a period may have beside the next. The total decay is capped at that of six
periods."""


FoldModels = Callable[[Tensor, int], Tensor]
"""Computes the outputs of one fold's model, from the inputs of the final ensemble."""


class Tuned(NamedTuple):
    """A learner's settings and inputs, and what their choice produced along the way."""

    reads: list[int]
    learner: Learner
    """It is settled, but for what cross-validation chooses."""
    tried: CrossValidated | None = None
    """Its cross-validation on the same rows, if the tuning made one."""
    left_out: FoldModels | None = None
    """Its models for the left-out domains, if the tuning made them."""


@dataclass(frozen=True)
class Stacking:
    """The learner `blend` before its trial, which `tune` turns into a `BlendLearner`."""

    params: PredictorParams
    name = "blend"
    needs_domains = False

    def quick_fit(self, rows: Rows, folds: Folds, seed: int) -> CrossValidated:
        """Cross-validate a smaller blend, which stands in during the search for shortcuts."""
        if not rows.x.shape[1]:
            return cross_validate(LinearLearner(), rows, folds, seed)
        return _Trial(members_for(rows, self.params, quick=True), rows, folds, seed).result()

    def tune(
        self, rows: Rows, folds: Folds, selections: list[list[int]], final_rows: int, seed: int
    ) -> Tuned:
        """Settle the blend on these folds, for a final fit on `final_rows` rows.

        It reads one of the selections, each of which holds the one before it.
        """
        widest, by_domain = selections[-1], isinstance(folds, DomainFolds)
        if not widest:
            return Tuned([], LinearLearner())
        sample = rows.with_columns(widest)
        decay = self._decay(sample, folds, seed) if isinstance(folds, ForwardFolds) else 1.0
        trial = _Trial(members_for(sample, self.params), sample, folds, seed, decay)

        position = {column: i for i, column in enumerate(widest)}
        choices = [[position[column] for column in columns] for columns in selections]
        x = trial.rows.x
        kept = smallest_harmless(
            choices, trial.rows, lambda own: trial.result(inferred_from(x, own)).out_of_fold
        )
        if not kept:
            return Tuned([], LinearLearner())
        is_whole = len(kept) == len(widest)
        fill = (lambda z: z) if is_whole else filler(x, kept)
        result, reads = trial.result(fill(x[:, kept])), [widest[i] for i in kept]
        assert isinstance(result.ensemble, Blend)
        # More rows allow more complexity, unless the domains' differences are what limits it.
        growth = 1 if by_domain else final_rows / len(folds.training[0])
        learner = trial.learner.limited(trial.fits, result.ensemble.mixture, growth)
        learner.curve = result.curve
        if by_domain:
            return Tuned(reads, learner, left_out=lambda z, k: result.ensemble.outputs(fill(z), k))
        return Tuned(reads, learner, tried=result if is_whole else None)

    def _decay(self, rows: Rows, folds: ForwardFolds, seed: int) -> float:
        """Choose how much less an older period counts, by a quick blend's error in the last fold.

        That fold has the longest past behind it, as the final model will.
        """
        members = members_for(rows, self.params, quick=True)

        def error(decay: float) -> float:
            trial = _Trial(members, rows, folds.last(), seed, decay)
            return squared_error(trial.result().out_of_fold, trial.rows)

        power = min(DECAY_STEPS / len(rows.domains), 1)
        return min((decay**power for decay in DECAYS), key=error)


class _Trial:
    """The members, fitted on folds. Its `rows` are those that a fold holds out."""

    def __init__(
        self, members: list[Member], rows: Rows, folds: Folds, seed: int, decay: float = 1.0
    ) -> None:
        self.rows, self.folds = rows.take(folds.scored).to(CPU), folds
        self.learner = BlendLearner(members, Mixture([], 1.0, [0.0], rows.classes), decay=decay)
        self.fits: list[Fit]
        self.blend, self.fits = self.learner.fit_members(rows, folds, seed)
        sources = self.rows.u if isinstance(folds, DomainFolds) else self.rows.group
        self._prior = [member.prior for member in members], len(sources.unique())
        centres = torch.stack([base_rate(rows.take(part)) for part in folds.training]).cpu()
        self._centres = centres[folds.fold[folds.scored.cpu()]]
        self._known: list[tuple[Tensor, CrossValidated]] = []
        """A cache of the first and the latest result."""

    def result(self, x: Tensor | None = None) -> CrossValidated:
        """Weigh and calibrate the members by their held-out outputs, for the rows or `x`."""
        x = self.rows.x if x is None else x
        for known, result in self._known:
            if known.equal(x):
                return result
        scored = self.folds.scored
        parts = enumerate(torch.searchsorted(scored, part).cpu() for part in self.folds.held_out)
        each = [self.blend.member_outputs(x[part], k).transpose(0, 1) for k, part in parts]
        outputs = self.folds.in_row_order(each).transpose(0, 1).cpu()
        mixture = Mixture.fit(outputs, self.rows, *self._prior, self._centres)
        curve = max((fit.curve for fit in self.fits), key=len)
        result = CrossValidated(
            replace(self.blend, mixture=mixture), curve, mixture(outputs), self.folds
        )
        self._known = [*self._known[:1], (x, result)]
        return result
