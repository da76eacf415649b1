"""The peers on the real tables. They do not depend on cmbrl's code, so they are measured once."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.own_data import peers
from benchmarks.own_data.splits import real_splits

AUTOGLUON_SECONDS = 30


def trials(bench: Bench) -> Iterator[Trial]:
    """AutoGluon runs if the data folder holds a virtual environment named `autogluon`."""
    for seed in bench.seeds(1):
        models = {name: partial(getattr(peers, name), seed=seed) for name in ("boosting", "linear")}
        if (python := bench.data / "autogluon/bin/python").exists():
            models["autogluon"] = partial(peers.autogluon, python=python, seconds=AUTOGLUON_SECONDS)
        for name, model in models.items():
            for key, split in real_splits(bench.file("real"), seed):
                yield Trial({**key, "model": name}, partial(split.measure, model))
