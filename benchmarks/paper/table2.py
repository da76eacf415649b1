"""Table 2: CelebA with a second attribute as a shortcut, on frozen ResNet-18 features."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.paper.tuning import DOMAINBED, SETTINGS, Settings, bounded, tuned
from cmbrl.datasets.celeba import CONTROL, DEGENERATE_SETTINGS, SOUND_SETTINGS
from cmbrl.flows.sweep.results import named_scores
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

NARROW, WIDE = "0.95/0.85", "0.95/0.65"
MAIN = ("erm", "oracle", "cmbrl")
BASELINES = ("groupdro", "mldg", "coral", "mmd", "dann", "mixup", "causalrep", "ctrans", "icarl")
"""Those of the paper's table."""
TUNED = ("cmbrl-paper", "erm", *BASELINES)
IMAGES = {"backbone": "timm/resnet18.a1_in1k", "side": 128}
STEPS = 500
BALANCED = "balanced_accuracy"


def trials(bench: Bench) -> Iterator[Trial]:
    """The methods are tuned and compared on the first seed of the paper's seven settings."""

    def run(fixed: Json, seed: int, values: Json) -> Json:
        if fixed["method"] == "oracle":
            return _oracle(bench, bench.params(seed, DOMAINBED | fixed | {"method": "erm"}))
        return bench.scores(bench.params(seed, DOMAINBED | fixed | values))

    for seed, setting in product(bench.seeds(2), (CONTROL, *SOUND_SETTINGS, *DEGENERATE_SETTINGS)):
        first = seed == bench.first_seed
        if setting in DEGENERATE_SETTINGS and not (first or bench.seed_count):
            continue
        for agreement in (NARROW, WIDE):
            data = {"source": "celeba", "setting": f"{setting}/{agreement}"}
            fixed = {"data": data, "data.folder": bench.copy_of("celeba"), "images": IMAGES}
            methods: dict[str, Settings] = {name: [{}] for name in MAIN}
            if first and agreement == NARROW and setting != CONTROL:
                methods |= {name: SETTINGS[name] for name in TUNED}
            for method, settings in methods.items():
                key = {"setting": setting, "agreement": agreement, "method": method}
                yield from tuned(
                    bench, key, settings, seed, partial(run, fixed | bounded(method, STEPS))
                )


def _oracle(bench: Bench, params: Params) -> Json:
    """The network on all features, with the attribute of every row named as a nuisance."""
    dataset = bench.dataset(params)
    attribute = np.asarray(dataset.truth)
    dataset = replace(dataset, nuisance=pd.DataFrame({"attribute": attribute.astype(float)}))
    job = Job(params, lambda: dataset, scores_only=True).run_all()
    rows, test, found = job.rows("training"), job.rows("test"), job.evaluation.metrics["test"]
    cells = [
        " ".join(
            map(str, np.bincount(2 * part.y.numpy() + attribute[part.origin.numpy()], minlength=4))
        )
        for part in (rows, test)
    ]
    return {**named_scores(found), "training_cells": cells[0], "unseen_cells": cells[1]}
