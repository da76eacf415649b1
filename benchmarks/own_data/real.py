"""The untuned default on the real tables. `real_peers` measures what it is compared with."""

import warnings
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.peers import predictions
from benchmarks.own_data.splits import Split, real_splits
from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json


def fitted(
    split: Split, bench: Bench, seed: int, groups: Array | None = None
) -> CMBRLClassifier | CMBRLRegressor:
    kind = CMBRLRegressor if split.classes is None else CMBRLClassifier
    model, seen = kind(params=bench.values, random_state=seed), split.seen
    return model.fit(split.x[seen], split.y[seen], split.domain[seen], groups)


def verdict(model: CMBRLClassifier | CMBRLRegressor) -> Json:
    removed = model.shortcuts_.loc[model.shortcuts_["removed"], "name"]
    return {"invariance": model.invariance_["status"], "removed": "; ".join(removed)}


def measure(split: Split, bench: Bench, seed: int) -> Json:
    """Score the default on the rows that were left out, and say what it removed."""
    found = {}

    def predict(split: Split) -> Array:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            found.update(verdict(model := fitted(split, bench, seed)))
            return predictions(model, split)

    return split.measure(predict) | found


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        for key, split in real_splits(bench.file("real"), seed):
            yield Trial(key, partial(measure, split, bench, seed))
