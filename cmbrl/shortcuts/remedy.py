"""What is done about a shortcut, whether the search found it or the user named it.

A `Remedy` changes the rows that a learner sees. A `Fitter` tries one out in a quick cross-validated
fit, which gives an `Attempt`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.base import CrossValidated, Ensemble, base_rate, out_of_fold, squared_error
from cmbrl.learners.linear import LinearLearner
from cmbrl.shortcuts.slopes import DomainRegression
from cmbrl.utils.adjustment import bin_borders
from cmbrl.utils.folds import Folds, Splits, domain_folds
from cmbrl.utils.outputs import blanking_effects
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MAX_SOURCES, RANKING_ROWS = 24, 200
"""Contributions are computed for so many sources, which are chosen on so many rows."""
LEFT_OUT_FOLDS = 4
NEGLIGIBLE = 0.002
"""A contribution with less of the prediction's variance mostly echoes the other latents."""


@dataclass(frozen=True)
class Projection:
    """Subtracts from each row all that moves with its position along some axes."""

    axes: Tensor
    """(latents, axes)"""
    moves: Tensor
    """(axes, latents): how far each latent moves with a step along each axis."""

    @classmethod
    def among(cls, latents: int, columns: list[int], axes: Tensor, moves: Tensor) -> Self:
        """Extend a projection of those columns to all the latents. It leaves the others alone."""
        selection = torch.eye(latents)[:, columns]
        return cls(selection @ axes.float(), moves.float() @ selection.T)

    def __add__(self, later: "Projection") -> "Projection":
        """Join two projections into one that does both in turn."""
        axes = later.axes - self.axes @ (self.moves @ later.axes)
        return Projection(torch.cat([self.axes, axes], 1), torch.cat([self.moves, later.moves]))

    @property
    def columns(self) -> list[int]:
        return self.axes.any(1).nonzero()[:, 0].tolist()

    def __call__(self, z: Tensor) -> Tensor:
        return z - z @ self.axes.to(z.device) @ self.moves.to(z.device)


@dataclass(frozen=True)
class Balancing:
    """Inverse probability weights, under which the label is independent of a shortcut s.

        w = h(s, u) p(y) / p(y | s, u),    h = 1 / sum over k of p(k)^2 / p(k | s, u).

    Any h gives that independence. This one has the least variance (the overlap weights of Li,
    Morgan and Zaslavsky, 2018): where s all but decides the label, the weights go to zero.

    p is a logistic regression in each domain. A more flexible one would also find the honest signal
    that an estimate of s carries, and the weights would remove that too.
    """

    position: Callable[[Rows], Tensor]
    """Gives s for each row, as (rows, columns) of about unit scale."""
    borders: Tensor | None
    """A number is balanced as classes, which these divide."""
    propensity: Ensemble
    """p(y | s, u)"""
    shares: Tensor
    """p(y)"""
    equal_classes: bool

    @classmethod
    def fit(
        cls, position: Callable[[Rows], Tensor], rows: Rows, equal_classes: bool = False
    ) -> Self:
        """With `equal_classes`, a rare class gets the same weight as a common one."""
        borders = None if rows.classes else bin_borders(rows.y.cpu())
        seen = _as_classes(rows, position, borders)
        fit = LinearLearner(penalty=0.1 / len(rows)).fit(seen, Splits.whole(seen), 0)
        return cls(position, borders, fit.ensemble, base_rate(seen).exp(), equal_classes)

    def __call__(self, rows: Rows) -> Rows:
        """Multiply the rows' weights. The classes keep their totals, unless they are equalised."""
        seen = _as_classes(rows, self.position, self.borders)
        y, given = seen.y, seen.weighted(torch.ones(len(rows)))
        ratios = self.shares / self.propensity.outputs(seen.x).softmax(1).clamp(min=1e-6)
        weight = given * ratios.gather(1, y[:, None])[:, 0] / (ratios @ self.shares)
        totals = y.bincount(given)
        if self.equal_classes and self.borders is None:
            totals = totals / self.shares[: len(totals)] / len(self.shares)
        weight *= totals[y] / y.bincount(weight)[y]
        return replace(rows, weight=weight.to(rows.x.device))

    def label_and_estimate(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Give the classes' indicators, or a number's bin, and their estimate from the shortcut."""
        seen = _as_classes(rows, self.position, self.borders)
        p = self.propensity.outputs(seen.x).softmax(1)
        if self.borders is None:
            return one_hot(seen.y, p.shape[1]).float(), p
        return seen.y[:, None].float(), p @ torch.arange(p.shape[1]).float()[:, None]


def _as_classes(rows: Rows, position: Callable[[Rows], Tensor], borders: Tensor | None) -> Rows:
    """Give each domain its own intercept and slopes, which the penalty draws to common ones."""
    rows = rows.to(CPU)
    s, domain = position(rows), one_hot(rows.u, len(rows.domains))
    seen = rows.with_x(torch.cat([s, domain, (s[..., None] * domain[:, None]).flatten(1)], 1))
    if borders is None:
        return seen
    return replace(seen, y=torch.bucketize(rows.y, borders), classes=len(borders) + 1)


@dataclass(frozen=True)
class Remedy:
    """Latents to leave out, and what keeps a learner from finding the shortcut in the others.

    A `Projection` takes out what leaks into them linearly, and `Balancing` makes useless what
    leaks in any other way.
    """

    dropped: list[int] = field(default_factory=list)
    steps: tuple[Projection | Balancing, ...] = ()
    axes: tuple[Tensor, ...] = ()
    """Each (latents, axes): where a shortcut lies that is neither left out nor projected out."""

    def __add__(self, later: "Remedy") -> "Remedy":
        dropped = sorted({*self.dropped, *later.dropped})
        return Remedy(dropped, self.steps + later.steps, self.axes + later.axes)

    def __call__(self, rows: Rows, with_scores: Callable[[Rows], Rows] | None = None) -> Rows:
        """Give labelled rows as a learner must see them. The dropped latents are still there.

        Label scores are learnt under the weights, or they would hold the shortcut themselves.
        """
        cleaned = rows
        for step in self.steps:
            if isinstance(step, Projection):
                cleaned = cleaned.with_x(step(cleaned.x))
            else:
                cleaned = step(cleaned)
        if with_scores and self.reweights and rows.hints.scores:
            return self.projected(with_scores(replace(rows, weight=cleaned.weight)))
        return cleaned

    def projected(self, rows: Rows) -> Rows:
        return rows.with_x(self.projection(rows.x)) if self.projection else rows

    @property
    def reweights(self) -> bool:
        return any(isinstance(step, Balancing) for step in self.steps)

    @property
    def projection(self) -> Projection | None:
        found = [step for step in self.steps if isinstance(step, Projection)]
        return sum(found[1:], found[0]) if found else None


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
        reads = set(self.reads)
        sources = [columns for columns in self.rows.by_source() if reads.intersection(columns)]

        def in_first_fold(x: Tensor) -> Tensor:
            return self.domains.by_outcome(self.fit.ensemble.outputs(x[:, self.reads], 0))

        def in_all_folds(x: Tensor) -> Tensor:
            rows = self.rows.with_x(x[:, self.reads])
            return self.domains.by_outcome(out_of_fold(self.fit.ensemble, rows, self.fit.folds))

        if len(sources) > MAX_SOURCES:
            x = self.rows.x[self.fit.folds.held_out[0][:RANKING_ROWS].cpu()]
            importance = blanking_effects(in_first_fold, x, sources).var(1).sum(1)
            main = importance.argsort(descending=True, stable=True)[:MAX_SOURCES]
            sources = sorted(sources[i] for i in main.tolist())
        values = blanking_effects(in_all_folds, self.rows.x, sources).transpose(0, 1)
        variances = (values - values.mean(0)).square().mean(0)  # `var` warns if there is none.
        matters = variances.sum(1) > NEGLIGIBLE * self.prediction.var(0).sum()
        return list(compress(sources, matters)), values[:, matters]


@dataclass(frozen=True)
class Fitter:
    """Fits one learner to the same rows and folds, under different remedies."""

    rows: Rows
    cross_validate: Callable[[Rows, Folds, int], CrossValidated]
    available: list[int]
    """The latents that the final model could read."""
    folds: Folds
    seed: int
    with_scores: Callable[[Rows], Rows]
    """Gives rows the label scores that were learnt under their weights."""

    def attempt(self, remedy: Remedy) -> Attempt:
        reads = sorted(set(self.available) - set(remedy.dropped))
        rows = remedy(self.rows, self.with_scores)
        fit = self.cross_validate(rows.with_columns(reads), self.folds, self.seed)
        outputs = fit.out_of_fold + restoring(self.rows, rows)
        error = squared_error(outputs, self.rows.to(CPU))
        return Attempt(remedy, reads, rows.to(CPU), fit, outputs, error)

    def after(self, attempt: Attempt) -> "Fitter":
        """Make the fitter that tries further remedies on top of that attempt's."""

        def with_scores(rows: Rows) -> Rows:
            scored = self.with_scores(replace(self.rows, weight=rows.weight))
            return attempt.remedy.projected(scored)

        rows = attempt.rows.to(self.rows.x.device)
        return replace(self, rows=rows, available=attempt.reads, with_scores=with_scores)

    def worst_left_out_error(self, attempt: Attempt) -> float:
        """Repeat a fit with whole domains held out, and give the worst fold's error.

        It is NaN, which fails every comparison, if the domains cannot be left out.
        """
        seen = attempt.rows.with_columns(attempt.reads).to(self.rows.x.device)
        if (folds := domain_folds(seen, LEFT_OUT_FOLDS, self.seed)) is None:
            return math.nan
        fit = self.cross_validate(seen, folds, self.seed)
        outputs = fit.out_of_fold + restoring(self.rows, seen)
        rows, fold = self.rows.take(folds.scored).to(CPU), folds.fold[folds.scored.cpu()]
        return max(squared_error(outputs[fold == k], rows.take(fold == k)) for k in fold.unique())


def restoring(rows: Rows, reweighted: Rows) -> Tensor:
    """Give what to add to the outputs, so that they have the base rate of the rows as they came."""
    return (base_rate(rows) - base_rate(reweighted)).cpu()
