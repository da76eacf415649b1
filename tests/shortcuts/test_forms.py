"""Shortcuts of each form are removed, and `shortcuts_` says what happened."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest

from benchmarks.own_data import forms
from benchmarks.own_data.peers import predictions
from cmbrl import CMBRLClassifier, CMBRLRegressor, load
from cmbrl.report.run_summary import summary_lines
from cmbrl.steps.job import Job
from tests.support import quick

SHORT = {"blanket.test": "none", "predictor.max_steps": 900, "predictor.folds": 3}
SLOW = pytest.mark.slow


@cache
def planted(form, classes, learner="auto", keep=()):
    """An empty cell tells less than a number, so its unsteadiness takes more rows to show."""
    rng, rows = np.random.default_rng(200), 10_000 if form == "missingness" else 6_000
    split, _ = forms.plant(form, *forms.synthetic(rng, rows, classes), classes, rng)
    kind = CMBRLClassifier if classes else CMBRLRegressor
    model = kind(learner=learner, params=SHORT | {"data.keep": list(keep)}, random_state=0)
    return model.fit(split.x[split.seen], split.y[split.seen], split.domain[split.seen]), split


def skill(model, split):
    return split.scores(predictions(model, split))["skill"]


@pytest.mark.parametrize(
    ("form", "classes", "learner"),
    [
        ("missingness", None, "auto"),
        ("category", 2, "linear"),
        ("many weak", None, "linear"),
        ("marker", 2, "linear"),
        ("column", 3, "linear"),
        ("offsetting", None, "linear"),
        ("offsetting", 2, "linear"),
        *(
            pytest.param(form, classes, "auto", marks=SLOW)
            for form, classes in [("interaction", 2), ("spread", None), ("marker", None)]
        ),
    ],
)
def test_the_planted_columns_and_no_others_are_removed(form, classes, learner):
    model, split = planted(form, classes, learner)
    found = model.shortcuts_
    assert model.invariance_["status"] == "corrected"
    assert set(found["name"]) == set(split.x.filter(like="planted"))
    assert set(found["kind"]) == {"marker" if form == "marker" else "column"}
    assert found["removed"].all()
    assert (found["p_value"] < 0.01).all()
    assert (found["cost"] > 0).all()
    honest = split.x.drop(columns=found["name"])
    assert model.predict(honest).tolist() == model.predict(split.x).tolist()
    assert skill(model, split) > 0.12


@pytest.mark.parametrize("classes", [2, None])
def test_a_batch_effect_is_taken_out_and_its_columns_stay(classes, tmp_path):
    model, split = planted("batch effect", classes, "linear")
    assert model.shortcuts_[["kind", "removed"]].to_numpy().tolist() == [["direction", True]]
    assert model.invariance_["left_out"] == []
    assert skill(model, split) > skill(*planted("none", classes, "linear")) - 0.08
    model.save(tmp_path)
    loaded = load(tmp_path)
    assert predictions(loaded, split).tolist() == predictions(model, split).tolist()
    pd.testing.assert_frame_equal(loaded.shortcuts_, model.shortcuts_)


def test_the_cost_is_the_rise_of_the_held_out_error():
    """The shortcut's mean strength is 1.1, and a linear model leaves 55% of the variance."""
    (row,) = planted("column", None, "linear")[0].shortcuts_.itertuples()
    assert row.cost == pytest.approx(0.55 * 1.1**2 / (1 + 1 / 6), abs=0.12)
    after, before = map(int, re.findall(r"(?:explains|against) (\d+)%", row.evidence))
    assert (after, (100 - after) / (100 - before) - 1) == (
        pytest.approx(45, abs=4),
        pytest.approx(row.cost, abs=0.04),
    )
    assert "in '2' it is 3" in row.evidence  # 0.6 is 37.5% of 1.6.


@pytest.mark.parametrize("form", ["column", "marker"])
def test_a_suspect_that_the_user_keeps_is_listed_as_kept(form):
    model, _ = planted(form, 2, "linear", ("planted",))
    (row,) = model.shortcuts_.itertuples()
    assert (row.name, row.removed, np.isnan(row.cost)) == ("planted", False, True)
    assert "kept, as asked" in row.evidence
    assert "planted" in model.get_feature_names_out()


def test_without_a_shortcut_the_frame_is_empty_and_has_its_columns():
    found = planted("none", 2, "linear")[0].shortcuts_
    assert found.empty
    assert list(found) == ["name", "kind", "p_value", "removed", "cost", "evidence"]


@pytest.mark.parametrize(
    ("seed", "rows"), [(202, 4_000), *(pytest.param(s, 3_000, marks=SLOW) for s in range(300, 308))]
)
def test_a_different_shortcut_in_each_domain_is_removed(seed, rows):
    split, _ = forms.one_for_each_domain(np.random.default_rng(seed), rows, None)
    model = CMBRLRegressor(params=SHORT, random_state=0)
    model.fit(split.x[split.seen], split.y[split.seen], split.domain[split.seen])
    assert set(model.invariance_["left_out"]) == set(split.x.filter(like="planted"))
    assert skill(model, split) > 0.7


def test_a_cause_whose_spread_differs_is_no_suspect():
    rng, domain = np.random.default_rng(0), np.arange(6_000) % 3
    x = rng.normal(size=(len(domain), 4))
    x[:, 0] *= np.array([0.5, 1, 2])[domain]
    y = x[:, :3].sum(1) + rng.normal(size=len(x))
    model = CMBRLRegressor(learner="linear", params=SHORT, random_state=0).fit(x, y, domain)
    assert (model.invariance_["status"], len(model.shortcuts_)) == ("invariant", 0)


def test_a_column_that_describes_many_domains_is_kept():
    """It sets each site's level. Within a site it varies only by the error of its measurement."""
    rng, site = np.random.default_rng(0), np.arange(4_000) % 40
    altitude, cause, seen = rng.normal(size=40)[site], rng.normal(size=len(site)), site < 20
    x, y = np.c_[rng.normal(altitude, 0.1), cause], rng.normal(cause + altitude, 0.5)
    model = CMBRLRegressor(params=SHORT, random_state=0).fit(x[seen], y[seen], site[seen])
    assert not model.shortcuts_["removed"].any()
    assert model.score(x[~seen], y[~seen]) > 0.8


def test_the_verdict_names_a_kept_marker_an_untested_domain_and_zeros_for_missing(tmp_path):
    rng, site = np.random.default_rng(0), np.repeat(list("abcd"), [400, 400, 400, 30])
    age = rng.normal(size=len(site))
    ill = (age + 3 * (site == "c") + rng.logistic(size=len(site)) > 0) | (site == "d")
    chol = np.where(site == "c", 0, rng.normal(240, 50, len(site)).round())
    pd.DataFrame({"site": site, "age": age, "chol": chol, "ill": ill}).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = {"source": str(tmp_path / "t.csv"), "target": "ill", "domain": "site", "keep": ["chol"]}
    metrics = Job(quick({"data": data, "predictor.learner": "linear"})).run_all().evaluation.metrics
    text = " ".join(summary_lines(metrics, "cmbrl"))
    assert "No shortcut was found" not in text
    assert "Suspect, but kept: 'chol'." in text
    assert "Not tested, with too few rows or too little variation: 'd'." in text
    (note,) = [note for note in metrics["data"]["notes"] if "'missing'" in note]
    assert "'chol' is 0" in note
    assert "100% of those of 'c'" in note
