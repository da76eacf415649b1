"""How much some rows tell, if people repeat or weights differ (Kish's design effect).

With weights w, their sums W for each person, and a correlation r between the rows of a person, a
weighted mean is as precise as that of this many independent rows:

    sum(w)^2 / (r sum(W^2) + (1 - r) sum(w^2))
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows

Array = NDArray[Any]
MIN_PEOPLE_TO_CORRELATE = 10
"""With fewer, the rows of a person are taken to be copies."""


@dataclass(frozen=True)
class Design:
    """The person and the sampling weight of each row. A person is a group, or else a row."""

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
