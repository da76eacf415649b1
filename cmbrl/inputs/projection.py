"""Reduce a very wide matrix to a few columns: linear scores for the label, and main directions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, one_thread

FOLDS = 5
PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.01)
"""For rows of length 1."""
MAX_SCORES = 64
"""Of more classes than this, the commonest get a score each."""
COMPONENTS = 16
MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Projection:
    """The linear map `matrix @ weights + intercept`."""

    weights: Tensor
    intercept: Tensor

    @classmethod
    def of(cls, weights: Array, intercept: Array) -> Self:
        return cls(*(torch.tensor(part, dtype=torch.float32) for part in (weights, intercept)))

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor]) -> Self:
        return cls(stored["weights"], stored["intercept"])

    def __call__(self, matrix: Any) -> Array:
        return matrix @ self.weights.double().numpy() + self.intercept.numpy()

    def names(self, stem: str) -> list[str]:
        count = len(self.intercept)
        return [stem] if count == 1 else [f"{stem} {number + 1}" for number in range(count)]


def common_columns(matrix: csr_array) -> tuple[Array, Array]:
    """List the commonest columns of those that two rows or more use, and count those rows."""
    columns, counts = np.unique(matrix.indices[matrix.data != 0], return_counts=True)
    best = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_COLUMNS, (counts > 1).sum())])
    return columns[best].astype(np.int64), counts[best]


@one_thread()
def fit_scores(matrix: Any, labels: Rows, seed: int) -> tuple[Projection, Array]:
    """Fit ridge regression to the label, or to an indicator of each class.

    Returns the average of the folds' models, and each row's score from the model that did not see
    it. Scores of seen rows would be too good, and the predictor would learn to trust them.
    """
    from sklearn.linear_model import Ridge

    y = labels.y.numpy()[:, None].astype(float)
    if labels.classes is not None:
        commonest = np.argsort(-np.bincount(labels.y, minlength=labels.classes), kind="stable")
        y = 1.0 * (y == ([1] if labels.classes == 2 else np.sort(commonest[:MAX_SCORES])))
    if not matrix.shape[1]:
        return Projection.of(np.zeros((0, y.shape[1])), np.zeros(y.shape[1])), 0 * y
    folds = Folds(labels, FOLDS, derive_seed(seed, "scores"))
    length = max((matrix * matrix).sum() / len(y), 1e-12)
    tried: list[tuple[float, Projection, Array]] = []
    for penalty in PENALTIES:
        scores, weights, intercept = (
            np.empty_like(y),
            np.zeros((matrix.shape[1], y.shape[1])),
            0 * y[0],
        )
        for training, held_out in zip(folds.training, folds.held_out, strict=True):
            model = Ridge(penalty * length).fit(matrix[training.numpy()], y[training.numpy()])
            scores[held_out.numpy()] = model.predict(matrix[held_out.numpy()]).reshape(
                -1, len(y[0])
            )
            weights += model.coef_.reshape(len(y[0]), -1).T / folds.count
            intercept += model.intercept_ / folds.count
        error = float(np.square(scores - y).mean())
        if tried and error > tried[0][0]:
            break
        tried = [(error, Projection.of(weights, intercept), scores)]
    return tried[0][1:]


@one_thread()
def fit_components(matrix: Any, seed: int) -> Projection:
    """Find the directions in which the rows vary most."""
    from sklearn.utils.extmath import randomized_svd

    if not (count := min(COMPONENTS, *matrix.shape)):
        return Projection.of(np.zeros((0, 0)), np.zeros(0))
    state = derive_seed(seed, "components") % 2**32
    return Projection.of(randomized_svd(matrix, count, random_state=state)[2].T, np.zeros(count))
