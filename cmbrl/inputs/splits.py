"""Hold out validation rows from the training domains."""

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array
from cmbrl.utils.folds import in_latest_period
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

MAX_VALIDATION_ROWS = 5_000


def group_numbers(group: Array | None, rows: int) -> Array:
    """Number the groups in order of appearance. A row without a group is a group of its own."""
    numbers = np.full(rows, -1) if group is None else pd.factorize(group)[0]
    alone = numbers < 0
    numbers[alone] = numbers.max(initial=-1) + 1 + np.arange(alone.sum())
    return numbers


def validation_rows(seen: Rows, share: float, seed: int) -> Array:
    """Mark the validation rows. Among periods they are of the latest, and at most half of it.

    So the models that score them have seen no later period.
    """
    groups = seen.group.numpy()
    strata = (seen.u if seen.classes is None else seen.u * seen.classes + seen.y).numpy()
    if not seen.hints.time_ordered:
        return validation_mask(groups, strata, share, seed)
    held = in_latest_period(seen.u).numpy()
    held[held] = validation_mask(groups[held], strata[held], min(share / held.mean(), 0.5), seed)
    return held


def validation_mask(groups: Array, strata: Array, share: float, seed: int) -> Array:
    """Choose whole groups, in the same share from each stratum. Rounding favours training."""
    share = min(share, MAX_VALIDATION_ROWS / len(groups))
    first_rows = np.unique(groups, return_index=True)[1]
    shuffled = numpy_generator(seed, "validation").permutation(first_rows)
    rank = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    chosen = np.floor((rank + 1) * share + 1e-9) > np.floor(rank * share + 1e-9)
    return np.isin(groups, groups[shuffled[chosen]])
