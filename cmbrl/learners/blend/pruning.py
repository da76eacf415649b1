"""Decide how many of the latents outside the blanket the blend can do without."""

from collections.abc import Callable

import torch
from torch import Tensor

from cmbrl.learners.protocol import expected, truth
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.rows import Rows

MARGIN = 0.002
"""Pruning may cost this share of the error."""
LUCK, LUCK_AMONG_MANY = 0.5, 3.0


def smallest_harmless(
    selections: list[list[int]], rows: Rows, predict: Callable[[Tensor], Tensor]
) -> list[int]:
    """Choose the first selection that is shown to lose nothing, or else all the columns.

    `predict` maps all columns to calibrated held-out outputs. The tests chose the blanket on these
    very rows, which flatters it. So it pays a penalty that grows with what pruning changes.
    """
    whole, target = expected(predict(rows.x), rows.classes), truth(rows)
    allowed = MARGIN * (target - whole).square().sum(1).mean()
    groups = Groups.at_least(MIN_GROUPS, rows.group)
    luck = LUCK_AMONG_MANY if rows.hints.many_faint else LUCK
    for columns in selections:
        if len(columns) == rows.x.shape[1]:
            break
        pruned = expected(predict(inferred_from(rows.x, columns)), rows.classes)
        lost = (target - pruned) ** 2 - (target - whole) ** 2 + luck * (whole - pruned) ** 2
        lost = lost.sum(1)
        standard_error = groups.sums(lost - lost.mean()).norm() / len(rows)
        if lost.mean() + standard_error <= allowed:
            return columns
    return list(range(rows.x.shape[1]))


def inferred_from(x: Tensor, columns: list[int]) -> Tensor:
    """Replace the other columns by their regression on these, which a refit could learn too."""
    return filler(x, columns)(x[:, columns])


def filler(x: Tensor, columns: list[int]) -> Callable[[Tensor], Tensor]:
    """Fit that regression, and return a function from these columns to all."""
    centre = x.mean(0)
    known = x[:, columns] - centre[columns]
    gram = (known.T @ known).double() + (1 + len(columns)) * torch.eye(len(columns))
    weights = torch.linalg.solve(gram, (known.T @ x).double()).float()

    def fill(given: Tensor) -> Tensor:
        filled = centre + (given - centre[columns]) @ weights
        filled[:, columns] = given
        return filled

    return fill
