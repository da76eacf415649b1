"""Slopes within each domain, and Cochran's test that they are equal.

Everything is centred within its domain first, so a domain's own level never counts as a slope.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.check import chi2_tail
from cmbrl.shortcuts.pools import MIN_POOLED_ROWS, pools_of, subjects
from cmbrl.utils.outputs import expected, normal_scores, observed
from cmbrl.utils.rows import Rows

Beside = Literal["nothing", "prediction", "other columns"]
MAX_CLASSES = 20
COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Slopes:
    """Both arrays are (pools, outcomes, columns). A precision is zero where there is no slope."""

    slopes: Array
    precisions: Array

    def __getitem__(self, column: int) -> Self:
        return type(self)(self.slopes[..., [column]], self.precisions[..., [column]])

    def common(self) -> Array:
        """Average the pools' slopes, as (outcomes, columns)."""
        return (self.slopes * self.precisions).sum(0) / self.precisions.sum(0).clip(min=1e-12)

    def disagreement(self) -> Array:
        """Compute Cochran's Q, as (outcomes, columns)."""
        return (np.square(self.slopes - self.common()) * self.precisions).sum(0)

    def degrees(self) -> Array:
        return ((self.precisions > 0).sum(0) - 1).clip(min=0)

    def p_values(self) -> Array:
        """Give a value for each column, corrected for the number of outcomes."""
        tails = chi2_tail(self.disagreement(), self.degrees().clip(min=1))
        return (len(tails) * tails.min(0)).clip(max=1)

    def excess(self) -> Array:
        """Give each column's disagreement beyond what chance gives."""
        return (self.disagreement() - self.degrees()).sum(0)

    def strength(self) -> Array:
        """Give each column's squared common slope over its variance."""
        return (self.common() ** 2 * self.precisions.sum(0)).sum(0)


class Domains:
    """Fits slopes to some rows on the CPU. Values are (rows, columns, outcomes), or one for all."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.pools, self._subject = rows, pools_of(rows), subjects(rows)
        of_domain = torch.full([len(rows.domains)], len(self.pools))
        for number, pool in enumerate(self.pools):
            of_domain[pool] = number
        self._pool = of_domain[rows.u]
        self._weight = (torch.ones(len(rows)) if rows.weight is None else rows.weight).double()[
            :, None
        ]
        self._pool_of_subject = self._pool.new_zeros(int(self._subject.max()) + 1)
        self._pool_of_subject[self._subject] = self._pool
        self._tested = [0] if rows.classes is None else [1]
        if (rows.classes or 0) > 2:
            self._tested = (
                rows.y.bincount().argsort(descending=True, stable=True)[:MAX_CLASSES].tolist()
            )
        self._outcomes = observed(rows.y, rows.classes or 1)[:, self._tested].double()
        labels = self._outcomes if rows.classes else normal_scores(self._outcomes)
        self._labels = self.centred(labels)

    def by_outcome(self, output: Tensor) -> Tensor:
        """Turn outputs into the number, the log-odds, or the logits of the commonest classes."""
        if self.rows.classes == 2:
            return output.diff(dim=-1)
        return (output - output.mean(-1, keepdim=True) * bool(self.rows.classes))[..., self._tested]

    def centred(self, values: Tensor, weight: Tensor | None = None) -> Tensor:
        """Subtract each domain's mean from (rows, columns)."""
        weight = self._weight if weight is None else weight
        total, mass = (
            _sums(v, self.rows.u, len(self.rows.domains)) for v in (weight * values, weight)
        )
        return values - (total / mass.clamp(min=1e-12))[self.rows.u]

    def on_label(self, values: Tensor) -> Slopes:
        """Fit the slope of each column on the label, or for numbers on its rank's normal score.

        It is measured precisely, and a shortcut's differs. So does a cause's if its spread does.
        """
        centred = [self._weight * self.centred(part.double()) for part in values.unbind(2)]
        return self._stacked(
            [
                self._fit(label[:, None], centred[k % len(centred)], self._weight)
                for k, label in enumerate(self._labels.T)
            ]
        )

    def each_on_label(self, x: Tensor) -> Slopes:
        """Do that for the columns of (rows, columns), a few at a time."""
        parts = [self.on_label(part[..., None]) for part in x.split(COLUMNS_AT_ONCE, 1)]
        return Slopes(
            np.concatenate([part.slopes for part in parts], 2),
            np.concatenate([part.precisions for part in parts], 2),
        )

    def spread(self, values: Tensor) -> Slopes:
        """Measure how widely (rows, outcomes) scatter around their slope on the label."""
        found, weight = [], self._weight
        for label, value in zip(self._labels.T[..., None], values.T[..., None], strict=True):
            value = self.centred(value.double())
            slope = (weight * label * value).sum() / (weight * label**2).sum().clamp(min=1e-12)
            scatter = (value - slope * label).abs()
            found.append(self._fit(torch.ones_like(weight), weight * scatter, weight))
        return self._stacked(found)

    def on_residual(self, values: Tensor, output: Tensor, beside: Beside = "nothing") -> Slopes:
        """Fit the label's slope on each column beyond the prediction, by one Newton step.

        Invariance forbids that it differs between domains. `beside` says what else has a free
        slope in each domain. With the prediction, a domain that is merely harder does not differ.
        With the other columns, a column does not differ because another one does.
        """
        found, classes = [], self.rows.classes
        means = expected(output.double())[:, self._tested]
        for k, mean in enumerate(means.T[..., None]):
            variance = 1 if classes is None else (mean * (1 - mean)).clamp(min=1e-6)
            weight = self._weight * variance
            residual = weight * self.centred((self._outcomes[:, [k]] - mean) / variance, weight)
            x = self.centred(values[..., k % values.shape[2]].double(), weight)
            if beside == "prediction":
                whole = self.centred(self.by_outcome(output)[:, [k]].double(), weight)
                shared, own = (
                    _sums(weight * whole * v, self._pool, len(self.pools) + 1) for v in (x, whole)
                )
                x = x - whole * (shared / own.clamp(min=1e-12))[self._pool]
            elif beside == "other columns":
                for here in (self._pool == pool for pool in range(len(self.pools))):
                    x[here] = _beyond_each_other(x[here], weight[here])
            found.append(self._fit(x, residual, weight))
        return self._stacked(found)

    def _fit(self, x: Tensor, r: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Regress r on x in each pool. The variance is robust to unequal noise and to groups.

        With few rows that variance can be far too small, so the one of equal noise is its floor.
        """
        count = len(self.pools) + 1
        curvature = _sums(weight * x**2, self._pool, count)
        slopes = _sums(x * r, self._pool, count) / curvature.clamp(min=1e-12)
        left = r - weight * slopes[self._pool] * x
        scores = _sums(x * left, self._subject, len(self._pool_of_subject))
        robust = _sums(scores**2, self._pool_of_subject, count)
        groups = self._pool_of_subject.bincount(minlength=count)[:, None]
        noise = (left.square().sum(0) / weight.sum()).maximum(1e-2 * r.square().mean(0))
        variance = (robust * groups / (groups - 2).clamp(min=1)).maximum(noise * curvature)
        return slopes[:-1], ((curvature > 1e-6) * curvature**2 / (variance + 1e-12))[:-1]

    def _stacked(self, found: list[tuple[Tensor, Tensor]]) -> Slopes:
        """Join the outcomes. A class counts only in the pools that have enough of it."""
        slopes, precisions = (torch.stack(part, 1) for part in zip(*found, strict=True))
        if self.rows.classes:
            counts = _sums(self._outcomes, self._pool, len(self.pools) + 1)[:-1, :, None]
            precisions = precisions * (counts >= MIN_POOLED_ROWS)
        return Slopes(slopes.numpy(), precisions.numpy())


def _beyond_each_other(x: Tensor, weight: Tensor) -> Tensor:
    """Give each column's residual from its regression on the others (Frisch, Waugh and Lovell)."""
    gram = x.T @ (weight * x)
    precision = torch.linalg.inv(gram + torch.diag(1e-6 * gram.diagonal() + 1e-9))
    return x @ (precision / precision.diagonal())


def _sums(values: Tensor, index: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)
