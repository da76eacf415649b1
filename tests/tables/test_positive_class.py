"""Sensitivity and a threshold are about the class that the user means."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.flows.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=1_500)})
EVENT = (X["a"] + RNG.normal(size=1_500) > 1.2).to_numpy()
OUTCOME = np.where(EVENT, "died", "survived")
ORDERED = pd.Categorical(OUTCOME, ["survived", "died"], ordered=True)


def fitted(y, **params):
    params = {key.replace("_", ".", 1): value for key, value in params.items()}
    return CMBRLClassifier("linear", params=params, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("y", "named", "positive"),
    [
        (OUTCOME, "died", "died"),
        (OUTCOME, " DIED", "died"),
        (ORDERED, None, "died"),
        (pd.Series(ORDERED), None, "died"),
        (np.where(EVENT, "Yes", "no"), None, "Yes"),
        (np.where(EVENT, 1, 2), 1, 1),
        (np.where(EVENT, 0, 1), 0, 0),
        (~EVENT, False, False),
        (EVENT, None, True),
    ],
)
def test_a_sensitivity_catches_the_positive_class(y, named, positive, tmp_path):
    fitted(y, data_positive=named).save(tmp_path)
    trained = fitted(y, data_positive=named, evaluation_sensitivity=0.9)
    for model in (trained, load(tmp_path).adapt(X, y, sensitivity=0.9)):
        assert np.mean(model.predict(X)[EVENT] == positive) == pytest.approx(0.9, abs=0.04)
        scores = model.evaluate(X, y).loc["all"]
        assert scores["prevalence"] == pytest.approx(EVENT.mean())
        assert scores["sensitivity"] == pytest.approx(0.9, abs=0.04)


def test_the_columns_stay_in_scikit_learns_order():
    model, high = fitted(OUTCOME, data_positive="died"), pd.DataFrame({"a": [5.0]})
    assert model.classes_.tolist() == ["died", "survived"]
    assert model.predict_proba(high)[0, 0] > 0.95
    assert model.predict_set(high).tolist() == [[True, False]]
    assert get_scorer("roc_auc")(model, X, OUTCOME) > 0.8
    assert model.coefficients_.loc["a", "odds_ratio"] > 1


@pytest.mark.parametrize("y", [OUTCOME, pd.Categorical(OUTCOME), np.where(EVENT, 1, 2)])
@pytest.mark.parametrize("goal", ["sensitivity", "specificity", "threshold"])
def test_a_goal_is_refused_where_the_class_would_be_a_guess(y, goal):
    with pytest.raises(InputError, match=r"could be either of .*--positive"):
        fitted(y, **{f"evaluation_{goal}": 0.9})
    with pytest.raises(InputError, match="could be either of"):
        fitted(y).adapt(X, y, **{goal: 0.9})


def test_a_positive_class_must_be_one_of_two():
    with pytest.raises(InputError, match="no class 'dead'"):
        fitted(OUTCOME, data_positive="dead")
    with pytest.raises(InputError, match="has 3 classes"):
        fitted(np.arange(1_500) % 3, data_positive=1)
    with pytest.raises(InputError, match="is a number"):
        CMBRLRegressor("linear", params={"data.positive": "1"}).fit(X, X["a"])


@pytest.mark.parametrize(("name", "options"), [("a.csv", ["--positive=died"]), ("a.parquet", [])])
def test_a_run_takes_it_from_the_option_or_from_the_files_order(name, options, tmp_path):
    table, path = X.assign(outcome=ORDERED), tmp_path / name
    table.to_csv(path, index=False) if options else table.to_parquet(path)
    options = [*options, "--target=outcome", "--method=linear", "--no-references"]
    assert main(["run", str(path), *options, "--sensitivity=0.9", f"--out={tmp_path}/out"]) == 0
    scores = json.loads((tmp_path / "out/metrics.json").read_bytes())["validation"]
    assert scores["prevalence"] == pytest.approx(EVENT.mean(), abs=0.01)


def test_evaluate_scores_the_largest_labels_as_they_are():
    cost = 100 + 10 * X["a"].to_numpy() + 5 * np.random.default_rng(1).normal(size=1_500)
    model = CMBRLRegressor("linear", random_state=0).fit(X, cost)
    cost[-3:] = 3_000, 3_500, 4_000
    rmse = np.sqrt(np.mean((model.predict(X) - cost) ** 2))
    assert model.evaluate(X, cost).loc["all", "rmse"] == pytest.approx(rmse)
