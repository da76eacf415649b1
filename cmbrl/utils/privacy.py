"""The rule for what a model may store: several people stand behind every value in it.

A person is a group of rows if the user named groups, and otherwise a row.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_PEOPLE = 5


def pooled_quantiles(values: NDArray[Any], person: NDArray[Any], levels: ArrayLike) -> NDArray[Any]:
    """Estimate quantiles by microaggregation, so that none is the value of one person.

    The sorted values are cut into blocks that each hold at least `MIN_PEOPLE` people, and a
    quantile is the mean of the block that it falls into. So the levels 0 and 1 give the means of
    the lowest and highest few people. Missing values are ignored. With too few people in all, every
    quantile is NaN.
    """
    known = ~np.isnan(values)
    order = np.argsort(values[known], kind="stable")
    ordered, people = values[known][order].astype(float), person[known][order]
    starts = _block_starts(people)
    if not len(starts):
        return np.full(np.shape(levels), np.nan)
    means = np.add.reduceat(ordered, starts) / np.diff(starts, append=len(ordered))
    means = means.clip(ordered[starts], np.maximum.reduceat(ordered, starts))  # Ties stay exact.
    return means[np.searchsorted(starts, np.asarray(levels) * len(ordered), side="right") - 1]


def _block_starts(people: NDArray[Any]) -> NDArray[np.int64]:
    """Cut a sequence into blocks of `MIN_PEOPLE` distinct people. The rest joins the last block."""
    if np.diff(np.sort(people)).all():
        return np.arange(0, len(people) - MIN_PEOPLE + 1, MIN_PEOPLE)
    ends, seen = [0], set()
    for position, someone in enumerate(people.tolist(), start=1):
        seen.add(someone)
        if len(seen) == MIN_PEOPLE:
            ends.append(position)
            seen.clear()
    return np.array(ends[:-1], dtype=np.int64)
