"""What is done about a shortcut, whether the search found it or the user named it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.base import Ensemble, base_rate
from cmbrl.learners.linear import LinearLearner
from cmbrl.utils.adjustment import bin_borders
from cmbrl.utils.folds import Splits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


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


Position = Callable[[Rows], Tensor]
"""Gives s for each row, as (rows, columns) of about unit scale."""


@dataclass(frozen=True)
class Balancing:
    """Inverse probability weights, under which the label is independent of a shortcut s.

        w = h(s, u) p(y) / p(y | s, u),    h = 1 / sum over k of p(k)^2 / p(k | s, u).

    Any h gives that independence. This one has the least variance (the overlap weights of Li,
    Morgan and Zaslavsky, 2018): where s all but decides the label, the weights go to zero.

    p is a logistic regression in each domain. A more flexible one would also find the honest signal
    that an estimate of s carries, and the weights would remove that too.
    """

    position: Position
    borders: Tensor | None
    """A number is balanced as classes, which these divide."""
    propensity: Ensemble
    """p(y | s, u)"""
    shares: Tensor
    """p(y)"""
    equal_classes: bool

    @classmethod
    def fit(cls, position: Position, rows: Rows, equal_classes: bool = False) -> Self:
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


def _as_classes(rows: Rows, position: Position, borders: Tensor | None) -> Rows:
    """Give each domain its own intercept and slopes, which the penalty draws to common ones."""
    rows = rows.to(CPU)
    s, domain = position(rows), one_hot(rows.u, len(rows.domains))
    seen = rows.with_x(torch.cat([s, domain, (s[..., None] * domain[:, None]).flatten(1)], 1))
    if borders is None:
        return seen
    return replace(seen, y=torch.bucketize(rows.y, borders), classes=len(borders) + 1)


Step = Projection | Balancing
WithScores = Callable[[Rows], Rows]
"""Gives rows the label scores that were learnt under their weights."""


@dataclass(frozen=True)
class Remedy:
    """Latents to leave out, and what keeps a learner from finding the shortcut in the others.

    A `Projection` takes out what leaks into them linearly, and `Balancing` makes useless what
    leaks in any other way.
    """

    dropped: list[int] = field(default_factory=list)
    steps: tuple[Step, ...] = ()
    axes: tuple[Tensor, ...] = ()
    """Each (latents, axes): where a shortcut lies that is neither left out nor projected out."""

    def __add__(self, later: "Remedy") -> "Remedy":
        dropped = sorted({*self.dropped, *later.dropped})
        return Remedy(dropped, self.steps + later.steps, self.axes + later.axes)

    def __call__(self, rows: Rows, with_scores: WithScores | None = None) -> Rows:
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
