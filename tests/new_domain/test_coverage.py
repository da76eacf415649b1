"""The mean coverage of 90% intervals and sets, with ties, unequal weights and unequal groups."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.adaptation.step import PredictedRows
from cmbrl.model.conformal import Conformal
from cmbrl.utils.groups import Design
from tests.new_domain.cases import PARAMS
from tests.support import rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn(case, people, classes, rng):
    """Draw outputs, labels and their design. A fifth of the people are harder to predict."""
    hard, ones = rng.random(people) < 0.2, np.ones(people, dtype=int)
    sizes, weight = {
        "random weights": (ones, rng.lognormal(0, 1.5, people)),
        "the hard weigh more": (ones, 1 + 9 * hard),
        "random sizes": (rng.choice([1, 2, 20], people), ones),
        "the hard return more": (1 + 9 * hard, ones),
    }[case]
    person = np.arange(people).repeat(sizes)
    signal, noise = rng.normal(size=people), rng.normal(size=people) * (1 + 2 * hard)
    y = (signal + noise)[person] + 0.2 * rng.normal(size=len(person))
    output, design = signal[person, None], Design.of(len(person), person, weight[person])
    if classes:
        return output * [-1, 0, 1], np.digitize(y, [-0.7, 0.7]), design
    return output, y, design


def fitted(output, y, design):
    rows = replace(rows_of(output, y), group=torch.tensor(design.person))
    return Conformal.fit(output[:, :0], replace(rows, weight=torch.tensor(design.weight)), False)


def holds(regions, y):
    if regions.dtype == bool:
        return regions[np.arange(len(y)), y]
    return (regions[:, 0] <= y) & (y <= regions[:, 1])


@pytest.mark.parametrize("classes", [True, False], ids=["sets", "intervals"])
@pytest.mark.parametrize(
    "case", ["random weights", "the hard weigh more", "random sizes", "the hard return more"]
)
def test_unequal_weights_and_groups_keep_the_level_in_training_and_after_adapting(case, classes):
    rng, found = np.random.default_rng(0), []
    new, truth, population = drawn(case, 3_000, classes, rng)
    trained = fitted(*drawn(case, 1_000, classes, rng))
    for _ in range(60):
        output, y, design = drawn(case, 80, classes, rng)
        labelled = PredictedRows(output, output[:, :0], output, y, design)
        both = fitted(output, y, design), trained.recalibrated(labelled, output)
        found.append([holds(own.regions(new[:, :0], new, 0.9), truth) for own in both])
    for coverage in np.average(np.mean(found, 0), 1, population.weight):
        assert 0.89 < coverage < 0.98


def tied(rows, seed, classes):
    """One yes/no column, and a class or a count. Leaving out the largest error covers 87.5%."""
    rng = np.random.default_rng(seed)
    test = rng.integers(2, size=rows)
    y = 1 * (rng.random(rows) < np.array([0.4, 0.75])[test])
    return pd.DataFrame({"test": test}), y if classes else y + 3.0 * test


@cache
def tied_model(classes, seed, goal=None):
    kind, params = CMBRLClassifier if classes else CMBRLRegressor, {"evaluation.sensitivity": goal}
    model = kind(learner="linear", params=PARAMS | params, random_state=seed)
    return model.fit(*tied(2_400, seed, classes), np.arange(2_400) % 4)


def coverage_of(model, classes):
    x, y = tied(4_000, 99, classes)
    return holds(model.predict_set(x) if classes else model.predict_interval(x), y).mean()


@pytest.mark.parametrize("classes", [True, False], ids=["sets", "intervals"])
def test_tied_predictions_keep_the_level_in_training_and_after_adapting(classes):
    assert min(coverage_of(tied_model(classes, seed), classes) for seed in range(4)) >= 0.9
    for labels in (30, 50, 200):
        adapted = (tied_model(classes, 0).adapt(*tied(labels, i, classes)) for i in range(10, 25))
        assert np.mean([coverage_of(own, classes) for own in adapted]) >= 0.9


def test_a_threshold_does_not_pass_above_positives_that_tie():
    """A third of the positives have the lower probability, so 70% takes all of them."""
    x, y = tied(4_000, 99, True)
    for seed in range(4):
        assert tied_model(True, seed, 0.7).predict(x)[y == 1].mean() >= 0.7
