"""The tests' blanket costs no learner accuracy, unless the user holds the learner to it."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from cmbrl import CMBRLRegressor
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.phase import fit_predictor
from cmbrl.predictor.tuning import choose_learner
from tests.support import rows_of

SHORT = {"blanket.max_steps": 150, "predictor.max_steps": 300, "predictor.hidden": 16}


def weak_causes(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 12))
    return x, x @ np.r_[0.8, np.full(11, 0.1)] + rng.normal(size=rows)


@pytest.mark.parametrize("learner", ["linear", "boosting", "network", "sklearn.linear_model:Ridge"])
def test_a_blanket_is_widened_to_a_cause_that_it_missed(learner):
    rng = np.random.default_rng(100)
    x = rng.normal(size=(1_000, 3))
    rows = rows_of(x, (x[:, 0] + 0.5 * x[:, 1] + rng.normal(size=len(x))) / 1.5)
    params = PredictorParams(learner, correction=False, hidden=16, max_steps=300)
    selections = [[0], [0, 1], [0, 1, 2]]
    fitted = fit_predictor(rows, choose_learner(params, "regression"), params, 0, selections)
    assert 1 in fitted.predictor.blanket


def test_weak_causes_are_worth_as_much_as_to_a_plain_regression():
    new, losses = weak_causes(99, 20_000), []
    for seed in range(100, 104):
        x, y = weak_causes(seed, 500)
        model = CMBRLRegressor(learner="linear", params=SHORT, random_state=0)
        model.fit(x, y, np.arange(len(y)) % 2)
        losses.append(LinearRegression().fit(x, y).score(*new) - model.score(*new))
    assert np.mean(losses) < 0.005


def test_noise_is_still_pruned_for_a_learner_that_it_harms():
    rng = np.random.default_rng(100)
    x = rng.normal(size=(1_000, 20))
    model = CMBRLRegressor(learner=KNeighborsRegressor(20), params=SHORT, random_state=0)
    model.fit(x, rng.normal(x[:, 0], 0.5), np.arange(len(x)) % 2)
    assert len(model.get_feature_names_out()) <= 3


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("cmbrl", {"blanket.lenient": False}),
        ("cmbrl-paper", {"latent.encoder": "identity", "blanket.threshold": 0.05}),
    ],
)
def test_the_paper_and_a_strict_user_get_the_tests_blanket_alone(method, params):
    x, y = weak_causes(100, 500)
    model = CMBRLRegressor(method, learner="linear", params=SHORT | params, random_state=0)
    assert 1 <= len(model.fit(x, y, np.arange(len(y)) % 2).get_feature_names_out()) <= 6
