"""Table 2: CelebA with a second attribute as a shortcut, on frozen ResNet-18 features."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from cmbrl.datasets.celeba import CONTROL, DEGENERATE_SETTINGS, SOUND_SETTINGS
from cmbrl.evaluation.scores import scores
from cmbrl.flows.sweep.results import named_scores
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.protocol import base_rate
from cmbrl.nn.folds import Folds
from cmbrl.params.schema import Params
from cmbrl.runtime import one_thread
from cmbrl.storage import Json

NARROW, WIDE = "0.95/0.85", "0.95/0.65"
MAIN = ("erm", "oracle", "cmbrl")
BASELINES = ("groupdro", "mldg", "coral", "mmd", "dann", "mixup", "icarl")
"""Those of the paper's table."""
IMAGES = {"backbone": "timm/resnet18.a1_in1k", "side": 128}


def trials(bench: Bench) -> Iterator[Trial]:
    lab = Lab()
    for seed, setting in product(bench.seeds(2), (CONTROL, *SOUND_SETTINGS, *DEGENERATE_SETTINGS)):
        for agreement in (NARROW, WIDE):
            data = {"source": "celeba", "setting": f"{setting}/{agreement}"}
            values = {"data": data, "data.folder": bench.copy_of("celeba"), "images": IMAGES}
            first = seed == bench.first_seed or bench.seed_count is not None
            if not first and setting in DEGENERATE_SETTINGS:
                continue
            every = first and agreement == NARROW and setting != CONTROL
            for method in MAIN + BASELINES * every:
                key = {"setting": setting, "agreement": agreement, "method": method, "seed": seed}
                if method == "oracle":
                    yield Trial(key, partial(_oracle, lab, bench.params(seed, values)))
                else:
                    params = bench.params(seed, {**values, "method": method})
                    yield Trial(key, partial(lab.scores, params))


def _oracle(lab: Lab, params: Params) -> Json:
    """The correction on all features, with the true p(y | attribute, domain) as its offset."""
    dataset, prepared = lab.data(params)
    rows, attribute = prepared.training, torch.as_tensor(dataset.truth)
    cell = 2 * rows.u + attribute[rows.origin]
    counts = torch.bincount(2 * cell + rows.y, minlength=4 * len(rows.domains)).view(-1, 2) + 0.5
    offset, folds = counts.log().log_softmax(1)[cell], params.predictor.folds
    with one_thread():
        learner = NetworkLearner(params.predictor)
        fit = learner.fit(rows, Folds(rows, folds, params.seed), params.seed, offset)
    test = prepared.test
    output = fit.ensemble.outputs(test.x) + base_rate(rows)
    found = scores(output, test, prepared.preprocessing.target)
    cells = [
        " ".join(map(str, np.bincount(2 * part.y + attribute[part.origin], minlength=4)))
        for part in (rows, test)
    ]
    return {**named_scores(found), "training_cells": cells[0], "unseen_cells": cells[1]}
