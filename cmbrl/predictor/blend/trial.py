"""Try the members on left-out training domains, which settles the blend.

The trial chooses the members' complexity, their weights, the calibration and the pruning. Ordinary
folds would reward a member that learns the domains by heart. They choose only where the domains
are too few or too unequal to leave one out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cmbrl.learners.cross_validation import CrossValidated, cross_validate
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.protocol import Fit, Learner, base_rate, squared_error
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.blend.ensemble import Blend, BlendLearner
from cmbrl.predictor.blend.members import Member, members_for
from cmbrl.predictor.blend.mixture import Mixture
from cmbrl.predictor.pruning import filler, inferred_from, smallest_harmless
from cmbrl.utils.folds import DomainFolds, Folds, ForwardFolds, domain_folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

TRIAL_ROWS = 50_000
DECAYS, DECAY_STEPS = (1.0, 0.5, 0.2), 6
"""What a period may count beside the next. More periods than those steps share the same fall."""


class LeftOutModels(NamedTuple):
    """Models that were each trained without some of the training domains."""

    origin: Tensor
    """Of the rows that took part."""
    fold: Tensor
    """For each of those rows, the model that did not see its domain."""
    predict: Callable[[Tensor, int], Tensor]
    """Computes one model's outputs, from the inputs of the final ensemble."""

    @classmethod
    def of(cls, rows: Rows, folds: Folds, predict: Callable[[Tensor, int], Tensor]) -> Self:
        return cls(rows.origin[folds.scored].cpu(), folds.fold[folds.scored.cpu()], predict)


class Tuned(NamedTuple):
    reads: list[int]
    learner: Learner
    """It is settled but for what cross-validation chooses."""
    tried: CrossValidated | None = None
    """Its cross-validation on the same rows, if the tuning made one anyway."""
    left_out: LeftOutModels | None = None


@dataclass(frozen=True)
class Stacking:
    """Stands for the learner `blend`, whose members and weights are not settled yet."""

    params: PredictorParams
    name = "blend"
    needs_domains = False

    def quick_fit(self, rows: Rows, folds: Folds, seed: int) -> CrossValidated:
        if not rows.x.shape[1]:
            return cross_validate(LinearLearner(), rows, folds, seed)
        return _Trial(members_for(rows, self.params, quick=True), rows, folds, seed).result()

    def tune(
        self,
        rows: Rows,
        selections: list[list[int]],
        seed: int,
        final_rows: int,
        steady: bool = False,
    ) -> Tuned:
        """Settle the blend, and choose one of the selections. Each holds the one before it.

        `steady` says that a shortcut was removed, and the rest shown to be alike in all domains.
        Leaving domains out would then only waste rows, unless they are periods.
        """
        widest, count = selections[-1], self.params.folds
        if not widest:
            return Tuned([], LinearLearner())
        sample = rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows")).with_columns(widest)
        needs_domains = rows.hints.time_ordered or not steady
        by_domain = domain_folds(sample, count, seed) if needs_domains else None
        folds = by_domain or Folds(sample, 2 if len(sample) > TRIAL_ROWS / 2 else count, seed)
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
        if by_domain is None:
            return Tuned(reads, learner, result if is_whole and len(x) == len(rows) else None)
        left_out = LeftOutModels.of(sample, folds, lambda z, k: result.ensemble.outputs(fill(z), k))
        return Tuned(reads, learner, None, left_out)

    def _decay(self, rows: Rows, folds: ForwardFolds, seed: int) -> float:
        """Choose how much less an older period counts, by a quick blend's error in the last fold.

        That fold has the longest past behind it, as the final model will.
        """
        last = ForwardFolds(rows, 1, seed, (folds.fold == folds.count - 1).long() - 1)
        members = members_for(rows, self.params, quick=True)

        def error(decay: float) -> float:
            trial = _Trial(members, rows, last, seed, decay)
            return squared_error(trial.result().out_of_fold, trial.rows)

        return min(
            (decay ** min(DECAY_STEPS / len(rows.domains), 1) for decay in DECAYS), key=error
        )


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
        """The first and the latest result, which are asked for again."""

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
