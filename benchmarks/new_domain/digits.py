"""Adapt without labels on Colored MNIST, to domains in which the colour means different things."""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from benchmarks.harness import Bench, Trial
from benchmarks.new_domain.protocol import halves
from benchmarks.paper.table1 import full_cmnist
from cmbrl.audit.new_rows import NewRows
from cmbrl.inputs.dataset import Array
from cmbrl.model.adapting import adapt
from cmbrl.model.trained import Model
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

AGREEMENTS = {"reversed": None, "useless": 0.5, "as in training": 0.85}
"""How often the colour agrees with the label. None keeps the benchmark's own unseen domain."""


def _case(
    bench: Bench, trained: Callable[[Params], Job], params: Params, colour: str, count: int
) -> Json:
    """Each half of the 10,000 unseen digits is scored after adapting to `count` of the other."""
    dataset, model = bench.dataset(params), trained(params).evaluation.model
    unseen = dataset.domain == dataset.test_domain
    x, y = np.asarray(dataset.x)[unseen], dataset.y[unseen]
    if (share := AGREEMENTS[colour]) is not None:
        agrees, grey = numpy_generator(params.seed, "colour").random(len(y)) < share, x.sum(1)
        x = np.zeros_like(x)
        x[np.arange(len(y)), np.where(agrees, y, 1 - y)] = grey

    def accuracy(model: Model, rows: Array) -> float:
        output = model.outputs(model.preprocessing.inputs(x[rows], "cpu")[0], "cpu")
        return float((model.decode(output) == y[rows]).mean())

    pairs = halves(len(y), params.seed)
    scores = [
        accuracy(adapt(model, NewRows.of(model, x[seen[:count]], "cpu")), rest)
        for seen, rest in pairs
    ]
    started = time.perf_counter()
    adapt(model, NewRows.of(model, x, "cpu"))
    return {
        "adapt_seconds": time.perf_counter() - started,
        "unadapted": accuracy(model, np.arange(len(y))),
        "adapted": float(np.mean(scores)),
    }


def trials(bench: Bench) -> Iterator[Trial]:
    trained = lru_cache(maxsize=1)(bench.job)
    for seed in bench.seeds(1):
        params = bench.params(seed, full_cmnist(bench))
        for colour in AGREEMENTS:
            for count in (5_000, 500):
                key = {"colour": colour, "rows": count, "seed": seed}
                yield Trial(key, partial(_case, bench, trained, params, colour, count))
