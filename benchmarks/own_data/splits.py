"""The real tables, each with a few of its domains left out in turn."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

MAX_ROWS, LEFT_OUT = 10_000, 4


@dataclass(frozen=True)
class Split:
    x: pd.DataFrame
    y: Array
    """Numbers, or class numbers from 0."""
    domain: Array
    seen: Array
    classes: int | None

    def measure(self, model: Callable[["Split"], Array]) -> Json:
        """Time a function that trains and predicts, and score its predictions."""
        started = time.perf_counter()
        prediction = model(self)
        seconds = time.perf_counter() - started
        return {**self.scores(prediction), "seconds": seconds}

    def scores(self, prediction: Array) -> Json:
        """Score numbers, or a probability of each class, for the rows that were left out.

        `error` is the squared error or the Brier score. `skill` is 1 less its ratio to that of the
        best constant. `quality` is R² or the AUROC.
        """
        y = self.y[~self.seen]
        truth = y[:, None] if self.classes is None else np.eye(self.classes)[y]
        squares = np.square(prediction.reshape(truth.shape) - truth).sum(1).mean()
        if self.classes is None:
            quality = r2_score(y, prediction)
        else:
            ranked = [k for k in np.unique(y) if (y != k).any()]
            quality = np.mean([roc_auc_score(y == k, prediction[:, k]) for k in ranked] or np.nan)
        return {
            "error": float(squares / (2 if self.classes == 2 else 1)),
            "skill": float(1 - squares / max(truth.var(0).sum(), 1e-12)),
            "quality": float(quality),
        }


def read_real(path: Path, seed: int) -> tuple[pd.DataFrame, Array, Array, int | None]:
    """Draw at most `MAX_ROWS` rows. Returns the columns, label, domain and number of classes."""
    table = pd.read_csv(path, low_memory=False)
    drawn = np.sort(numpy_generator(seed, "rows").permutation(len(table))[:MAX_ROWS])
    table = table.iloc[drawn].reset_index(drop=True)
    y, domain = table.pop("y").to_numpy(), table.pop("domain").to_numpy(str)
    classes = Target.fit(y, "auto").classes
    return table, y if classes is None else pd.factorize(y, sort=True)[0], domain, classes


def real_splits(folder: Path, seed: int) -> Iterator[tuple[Json, Split]]:
    """Yield each split with the columns that name it."""
    for path in sorted(folder.glob("*.csv.gz")):
        x, y, domain, classes = read_real(path, seed)
        for name in numpy_generator(seed, "left out").permutation(np.unique(domain))[:LEFT_OUT]:
            key = {"table": path.name.partition(".")[0], "test_domain": name, "seed": seed}
            yield key, Split(x, y, domain, domain != name, classes)
