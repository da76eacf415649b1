"""How often something is removed from tables whose domains differ only in harmless ways."""

import warnings
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.forms import without_shortcut
from benchmarks.own_data.real import fitted, verdict
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator


def _case(bench: Bench, seed: int) -> Json:
    rng, most = numpy_generator(seed, "no shortcut"), bench.size(10_000, toy=300)
    split, groups = without_shortcut(rng, seed % 2 == 1, most)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = fitted(split, bench, seed, groups)
    about = {"rows": len(split.y), "classes": split.classes or 0, "grouped": groups is not None}
    return about | verdict(model)


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(100):
        yield Trial({"seed": seed}, partial(_case, bench, seed))
