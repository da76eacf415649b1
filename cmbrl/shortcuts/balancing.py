"""Inverse probability weights, under which the label is independent of a shortcut s.

    w = h(s, u) p(y) / p(y | s, u),    h = 1 / sum over k of p(k)^2 / p(k | s, u).

Any h gives that independence. This one has the least variance (the overlap weights of Li, Morgan
and Zaslavsky, 2018): where s all but decides the label, rows fade out in place of blowing up.

p is a logistic regression in each domain. A more flexible one would also find the honest signal
that an estimate of s carries, and the weights would remove that too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.protocol import Ensemble, base_rate
from cmbrl.utils.adjustment import bin_borders
from cmbrl.utils.folds import Splits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

Position = Callable[[Rows], Tensor]
"""Gives s for each row, as (rows, columns) of about unit scale."""


@dataclass(frozen=True)
class Balancing:
    """Row weights under which the label is independent of a shortcut."""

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
