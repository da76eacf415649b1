"""The peers on the real tables. They are measured once, and not after each change."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.own_data import peers
from benchmarks.own_data.splits import real_splits
from benchmarks.pages.tables import Results

AUTOGLUON_SECONDS = 30


def _seconds_for(bench: Bench, table: str) -> float:
    """Give AutoGluon as long as cmbrl's recorded fits on that table took, if that is longer."""
    own = Results(bench.results).average("real", "seconds", table=table)
    return own if own > AUTOGLUON_SECONDS else AUTOGLUON_SECONDS


def trials(bench: Bench) -> Iterator[Trial]:
    """AutoGluon runs if the data folder holds a virtual environment named `autogluon`."""
    for seed in bench.seeds(1):
        models = {name: partial(getattr(peers, name), seed=seed) for name in ("boosting", "linear")}
        if (python := bench.data / "autogluon/bin/python").exists():
            models["autogluon"] = partial(peers.autogluon, python=python)
        for name, model in models.items():
            for key, split in real_splits(bench.file("real"), seed):
                limit = (
                    {"seconds": _seconds_for(bench, key["table"])} if name == "autogluon" else {}
                )
                yield Trial({**key, "model": name}, partial(split.measure, partial(model, **limit)))
