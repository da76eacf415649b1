"""The default run's Colored MNIST, and its variant with three classes through the estimator."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Bench, Trial
from cmbrl import CMBRLClassifier
from cmbrl.datasets.sources import load_dataset
from cmbrl.storage.records import Json

SEEDS = {
    "packaged": {"cmbrl": 2, "erm": 2, "cmbrl-paper": 1},
    "three-class": {"cmbrl": 2, "erm": 1},
}


def trials(bench: Bench) -> Iterator[Trial]:
    for setting, methods in SEEDS.items():
        for method, seeds in methods.items():
            for seed in bench.seeds(seeds):
                params = bench.params(seed, {"data.setting": setting, "method": method})
                run = partial(_estimated, bench, method, seed)
                key = {"setting": setting, "method": method, "seed": seed}
                yield Trial(key, partial(bench.scores, params) if setting == "packaged" else run)


def _estimated(bench: Bench, method: str, seed: int) -> Json:
    data = load_dataset(bench.params(seed, {"data.setting": "three-class"}).data, seed)
    x, y, domain, group, clean = map(
        np.asarray, (data.x, data.y, data.domain, data.group, data.truth)
    )
    seen = domain != data.test_domain
    model = CMBRLClassifier(method, params=bench.values, random_state=seed)
    model.fit(x[seen], y[seen], domain[seen], group[seen])
    return {
        "accuracy": model.score(x[~seen], y[~seen]),
        "validation_accuracy": (model.validation_ or {})["accuracy"],
        "invariance": model.invariance_["status"],
        "ceiling": float((clean == y)[~seen].mean()),
    }
