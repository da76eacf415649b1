"""Reduce a very wide matrix to a few columns: linear scores for the label, and main directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from cmbrl.inputs.dataset import Array
from cmbrl.nn.unmixing import Unmixing
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, one_thread

if TYPE_CHECKING:
    from scipy.sparse import csr_array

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


class Projected(NamedTuple):
    projection: Projection
    values: Array
    """Of the training rows, as new rows of the same domains will have them."""
    without_domain: list[Array]
    """The same for each of `domain_folds`, from fits that saw nothing of that fold."""


def side_by_side(parts: Sequence[Projected]) -> tuple[Array, list[Array]]:
    """Join the parts' `values`, and their `without_domain`."""
    by_fold = zip(*(part.without_domain for part in parts), strict=True)
    return np.hstack([part.values for part in parts]), [*map(np.hstack, by_fold)]


def people_of(matrix: "csr_array", labels: Rows) -> Array:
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


def common_columns(matrix: "csr_array", person: Array) -> Array:
    """List the commonest columns of those that `MIN_PEOPLE` people or more use."""
    from scipy.sparse import csr_array

    rows = np.arange(len(person))
    by_person = csr_array((np.ones(len(rows), bool), (person, rows))) @ (matrix != 0)
    columns, users = np.unique(by_person.indices, return_counts=True)
    best = np.argsort(-users, kind="stable")[: min(MAX_COLUMNS, (users >= MIN_PEOPLE).sum())]
    return columns[np.sort(best)].astype(np.int64)


@one_thread()
def fit_scores(matrix: Any, labels: Rows, seed: int) -> Projected:
    """Fit ridge regression to the label, or to an indicator of each class.

    The training rows' scores are cross-fitted. Scores of seen rows would be too good, and the
    predictor would learn to trust them.
    """
    from sklearn.linear_model import Ridge

    y = labels.y.numpy()[:, None].astype(float)
    if labels.classes is not None:
        commonest = np.argsort(-np.bincount(labels.y, minlength=labels.classes), kind="stable")
        y = 1.0 * (y == ([1] if labels.classes == 2 else np.sort(commonest[:MAX_SCORES])))
    weight = None if labels.weight is None else labels.weight.double().numpy()
    length = max((matrix * matrix).sum() / len(y), 1e-12)
    fold = Folds(labels, FOLDS, derive_seed(seed, "scores")).fold.numpy()

    def fit(seen: Array, penalty: float) -> Projection:
        if not (seen.any() and matrix.shape[1]):
            return Projection.of(np.zeros((matrix.shape[1], y.shape[1])), np.zeros(y.shape[1]))
        model = Ridge(penalty * length).fit(
            matrix[seen], y[seen], weight if weight is None else weight[seen]
        )
        return Projection.of(model.coef_.reshape(y.shape[1], -1).T, np.ravel(model.intercept_))

    def cross_fitted(seen: Array, penalty: float) -> Array:
        scores = np.empty_like(y)
        for number in np.unique(fold):
            scores[fold == number] = fit(seen & (fold != number), penalty)(matrix[fold == number])
        return scores

    everyone, least_error, chosen, best = np.ones(len(y), bool), np.inf, PENALTIES[0], y
    for penalty in PENALTIES:
        scores = cross_fitted(everyone, penalty)
        if (error := np.average(np.square(scores - y).mean(1), weights=weight)) > least_error:
            break
        least_error, chosen, best = error, penalty, scores
    without_domain = [
        np.where(seen[:, None], cross_fitted(seen, chosen), fit(seen, chosen)(matrix))
        for seen in _other_domains(labels, seed)
    ]
    return Projected(fit(everyone, chosen), best, without_domain)


@one_thread()
def fit_components(matrix: Any, labels: Rows, person: Array, seed: int) -> Projected:
    """Find the directions in which the rows vary most, and turn them as Phase I turns latents.

    Every person weighs the same, and there are `MIN_PEOPLE` for each direction. With as many
    directions as people, they would span those people's rows exactly.
    """
    from scipy.sparse import diags_array
    from sklearn.utils.extmath import randomized_svd

    rows_of = np.bincount(person)
    count = min(COMPONENTS, len(rows_of) // MIN_PEOPLE, matrix.shape[1])
    weighted = diags_array(rows_of[person] ** -0.5) @ matrix
    state = derive_seed(seed, "components") % 2**32
    main = randomized_svd(weighted, count, random_state=state)[2].T
    values = torch.from_numpy(matrix @ main).float()
    unmixing = Unmixing.fit(labels.with_x(values), seed, linear=True)
    directions = main @ unmixing.flow.matrix.numpy()
    projection = Projection.of(directions, np.zeros(count))

    # The directions need no label to learn that a domain's own word for praise goes with "good".
    without_domain = []
    for seen in _other_domains(labels, seed):
        basis = randomized_svd(weighted[seen], count, random_state=state)[2]
        without_domain.append(matrix @ basis.T @ (basis @ projection.weights))
    return Projected(projection, projection(matrix), without_domain)


def _other_domains(labels: Rows, seed: int) -> list[Array]:
    """Mark the rows outside each of `domain_folds`, if domains can be left out."""
    folds = domain_folds(labels, FOLDS, seed)
    numbers = np.arange(len(labels))
    return [np.isin(numbers, part.numpy()) for part in folds.training] if folds else []
