"""A quick cross-validated fit under a remedy, and what it does with each latent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

from torch import Tensor

from cmbrl.learners.base import CrossValidated, base_rate, out_of_fold, squared_error
from cmbrl.shortcuts.remedy import Remedy, WithScores
from cmbrl.shortcuts.slopes import DomainRegression
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.outputs import blanking_effects
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MAX_SOURCES, RANKING_ROWS = 24, 200
"""Contributions are computed for so many sources, which are chosen on so many rows."""
LEFT_OUT_FOLDS = 4
NEGLIGIBLE = 0.002
"""A contribution with less of the prediction's variance mostly echoes the other latents."""


@dataclass(frozen=True)
class Attempt:
    """A quick fit, with its held-out outputs."""

    remedy: Remedy
    reads: list[int]
    """The latents that the fit reads."""
    rows: Rows
    """Under the remedy, and on the CPU."""
    fit: CrossValidated
    outputs: Tensor
    """Held out, and with the base rate of the rows as they came."""
    error: float
    """On those rows."""

    @property
    def constant_error(self) -> float:
        """The error of predicting the base rate."""
        return squared_error(base_rate(self.rows).expand(len(self.rows), -1), self.rows)

    @cached_property
    def domains(self) -> DomainRegression:
        return DomainRegression(self.rows)

    @cached_property
    def prediction(self) -> Tensor:
        """The held-out outputs, as (rows, outcomes)."""
        return self.domains.by_outcome(self.fit.out_of_fold)

    @cached_property
    def contributions(self) -> tuple[list[list[int]], Tensor]:
        """List the sources that matter, and the prediction less that with each of them blanked.

        That is (rows, sources, outcomes). It shows what the model does with a source, be it a
        number, a category, an empty cell or part of an interaction, whatever the learner.
        """
        sources = self._main_sources()

        def predict(x: Tensor) -> Tensor:
            outputs = out_of_fold(
                self.fit.ensemble, self.rows.with_x(x[:, self.reads]), self.fit.folds
            )
            return self.domains.by_outcome(outputs)

        values = blanking_effects(predict, self.rows.x, sources).transpose(0, 1)
        matters = values.var(0).sum(1) > NEGLIGIBLE * self.prediction.var(0).sum()
        return list(compress(sources, matters)), values[:, matters]

    def _main_sources(self) -> list[list[int]]:
        reads = set(self.reads)
        sources = [columns for columns in self.rows.by_source() if reads.intersection(columns)]
        if len(sources) <= MAX_SOURCES:
            return sources

        def predict(x: Tensor) -> Tensor:
            return self.domains.by_outcome(self.fit.ensemble.outputs(x[:, self.reads], 0))

        x = self.rows.x[self.fit.folds.held_out[0][:RANKING_ROWS].cpu()]
        importance = blanking_effects(predict, x, sources).var(1).sum(1)
        main = importance.argsort(descending=True, stable=True)[:MAX_SOURCES]
        return sorted(sources[i] for i in main.tolist())


@dataclass(frozen=True)
class Fitter:
    """Fits one learner to the same rows and folds, under different remedies."""

    rows: Rows
    cross_validate: Callable[[Rows, Folds], CrossValidated]
    available: list[int]
    """The latents that the final model could read."""
    folds: Folds
    seed: int
    with_scores: WithScores | None = None

    def attempt(self, remedy: Remedy) -> Attempt:
        reads = sorted(set(self.available) - set(remedy.dropped))
        rows = remedy(self.rows, self.with_scores)
        fit = self.cross_validate(rows.with_columns(reads), self.folds)
        outputs = fit.out_of_fold + restoring(self.rows, rows)
        error = squared_error(outputs, self.rows.to(CPU))
        return Attempt(remedy, reads, rows.to(CPU), fit, outputs, error)

    def after(self, attempt: Attempt) -> "Fitter":
        """Make the fitter that tries further remedies on top of that attempt's."""

        def with_scores(rows: Rows) -> Rows:
            assert self.with_scores is not None
            scored = self.with_scores(replace(self.rows, weight=rows.weight))
            return attempt.remedy.projected(scored)

        return replace(
            self,
            rows=attempt.rows.to(self.rows.x.device),
            available=attempt.reads,
            with_scores=with_scores if self.with_scores else None,
        )

    def worst_left_out_error(self, attempt: Attempt) -> float:
        """Repeat a fit with whole domains held out, and give the worst fold's error.

        It is NaN, which fails every comparison, if the domains cannot be left out.
        """
        seen = attempt.rows.with_columns(attempt.reads).to(self.rows.x.device)
        if (folds := domain_folds(seen, LEFT_OUT_FOLDS, self.seed)) is None:
            return math.nan
        outputs = self.cross_validate(seen, folds).out_of_fold + restoring(self.rows, seen)
        rows, fold = self.rows.take(folds.scored).to(CPU), folds.fold[folds.scored.cpu()]
        return max(squared_error(outputs[fold == k], rows.take(fold == k)) for k in fold.unique())


def restoring(rows: Rows, reweighted: Rows) -> Tensor:
    """Give what to add to the outputs, so that they have the base rate of the rows as they came."""
    return (base_rate(rows) - base_rate(reweighted)).cpu()
