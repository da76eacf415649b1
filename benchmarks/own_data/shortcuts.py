"""Each planted form of shortcut, for classes and numbers, in a synthetic and two real tables."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.own_data import forms, peers
from benchmarks.own_data.real import measure
from benchmarks.own_data.splits import MAX_ROWS, Split, read_real
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

TABLES = {
    "classes": ("synthetic", "adult_race", "rain_australia"),
    "numbers": ("synthetic", "ames_housing", "seoul_bikes"),
}
FOR_EACH_DOMAIN = "one for each domain"


def _rows(bench: Bench) -> int:
    return bench.size(MAX_ROWS, toy=400)


def _table(bench: Bench, name: str, classes: int | None, seed: int) -> tuple[pd.DataFrame, Array]:
    if name == "synthetic":
        return forms.synthetic(numpy_generator(seed, name), _rows(bench), classes)
    return read_real(bench.file(f"real/{name}.csv.gz"), seed)[:2]


def planted(bench: Bench, task: str, table: str, form: str, seed: int) -> tuple[Split, Split]:
    """Return the table with the shortcut, and without it."""
    rng, classes = numpy_generator(seed, "planted"), 2 if task == "classes" else None
    if form == FOR_EACH_DOMAIN:
        return forms.one_for_each_domain(rng, _rows(bench), classes)
    return forms.plant(form, *_table(bench, table, classes, seed), classes, rng)


def _case(bench: Bench, task: str, table: str, form: str, seed: int) -> Json:
    """The oracle is boosting on the same rows without the shortcut."""
    split, honest = planted(bench, task, table, form, seed)
    skills = [part.scores(peers.boosting(part, seed))["skill"] for part in (split, honest)]
    return measure(split, bench, seed) | dict(
        zip(("boosting", "oracle"), np.array(skills), strict=True)
    )


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, (task, tables) in product(bench.seeds(1), TABLES.items()):
        for table, form in [*product(tables, forms.FORMS), ("synthetic", FOR_EACH_DOMAIN)]:
            key = {"task": task, "table": table, "form": form, "seed": seed}
            yield Trial(key, partial(_case, bench, task, table, form, seed))
