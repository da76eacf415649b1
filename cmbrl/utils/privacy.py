"""The rule for what is stored or shared: several people stand behind every value.

A person is a group of rows if the user named groups, and otherwise a row.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

MIN_PEOPLE = 5
Name = TypeVar("Name")


def count_people(person: NDArray[Any]) -> int:
    return len(pd.unique(person))


def too_small(parts: Mapping[Name, NDArray[Any]], person: NDArray[Any]) -> list[Name]:
    """Name the parts whose figures must be pooled or withheld, where the whole's are shared.

    `parts` holds the positions of each part's rows, and must cover the whole. The result is the
    parts of under `MIN_PEOPLE` people. If they are too few even together, the whole less the other
    parts would give them away, so the next smallest part comes last (complementary suppression).

    >>> parts = {"F": np.arange(9), "M": np.arange(9, 15), "X": np.array([15])}
    >>> too_small(parts, person=np.arange(16))
    ['X', 'M']
    """
    people = {name: count_people(person[rows]) for name, rows in parts.items() if len(rows)}
    small = [name for name, count in people.items() if count < MIN_PEOPLE]
    if small and count_people(np.concatenate([person[parts[name]] for name in small])) < MIN_PEOPLE:
        others = [name for name, count in people.items() if count >= MIN_PEOPLE]
        small += sorted(others, key=people.__getitem__)[:1]
    return small


def can_be_singled_out(
    partitions: Iterable[Mapping[Any, NDArray[Any]]], person: NDArray[Any]
) -> bool:
    """Say whether sums over the parts of several partitions might give a few people away.

    A region's sum less those of its wards may leave one patient. If some combination of the parts
    leaves only k people, one of them has a leverage of 1 / k or more in a regression on the parts.

    >>> sex = {"F": np.arange(10), "M": np.arange(10, 20)}
    >>> gender = {"woman": np.arange(11), "man": np.arange(11, 20)}
    >>> can_be_singled_out([sex, gender], person=np.arange(20))
    True
    """
    columns, count = [], 0
    for parts in partitions:
        columns.append(np.zeros(len(person), dtype=int))
        for rows in parts.values():
            columns[-1][rows], count = count, count + 1
    # A person's rows that lie in the same parts count once.
    cells = pd.DataFrame(np.column_stack([*columns, person])).drop_duplicates().to_numpy()[:, :-1]
    starts = np.arange(len(cells) + 1) * len(columns)
    design = sparse.csr_array((np.ones(cells.size), cells.ravel(), starts), (len(cells), count))
    inverse = np.linalg.pinv((design.T @ design).toarray(), 1e-10, hermitian=True)
    leverage = sum(inverse[first, second] for first in cells.T for second in cells.T)
    return bool(np.max(leverage) > 1 / (MIN_PEOPLE - 1) - 1e-9)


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
