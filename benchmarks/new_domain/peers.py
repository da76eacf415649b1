"""Other uses of a new domain's rows, with boosting: skada's adapters, and a refit with labels."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.harness import Bench, Trial
from benchmarks.new_domain.protocol import LABELS, cross_fitted, error, labelled_draws, predicted
from benchmarks.own_data.peers import BOOSTING, dense_columns
from benchmarks.own_data.splits import Split, real_splits
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json

LABELLED_SHARE = 0.1
"""The labelled rows together weigh at least this share of the training rows."""


@threadpool_limits.wrap(1)
def _case(split: Split, seed: int) -> Json:
    coding = dense_columns(split).fit(split.x[split.seen])
    x, classes, new = coding.transform(split.x), split.classes, ~split.seen
    source, y = x[split.seen], split.y[split.seen]

    def boosted(rows: Array, labels: Array, weights: Array | None = None) -> Any:
        kind = getattr(ensemble, f"HistGradientBoosting{'Classifier' if classes else 'Regressor'}")
        return kind(**BOOSTING, random_state=seed).fit(rows, labels, weights)

    def with_adapter(name: str, seen: pd.DataFrame, scored: pd.DataFrame) -> Array:
        from skada import CORALAdapter, DiscriminatorReweightAdapter

        both, rest = np.vstack([source, x[seen.index]]), x[scored.index]
        domain = np.where(np.arange(len(both)) < len(source), 1, -2)
        if name == "coral":
            adapter = CORALAdapter()
            moved = adapter.fit_transform(both, sample_domain=domain)[: len(source)]
            rest = adapter.transform(rest, sample_domain=np.full(len(rest), -2))
            return predicted(boosted(moved, y), rest, classes)
        adapter = DiscriminatorReweightAdapter(LogisticRegression(C=0.1, max_iter=500))
        weights = adapter.fit_transform(both, sample_domain=domain)[1]["sample_weight"][
            : len(source)
        ]
        return predicted(boosted(source, y, weights / weights.mean() + 0.01), rest, classes)

    plain = boosted(source, y)
    found = {"error": error(predicted(plain, x[new], classes), split.y[new], classes)}
    for name in ("coral", "reweighting") if find_spec("skada") else ():
        found[name] = error(
            cross_fitted(split, seed, partial(with_adapter, name)), split.y[new], classes
        )
    flagged, pairs = np.column_stack([x, new]), []
    for seen, scored in list(labelled_draws(split, seed))[:2]:
        rows = np.append(split.seen.nonzero()[0], seen[:LABELS])
        if classes:  # Early stopping cannot hold out a class of one row.
            rows = rows[np.bincount(split.y[rows])[split.y[rows]] > 1]
        weights = np.where(new[rows], max(LABELLED_SHARE * len(source) / LABELS, 1), 1)
        pooled = predicted(boosted(flagged[rows], split.y[rows], weights), flagged[scored], classes)
        pairs.append(
            [
                error(p, split.y[scored], classes)
                for p in (predicted(plain, x[scored], classes), pooled)
            ]
        )
    if pairs:
        found["before_labels"], found["pooled"] = np.mean(pairs, 0).tolist()
    return found


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        for key, split in real_splits(bench.file("real"), seed):
            yield Trial(key, partial(_case, split, seed))
