"""Hold out validation rows from the training domains."""

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array
from cmbrl.utils.runtime import numpy_generator

MAX_VALIDATION_ROWS = 5_000


def group_numbers(group: Array | None, rows: int) -> Array:
    """Number the groups in order of appearance. A row without a group is a group of its own."""
    numbers = np.full(rows, -1) if group is None else pd.factorize(group)[0]
    alone = numbers < 0
    numbers[alone] = numbers.max(initial=-1) + 1 + np.arange(alone.sum())
    return numbers


def validation_mask(groups: Array, strata: Array, share: float, seed: int) -> Array:
    """Choose whole groups, in the same share from each stratum. Rounding favours training."""
    share = min(share, MAX_VALIDATION_ROWS / len(groups))
    first_rows = np.unique(groups, return_index=True)[1]
    shuffled = numpy_generator(seed, "validation").permutation(first_rows)
    rank = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    chosen = np.floor((rank + 1) * share + 1e-9) > np.floor(rank * share + 1e-9)
    return np.isin(groups, groups[shuffled[chosen]])
