"""Rows of one group, such as a patient's visits, are not independent. Tests count groups."""

import torch
from torch import Tensor

MIN_GROUPS = 30
"""Fewer could show the blanket's tests no dependence at all, so those then count rows."""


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
