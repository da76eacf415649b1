"""Reduce a very wide matrix to a few columns: linear scores for the label, and main directions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array

from cmbrl.inputs.dataset import Array
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, one_thread

FOLDS = 4
PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.01)
"""For rows of length 1."""
MAX_SCORES = 64
"""Of more classes than this, the commonest get a score each."""
COMPONENTS = 16
MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Projection:
    """The linear map `matrix @ weights + intercept`."""

    weights: Array
    intercept: Array

    @classmethod
    def of(cls, weights: Array, intercept: Array) -> Self:
        return cls(weights.astype(np.float32, order="C"), intercept.astype(np.float32))

    def __call__(self, matrix: Any) -> Array:
        return matrix @ self.weights.astype(float) + self.intercept

    def names(self, stem: str) -> list[str]:
        count = len(self.intercept)
        return [stem] if count == 1 else [f"{stem} {number + 1}" for number in range(count)]


def people_of(matrix: csr_array, labels: Rows) -> Array:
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


def common_columns(matrix: csr_array, person: Array) -> Array:
    """List the commonest columns of those that `MIN_PEOPLE` people or more use."""
    rows = np.arange(len(person))
    by_person = csr_array((np.ones(len(rows), bool), (person, rows))) @ (matrix != 0)
    columns, users = np.unique(by_person.indices, return_counts=True)
    best = np.argsort(-users, kind="stable")[: min(MAX_COLUMNS, (users >= MIN_PEOPLE).sum())]
    return columns[np.sort(best)].astype(np.int64)


@one_thread()
def fit_scores(matrix: Any, labels: Rows, seed: int) -> tuple[Projection, Array]:
    """Fit ridge regression to the label, or to an indicator of each class.

    Returns the fit to all rows, and each row's score from a fit that saw nothing of its domain, or
    with one domain, of its group. Scores of seen rows would be too good: the predictor would learn
    to trust them, and a domain that it leaves out would bring its own labels along.
    """
    from sklearn.linear_model import Ridge

    y = labels.y.numpy()[:, None].astype(float)
    if labels.classes is not None:
        commonest = np.argsort(-np.bincount(labels.y, minlength=labels.classes), kind="stable")
        y = 1.0 * (y == ([1] if labels.classes == 2 else np.sort(commonest[:MAX_SCORES])))
    if not matrix.shape[1]:
        return Projection.of(np.zeros((0, y.shape[1])), np.zeros(y.shape[1])), 0 * y
    seed = derive_seed(seed, "scores")
    folds = domain_folds(labels, FOLDS, seed) or Folds(labels, FOLDS, seed)
    length = max((matrix * matrix).sum() / len(y), 1e-12)

    # Every fit scores the typical row as 0. An intercept of its own would hold the other domains'
    # mean label, from which the predictor could work out that of the domain left out.
    typical = matrix.mean(axis=0) * ((matrix != 0).mean(axis=0) > 0.5)

    def fitted(rows: Array, penalty: float) -> tuple[Projection, Array]:
        """Return the score, and what must be added to it to predict the label."""
        model = Ridge(penalty * length).fit(matrix[rows], y[rows])
        weights = model.coef_.reshape(y.shape[1], -1).T
        return Projection.of(weights, -typical @ weights), model.intercept_ + typical @ weights

    least_error, chosen, best = np.inf, PENALTIES[0], y
    for penalty in PENALTIES:
        scores, error = np.empty_like(y), 0.0
        for training, held_out in zip(folds.training, folds.held_out, strict=True):
            (score, offset), rows = fitted(training.numpy(), penalty), held_out.numpy()
            scores[rows] = score(matrix[rows])
            error += np.square(scores[rows] + offset - y[rows]).sum()
        if error > least_error:
            break
        least_error, chosen, best = error, penalty, scores
    return fitted(np.arange(len(y)), chosen)[0], best


@one_thread()
def fit_components(matrix: Any, person: Array, seed: int) -> Projection:
    """Find the directions in which the rows vary most.

    Every person weighs the same, and there are `MIN_PEOPLE` for each direction. With as many
    directions as people, they would span those people's rows exactly.
    """
    from sklearn.utils.extmath import randomized_svd

    rows_of = np.bincount(person)
    count = min(COMPONENTS, len(rows_of) // MIN_PEOPLE, matrix.shape[1])
    weighted = diags_array(rows_of[person] ** -0.5) @ matrix
    state = derive_seed(seed, "components") % 2**32
    return Projection.of(randomized_svd(weighted, count, random_state=state)[2].T, np.zeros(count))
