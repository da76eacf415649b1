"""A cause is neither removed nor blamed, though its link with the label differs between domains."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.own_data import forms
from cmbrl import CMBRLClassifier, CMBRLRegressor

SHORT = {"blanket.test": "none", "predictor.max_steps": 600}
SITE = np.repeat(np.arange(4), 1_000)
SEEN = SITE < 3


def assay_table(kind):
    """The assay decides the label alike at every site, and the sites differ in severity."""
    rng = np.random.default_rng(100)
    rate = np.array([0.1, 0.5, 0.9, 0.5])[SITE] if kind == "unequal base rates" else 0.5
    sign = np.where(rng.random(len(SITE)) < rate, 1, -1)
    if kind == "three classes":
        sign = rng.integers(-1, 2, len(SITE))
    assay = sign * (0.5 + np.array([0.3, 1.5, 4, 2])[SITE] * rng.random(len(SITE)))
    symptom = rng.normal(sign * (2 if kind == "a strong symptom" else 0.5))
    x = pd.DataFrame({"assay": assay, "symptom": symptom, "noise": rng.normal(size=len(SITE))})
    if kind == "beside a shortcut":
        x["shortcut"] = rng.normal(forms.STRENGTHS[SITE] * sign)
    if kind == "a few wrong labels":
        sign = np.where(rng.random(len(SITE)) < 0.002, -sign, sign)
    return x, rng.normal(assay, 0.02) if kind == "a number" else sign


@pytest.mark.parametrize(
    ("kind", "learner"),
    [
        ("two classes", "auto"),
        ("two classes", "linear"),
        ("three classes", "linear"),
        ("unequal base rates", "linear"),
        ("a few wrong labels", "linear"),
        ("a strong symptom", "linear"),
        ("beside a shortcut", "linear"),
        ("a number", "linear"),
    ],
)
def test_an_assay_that_decides_the_label_stays(kind, learner):
    x, y = assay_table(kind)
    estimator = CMBRLRegressor if kind == "a number" else CMBRLClassifier
    model = estimator(learner=learner, params=SHORT, random_state=0)
    model.fit(x[SEEN], y[SEEN], SITE[SEEN])
    assert "assay" not in set(model.shortcuts_["name"])
    assert model.score(x[~SEEN], y[~SEEN]) > 0.99


def test_columns_that_give_the_label_away_differently_in_each_domain_are_removed():
    """The model never errs on these either, but it fails in a domain that it has not seen."""
    rng = np.random.default_rng(100)
    sign = rng.choice([-1, 1], len(SITE))
    strengths = np.array([[2, 1], [-1, 2], [1, -2], [-2, -1]])[SITE]
    x = pd.DataFrame(rng.normal(strengths * sign[:, None], 0.1), columns=["first", "second"])
    x["cause"] = rng.normal(2 * sign)
    model = CMBRLClassifier(params=SHORT, random_state=0).fit(x[SEEN], sign[SEEN], SITE[SEEN])
    assert set(model.invariance_["left_out"]) == {"first", "second"}
    assert model.score(x[~SEEN], sign[~SEEN]) == pytest.approx(0.977, abs=0.015)


def test_a_cause_whose_spread_differs_does_not_leave_with_a_shortcut():
    rng, site = np.random.default_rng(100), np.arange(9_000) % 3
    cause, steady = rng.normal(0, np.array([0.8, 1, 1.2])[site]), rng.normal(size=len(site))
    y = cause + 2 * steady + rng.logistic(size=len(site)) > 0
    shortcut = rng.normal(forms.STRENGTHS[site] * (2 * y - 1))
    x = pd.DataFrame({"cause": cause, "steady": steady, "shortcut": shortcut})
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0).fit(x, y, site)
    assert model.invariance_["left_out"] == ["shortcut"]


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_steady_cause_stays_beside_one_whose_effect_varies(seed):
    a, b, noise = np.random.default_rng(seed).normal(size=(3, 3_200))
    domain = np.arange(len(a)) % 4
    y = np.array([1, 1.5, 2, 2.5])[domain] * a + b + noise
    model = CMBRLRegressor(learner="linear", params=SHORT, random_state=0)
    assert "b" not in set(model.fit(pd.DataFrame({"a": a, "b": b}), y, domain).shortcuts_["name"])


@pytest.mark.parametrize("steady", [1, 4])
@pytest.mark.parametrize("effects", [(1, 1.5, 2, 2.5), (0.5, 1, 2, 4)], ids=str)
@pytest.mark.parametrize("estimator", [CMBRLClassifier, CMBRLRegressor])
def test_only_a_column_whose_own_effect_varies_is_named(estimator, effects, steady):
    rng, domain = np.random.default_rng(100), np.arange(8_000) % 4
    x = pd.DataFrame(rng.normal(size=(len(domain), steady))).add_prefix("b")
    a = rng.normal(size=len(domain))
    y = np.array(effects)[domain] * a + x.sum(axis=1) + rng.normal(size=len(domain))
    model = estimator(learner="linear", params=SHORT, random_state=0)
    model.fit(x.assign(a=a), y > 0 if estimator is CMBRLClassifier else y, domain)
    assert model.invariance_["status"] == "differs"
    assert set(model.shortcuts_["name"]) <= {"a"}
