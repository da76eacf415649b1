"""Decide how many of the latents outside the blanket a learner can do without."""

from collections.abc import Callable

from torch import Tensor

from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.linear import ridge
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.rows import Rows

MARGIN = 0.002
"""Pruning may cost this share of the error."""
SELECTION_PENALTY, SELECTION_PENALTY_HIGH_DIM = 0.5, 3.0


def smallest_harmless(
    selections: list[list[int]], rows: Rows, predict: Callable[[list[int]], Tensor]
) -> list[int]:
    """Choose the first selection that is shown to lose nothing, or else the last, which is largest.

    `predict` gives the held-out outputs of a model that reads only those columns. The tests chose
    the blanket on these very rows, which makes its loss optimistic. So a penalty is added to it, in
    proportion to the squared change in the predictions. Its gain is also capped at that change,
    which is what it would gain if the other columns were pure noise.
    """
    widest = selections[-1]
    if selections[0] == widest:
        return widest
    whole, target = expected(predict(widest)), observed(rows.y, rows.classes or 1)
    allowed = MARGIN * rows.weighted((target - whole).square().sum(1)).mean()
    groups = Groups.at_least(MIN_GROUPS, rows.group)
    is_wide = rows.hints.many_weak_features and not rows.hints.identified
    penalty = SELECTION_PENALTY_HIGH_DIM if is_wide else SELECTION_PENALTY
    for columns in selections:
        if columns == widest:
            break
        pruned = expected(predict(columns))
        change = rows.weighted((whole - pruned).square().sum(1))
        lost = rows.weighted(((target - pruned) ** 2 - (target - whole) ** 2).sum(1))
        lost += penalty * change
        least = (penalty - 1) * change.mean()
        standard_error = groups.sums(lost - lost.mean()).norm() / len(rows)
        if lost.mean().maximum(least) + standard_error <= allowed:
            return columns
    return widest


def whole_columns(latents: list[int], rows: Rows) -> list[int]:
    """Add the rest of each of the user's columns, so that no two of its categories look alike."""
    chosen = set(latents)
    return sorted(i for source in rows.by_source() if chosen.intersection(source) for i in source)


def inferred_from(x: Tensor, columns: list[int]) -> Tensor:
    """Replace the other columns by their regression on these, which a refit could learn too."""
    return x if len(columns) == x.shape[1] else filler(x, columns)(x[:, columns])


def filler(x: Tensor, columns: list[int]) -> Callable[[Tensor], Tensor]:
    """Regress all columns on these, and return the function that fills in the others."""
    centre = x.mean(0)
    known = x[:, columns] - centre[columns]
    weights = ridge(known, x, penalty=1 + len(columns))

    def fill(given: Tensor) -> Tensor:
        filled = centre + (given - centre[columns]) @ weights
        filled[:, columns] = given
        return filled

    return fill
