"""The final model is fitted once, on every labelled row, and the validation scores stay honest."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.neighbors import KNeighborsClassifier

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.report.run_summary import summary_lines
from cmbrl.report.run_verdict import run_verdict
from cmbrl.steps.job import Job
from cmbrl.utils.privacy import pooled_quantiles
from tests.support import QUICK, ROLES, quick

X = np.random.default_rng(0).normal(size=(600, 3))
SITE = np.arange(600) % 3


@pytest.mark.parametrize(("refit", "last"), [(True, [600]), (False, [])])
def test_one_fit_has_every_row_unless_the_protocol_holds_some_back(refit, last):
    sizes = []

    class Mean(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            sizes.append(len(y))
            return self

        def predict(self, X):
            return X[:, 0]

    params = {"blanket.test": "none", "predictor.refit": refit}
    CMBRLRegressor(learner=Mean(), params=params, random_state=0).fit(X, X[:, 0] + X[:, 1], SITE)
    assert sizes == [360] * 4 + last


def test_a_learner_that_knows_every_row_by_heart_gets_no_credit_for_it():
    y = np.random.default_rng(1).integers(2, size=len(X))
    model = CMBRLClassifier("erm", learner=KNeighborsClassifier(1), random_state=0).fit(X, y)
    assert model.score(X, y) == 1
    assert model.validation_["accuracy"] < 0.65


@pytest.mark.parametrize("method", ["cmbrl", "erm", "irm", "boosting", "linear"])
def test_the_validation_scores_are_those_of_a_model_without_those_rows(method):
    y = X[:, 0] + np.random.default_rng(1).normal(size=len(X))
    params = QUICK | {"predictor.folds": 2}
    final, held_back = (
        CMBRLRegressor(method, params=params | {"predictor.refit": refit}, random_state=0)
        for refit in (True, False)
    )
    assert final.fit(X, y, SITE).validation_ == held_back.fit(X, y, SITE).validation_
    assert not np.allclose(final.predict(X), held_back.predict(X))


@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_a_column_is_read_as_a_whole_or_not_at_all(learner):
    """Without their own indicators, the two rarer states would get one prediction."""
    rng = np.random.default_rng(0)
    state = rng.choice(["alert", "drowsy", "unconscious"], 1_500, p=[0.8, 0.15, 0.05])
    x = pd.DataFrame({"state": state, "age": rng.normal(size=len(state))})
    y = 3.0 * (state != "alert") + 0.5 * (state == "unconscious") + rng.normal(size=len(x))
    params = {"blanket.max_steps": 60, "blanket.lenient": False, "predictor.max_steps": 300}
    model = CMBRLRegressor(learner=learner, params=params, random_state=0).fit(x, y)
    assert sum(name.startswith("state") for name in model.get_feature_names_out()) == 3


def test_a_pooled_quantile_is_the_mean_of_five_people():
    values, levels = np.arange(20.0) ** 2, [0, 0.5, 1]
    assert pooled_quantiles(values, np.arange(20), levels).tolist() == [6, 146, 291]
    low, high = values[:9].mean(), values[9:].mean()  # The ninth row is the fifth person's.
    assert pooled_quantiles(values, np.arange(20) // 2, levels).tolist() == [low, high, high]
    assert np.isnan(pooled_quantiles(values, np.arange(20) // 5, levels)).all()


def test_the_blends_quantiles_are_no_rows_values(tmp_path):
    x = np.exp(2 * X[:60, :1])
    model = CMBRLRegressor(params=QUICK | {"blanket.test": "none"}, random_state=0)
    model.fit(x, np.log(x[:, 0])).save(tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "predictor.safetensors")
    (knots,) = [values for name, values in stored.items() if name.endswith("knots")]
    assert 0 < len(np.unique(knots)) <= 60 / 5
    assert np.abs(model.transform(x) - knots).min() > 1e-6


@pytest.mark.parametrize("method", ["linear", "cmbrl"])
def test_only_a_search_says_that_no_shortcut_was_found(method, hospitals):
    params = quick(ROLES, {"data.source": str(hospitals), "method": method})
    metrics = Job(params).run_all().evaluation.metrics
    assert metrics["invariance"]["status"] == "invariant"
    concerns = " ".join(concern.text for concern in run_verdict(metrics).concerns)
    assert ("not searched for shortcuts" in concerns) == (method == "linear")
    summary = " ".join(summary_lines(metrics, method))
    assert ("No shortcut was found" in summary) == (method == "cmbrl")
