"""Adapt without labels on CelebA, as `cmbrl run --adapt` does."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table2 import IMAGES, NARROW
from cmbrl.datasets.celeba import CONTROL, SOUND_SETTINGS
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json


def _case(bench: Bench, params: Params) -> Json:
    metrics = bench.job(params).evaluation.metrics
    return {
        "unadapted": metrics["test"]["balanced_accuracy"],
        "adapted": metrics["adapted"]["test"]["balanced_accuracy"],
        "steps": "; ".join(metrics["adapted"]["steps"]),
    }


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, setting in product(bench.seeds(2), (*SOUND_SETTINGS, CONTROL)):
        data = {
            "source": "celeba",
            "setting": f"{setting}/{NARROW}",
            "folder": bench.copy_of("celeba"),
        }
        params = bench.params(seed, {"data": data, "images": IMAGES, "evaluation.adapt": True})
        yield Trial({"setting": setting, "seed": seed}, partial(_case, bench, params))
