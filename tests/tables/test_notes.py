"""What would spoil a model without a word is handled, and said."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.inputs.scaler import find_outliers
from tests.support import QUICK, notes_of

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(600, 3)), columns=list("abc"))
SITE = np.arange(600) % 3


def fitted(x, y, kind=CMBRLClassifier, site=SITE, groups=None, **params):
    model = kind(learner="linear", params=QUICK | params, random_state=0)
    return model, notes_of(lambda: model.fit(x, y, site, groups))


def test_clean_rows_get_no_note():
    assert fitted(X.assign(age=RNG.integers(20, 90, 600)), X["a"] > 0)[1] == ""


@pytest.mark.parametrize(("code", "rows"), [(9999, 6), (-999, 60), (123_456, 6)])
def test_a_few_extreme_values_do_not_erase_a_column(code, rows):
    clean = X.assign(a=50 + 10 * X["a"])
    model, notes = fitted(clean.assign(a=clean["a"].mask(X.index < rows, code)), X["a"] > 0)
    assert model.score(clean, X["a"] > 0) > 0.9
    assert (f"column 'a', {code} lies far" in notes) == (code != 123_456)


@pytest.mark.parametrize("values", [np.arange(100.0), np.exp(RNG.normal(size=500)), [0, 1, 9, 2]])
def test_ordinary_values_and_long_tails_hold_no_outlier(values):
    assert find_outliers(np.array(values, dtype=float)) == ([], [])


@pytest.mark.parametrize(("label", "said"), [(99_999, "Skipped 3 rows"), (123_456, "clips it")])
def test_three_absurd_labels_do_not_ruin_a_regression(label, said):
    y = 10 + 3 * X["a"]
    model, notes = fitted(X, y.mask(X.index < 3, label), CMBRLRegressor)
    assert np.abs(model.predict(X) - y).max() < 0.5
    assert said in notes
    assert "123456" not in notes


@pytest.mark.parametrize("column", ["patient_id", "k"])
def test_rows_that_repeat_a_patient_are_noticed_unless_they_are_grouped(column):
    who = np.repeat(np.arange(100), 6)
    x, y = X.iloc[who] + RNG.normal(size=(600, 3)), RNG.integers(2, size=100)[who]
    x = x.assign(**{column: 1_000 + who})
    x.iloc[1:3] = x.iloc[0]  # Copies are put in one group, which must not hide the rest.
    assert f"the column {column!r}" in fitted(x, y, site=who % 3)[1]
    assert "--group" not in fitted(x, y, site=who % 3, groups=who)[1]


def test_rows_that_are_alike_by_chance_and_a_label_that_follows_a_column_are_not():
    x = pd.DataFrame({"age": RNG.integers(30, 60, 600), "pulse": RNG.integers(60, 75, 600)})
    assert fitted(x, x["age"] > 45)[1] == ""


def test_a_column_that_repeats_the_domain_is_named():
    x = X.assign(code=10 * SITE, city=np.array(["x", "y", "z"])[SITE], near=SITE + X["b"])
    assert "says little in a new one: 'code', 'city'." in fitted(x, X["a"] > 0)[1]


def test_a_dropped_column_is_not_read_in_python():
    model, _ = fitted(X, X["a"] > 0, **{"data.drop": ["A"]})
    assert model.latent_names_ == ["b", "c"]
    assert fitted(X.to_numpy(), X["a"] > 0, **{"data.drop": "x0"})[0].latent_names_ == ["x1", "x2"]


@pytest.mark.parametrize("key", ["data.target", "data.group", "images.backbone"])
def test_a_parameter_without_effect_is_named(key):
    assert key in fitted(X, X["a"] > 0, **{key: "b"})[1]


@pytest.mark.parametrize(("method", "warned"), [("irm", True), ("coral", True), ("erm", False)])
def test_a_method_that_compares_domains_warns_without_them(method, warned):
    notes = notes_of(lambda: CMBRLClassifier(method, params=QUICK).fit(X, X["a"] > 0))
    assert ("compares domains" in notes) == warned
