"""How an adapted model is scored: always on rows of the new domain that it did not see."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from benchmarks.own_data.splits import Split
from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.inputs.dataset import Array
from cmbrl.utils.runtime import numpy_generator

Estimator = CMBRLClassifier | CMBRLRegressor
LABELS, DRAWS, MIN_SCORED = 50, 5, 15


def halves(count: int, seed: int) -> list[tuple[Array, Array]]:
    """Pair each half of the rows, to adapt to, with the other half, to score."""
    first, second = np.array_split(numpy_generator(seed, "halves").permutation(count), 2)
    return [(first, second), (second, first)]


def cross_fitted(
    split: Split, seed: int, adapted: Callable[[pd.DataFrame, pd.DataFrame], Array]
) -> Array:
    """Predict every new row. `adapted` gets the rows that it may see, and those to predict."""
    x, pairs = split.x[~split.seen], halves(int((~split.seen).sum()), seed)
    parts = np.concatenate([adapted(x.iloc[seen], x.iloc[scored]) for seen, scored in pairs])
    return parts[np.concatenate([scored for _, scored in pairs]).argsort()]


def labelled_draws(split: Split, seed: int) -> Iterator[tuple[Array, Array]]:
    """Draw rows to adapt to, of which the first `LABELS` are labelled, and rows to score."""
    rows, rng = (~split.seen).nonzero()[0], numpy_generator(seed, "labelled")
    count = max(len(rows) // 2, LABELS)
    for _ in range(DRAWS * (len(rows) - count >= MIN_SCORED)):
        order = rng.permutation(rows)
        yield order[:count], order[count:]


def predicted(model: Estimator, x: pd.DataFrame, classes: int | None) -> Array:
    """A class that training lacked gets the probability zero."""
    if classes is None:
        return model.predict(x)
    found = np.zeros((len(x), classes))
    found[:, model.classes_] = model.predict_proba(x)
    return found


def error(prediction: Array, y: Array, classes: int | None) -> float:
    """Compute the squared error, or the Brier score."""
    truth = y[:, None] if classes is None else np.eye(classes)[y]
    return float(np.square(prediction.reshape(truth.shape) - truth).sum(1).mean()) / (
        1 + (classes == 2)
    )
