"""Rows of one group, such as a patient's visits, are not independent. Tests count groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows

MIN_GROUPS = 30
"""Fewer could show the blanket's tests no dependence at all, so those then count rows."""
Array = NDArray[Any]
MIN_PEOPLE_TO_CORRELATE = 10
"""With fewer, the rows of a person are taken to be copies."""


def sums_by(index: Tensor, values: Tensor, count: int | None = None) -> Tensor:
    """Sum the rows of `values` that share an index, for each index below `count`.

    >>> sums_by(torch.tensor([0, 2, 0]), torch.tensor([1, 2, 3]))
    tensor([4, 0, 2])
    """
    count = int(index.max()) + 1 if count is None else count
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)


class Groups:
    """The groups of some rows, for variances that allow any dependence within a group."""

    def __init__(self, group: Tensor) -> None:
        distinct, self.index = group.unique(return_inverse=True)
        self.count = len(distinct)

    @classmethod
    def at_least(cls, count: int, group: Tensor) -> "Groups":
        """Find the groups, if there are enough.

        With fewer groups than `count`, treat every row as a group of its own.
        """
        groups = cls(group)
        return groups if groups.count >= count else cls(torch.arange(len(group)).to(group))

    @property
    def repeat(self) -> bool:
        return self.count < len(self.index)

    def sums(self, values: Tensor) -> Tensor:
        """Sum each group's rows."""
        if not self.repeat:
            return values
        return sums_by(self.index, values, self.count)

    def design_effect(self, scores: Tensor) -> Tensor:
        """Estimate how many times the groups raise the variance of each column's sum.

        `scores` has a row for each row, and mean zero. Ten copies of every row give 10, and the
        result is never below 1. Fitting a slope and an intercept has used up two groups' worth.
        """
        if not self.repeat:
            return scores.new_ones(scores.shape[1:])
        ratio = self.sums(scores).square().sum(0) / scores.square().sum(0).clamp(min=1e-300)
        return (ratio * self.count / max(self.count - 2, 1)).clamp(min=1)


@dataclass(frozen=True)
class Design:
    """The person and the sampling weight of each row. A person is a group, or else a row.

    With weights w, their sums W for each person, and a correlation r between the rows of a person,
    a weighted mean is as precise as that of this many independent rows (Kish's design effect):

        sum(w)^2 / (r sum(W^2) + (1 - r) sum(w^2))
    """

    person: Array
    weight: Array
    """Positive. Only ratios matter."""

    @classmethod
    def of(cls, rows: int, person: Array | None = None, weight: Array | None = None) -> Self:
        person = np.arange(rows) if person is None else person
        return cls(person, np.ones(rows) if weight is None else weight / weight.max(initial=0))

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        weight = None if rows.weight is None else as_array(rows.weight)
        return cls.of(len(rows), as_array(rows.group), weight)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.person[rows], self.weight[rows])

    @cached_property
    def index(self) -> Array:
        """Each row's person, numbered from 0 without gaps."""
        return np.unique(self.person, return_inverse=True)[1]

    @property
    def people(self) -> int:
        return int(self.index.max(initial=-1)) + 1

    def totals(self, values: Array) -> Array:
        """Sum each person's rows."""
        rows = np.arange(len(self.index))
        return sparse.csr_array((np.ones(len(rows), np.float32), (self.index, rows))) @ values

    def effective_size(self, correlation: float = 1.0) -> float:
        """Count the independent rows that these are worth. By default a person's are copies."""
        if not len(self.weight):
            return 0.0
        own = self.totals(self.weight)
        squares = correlation * (own @ own) + (1 - correlation) * (self.weight @ self.weight)
        return float(self.weight.sum() ** 2 / squares)

    def correlation(self, values: Array) -> float:
        """Estimate the intraclass correlation of (rows, columns), with each person counted once."""
        if not MIN_PEOPLE_TO_CORRELATE <= self.people < len(values):
            return 1.0
        sizes = np.bincount(self.index)
        means = self.totals(values) / sizes[:, None]
        squares = self.totals(np.einsum("ij,ij->i", values, values, dtype=float))
        spread = (squares / sizes - np.square(means).sum(1)).clip(0)
        within = (spread * sizes)[sizes > 1] / (sizes[sizes > 1] - 1)
        total = means.var(0, ddof=1).sum() + spread.mean()
        return float(np.clip(1 - within.mean() / (total + 1e-12), 0, 1))

    def counts(self, *values: Array) -> Array:
        """Scale the weights to add up to the effective size, for the most correlated `values`.

        A likelihood with these weights is as sure as the rows allow (Rao and Scott's correction).
        """
        size = self.effective_size(max(map(self.correlation, values), default=1.0))
        return self.weight * (size / (self.weight.sum() or 1))
