"""Features that are too many to be columns, such as TF-IDF, and the linear maps that reduce them.

A reader makes columns of their main directions, the topics, and hands on the features themselves.
Phase III learns scores for the label from those (`predictor/scores.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from cmbrl.inputs.dataset import Array
from cmbrl.nn.unmixing import Unmixing
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, one_thread

Matrix = Any
"""A dense array or a CSR array, with a row for each row of the data."""

TOPICS = 16
MAX_FEATURES = 100_000


@dataclass(frozen=True)
class LinearMap:
    """Computes a few columns as `matrix @ weights + intercept`."""

    name: str
    source: int | None
    """The number of the reader's matrix that it reads. None stands for the scaled inputs."""
    weights: Array
    intercept: Array

    def __call__(self, matrix: Matrix) -> Array:
        return matrix @ self.weights.astype(matrix.dtype) + self.intercept

    @property
    def names(self) -> list[str]:
        """A name for each of its columns."""
        count = len(self.intercept)
        return [self.name] if count == 1 else [f"{self.name} {i + 1}" for i in range(count)]


@dataclass(frozen=True)
class WideFeatures:
    """A matrix from which Phase III learns label scores."""

    name: str
    source: int | None
    """The scores' map gets this name and this source."""
    matrix: Matrix
    topics: list[int] = field(default_factory=list)
    """The columns that hold the topics of the same text or sparse matrix, counted from the end."""
    topic_weights: Array | None = None
    """The map from the features to those columns, if the topics come from this matrix."""
    basis: Array | None = None
    """If the features are principal components of the scaled inputs, their directions."""
    encoded: int = 0
    """The latents hold so many of the first features already. The scores add to those."""

    def take(self, rows: Array) -> Self:
        return replace(self, matrix=self.matrix[rows])


def stacked(parts: Sequence[WideFeatures]) -> WideFeatures:
    """Join the same features of several sets of rows."""
    join = sparse.vstack if sparse.issparse(parts[0].matrix) else np.vstack
    return replace(parts[0], matrix=join([part.matrix for part in parts]))


def people_of(matrix: sparse.csr_array, labels: Rows) -> Array:
    """Number the person behind each row, from 0: its group, if the user named groups.

    Otherwise rows that use the same columns may be copies of one person's note, or a stock answer
    of many. It then takes `MIN_PEOPLE` copies to count as one more person.
    """
    groups, person = np.unique(labels.group.numpy(), return_inverse=True)
    if len(groups) < len(labels):
        return person
    used = (matrix != 0).sorted_indices()
    patterns = [row.tobytes() for row in np.split(used.indices, used.indptr[1:-1])]
    pattern = pd.factorize(np.array(patterns, dtype=object))[0]
    people = np.maximum(np.bincount(pattern) // MIN_PEOPLE, 1)
    copy = pd.Series(pattern).groupby(pattern).cumcount().to_numpy()
    return (people.cumsum() - people)[pattern] + copy % people[pattern]


def common_columns(matrix: sparse.csr_array, person: Array, limit: int = MAX_FEATURES) -> Array:
    """List the commonest columns of those that `MIN_PEOPLE` people or more use."""
    rows = np.arange(len(person))
    by_person = sparse.csr_array((np.ones(len(rows), bool), (person, rows))) @ (matrix != 0)
    columns, users = np.unique(by_person.indices, return_counts=True)
    best = np.argsort(-users, kind="stable")[: min(limit, (users >= MIN_PEOPLE).sum())]
    return columns[np.sort(best)].astype(np.int64)


def main_directions(matrix: Matrix, count: int, seed: int) -> Array:
    """Find the first right singular vectors, as (features, count)."""
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(matrix, count, random_state=derive_seed(seed, "components") % 2**32)[2].T


@one_thread()
def fit_topics(
    name: str, source: int, matrix: Matrix, labels: Rows, person: Array, seed: int
) -> LinearMap:
    """Find the directions in which the rows vary most, and rotate them as Phase I does its latents.

    Every person weighs the same, and there are `MIN_PEOPLE` for each direction. With as many
    directions as people, they would span those people's rows exactly.
    """
    row_counts = np.bincount(person)
    count = min(TOPICS, len(row_counts) // MIN_PEOPLE, matrix.shape[1])
    main = main_directions(sparse.diags_array(row_counts[person] ** -0.5) @ matrix, count, seed)
    values = torch.from_numpy(matrix @ main).float()
    rotation = Unmixing.fit(labels.with_x(values), seed, linear=True).flow.matrix.numpy()
    weights = (main @ rotation).astype(np.float32)
    return LinearMap(name, source, weights, np.zeros(count, np.float32))
