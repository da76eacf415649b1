"""Adapt without labels to the domain in which a planted shortcut is reversed."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial
from benchmarks.new_domain.protocol import cross_fitted, predicted
from benchmarks.own_data import peers
from benchmarks.own_data.real import fitted
from benchmarks.own_data.shortcuts import FOR_EACH_DOMAIN, TABLES, planted
from cmbrl.storage.records import Json

FORMS = ("column", "category", "missingness", "many weak", "batch effect", "interaction", "marker")


def _case(bench: Bench, task: str, table: str, form: str, seed: int) -> Json:
    """The oracle is boosting on the same rows without the shortcut."""
    split, honest = planted(bench, task, table, form, seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model, classes = fitted(split, bench, seed), split.classes
        plain = peers.predictions(model, split)
        adapted = cross_fitted(
            split, seed, lambda seen, rest: predicted(model.adapt(seen), rest, classes)
        )
    found = {"unadapted": plain, "adapted": adapted, "oracle": peers.boosting(honest, seed)}
    return {name: split.scores(prediction)["skill"] for name, prediction in found.items()}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, (task, tables) in product(bench.seeds(1), TABLES.items()):
        for table, form in [*product(tables, FORMS), ("synthetic", FOR_EACH_DOMAIN)]:
            key = {"task": task, "table": table, "form": form, "seed": seed}
            yield Trial(key, partial(_case, bench, task, table, form, seed))
