"""Domains that differ in their base rates, or lack a class, do not flatten the probabilities."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.utils.folds import domain_folds
from cmbrl.utils.rows import Hints
from tests.support import rows_of

SHORT = {"blanket.test": "none", "predictor.max_steps": 600}


@pytest.mark.parametrize("share", [0, 0.02, 0.15, 0.3])
def test_probabilities_are_true_where_one_of_two_countries_has_few_of_the_cases(share):
    """The classes are equal in size, and the true log-odds are 2 x."""
    rng, y = np.random.default_rng(100), np.arange(2_000) % 2
    country = rng.random(len(y)) < np.where(y, share, 0.7)
    x = rng.normal(np.c_[2 * y - 1, 0 * y])
    model = CMBRLClassifier(params=SHORT, random_state=0).fit(x, y, country)
    new = rng.normal(size=(1_000, 2))
    assert np.abs(model.predict_proba(new)[:, 1] - special.expit(2 * new[:, 0])).mean() < 0.05


def test_a_number_is_predicted_where_it_is_always_zero_in_one_of_two_domains():
    rng = np.random.default_rng(100)
    x = rng.normal(size=(2_000, 2))
    y = x[:, 0].clip(min=0)
    domain = (y == 0) & (rng.random(len(y)) < 0.7)
    assert CMBRLRegressor(params=SHORT, random_state=0).fit(x, y, domain).score(x, y) > 0.97


def test_a_weak_signal_keeps_its_slope_where_the_base_rates_differ():
    """One country has 12% of the cases and 70% of the controls. The true log-odds are 0.8 x."""
    rng, y = np.random.default_rng(100), np.arange(2_000) % 2
    country = rng.random(len(y)) < np.where(y, 0.12, 0.7)
    x = rng.normal(np.c_[0.4 * (2 * y - 1), 0 * y])
    p = CMBRLClassifier(params=SHORT, random_state=0).fit(x, y, country).predict_proba(x)[:, 1]
    assert np.polyfit(x[:, 0], special.logit(p), 1)[0] == pytest.approx(0.8, abs=0.2)


def test_an_effect_keeps_its_size_where_the_domains_differ_in_level():
    rng, domain = np.random.default_rng(100), np.arange(2_000) % 2
    x = rng.normal(size=(len(domain), 2))
    model = CMBRLRegressor(params=SHORT, random_state=0)
    model.fit(x, rng.normal(x[:, 0] + 2 * domain), domain)
    assert np.polyfit(x[:, 0], model.predict(x), 1)[0] == pytest.approx(1, abs=0.1)


def folds_for(counts, **hints):
    """`counts` is (domains, classes)."""
    domain, y = np.indices(np.shape(counts)).reshape(2, -1).repeat(np.ravel(counts), axis=1)
    return domain_folds(replace(rows_of(y[:, None], y, domain), hints=Hints(**hints)), 4, 0)


@pytest.mark.parametrize(
    ("counts", "left_out"),
    [
        ([[100, 0], [50, 50]], False),
        ([[100, 0], [0, 100]], False),
        ([[100, 0], [50, 50], [50, 50]], True),
        ([[100, 100, 0], [100, 100, 100]], False),
        pytest.param([[100, 100, 0], [100, 100, 5]], True, id="a rare class"),
    ],
    ids=str,
)
def test_domains_are_left_out_only_if_the_others_have_their_classes(counts, left_out):
    assert (folds_for(counts) is not None) is left_out


def test_no_period_is_predicted_from_periods_without_a_case():
    folds = folds_for([[100, 0], [100, 0], [50, 50], [50, 50], [50, 50]], time_ordered=True)
    assert folds.fold[::100].tolist() == [-1, -1, -1, 0, 1]


def test_columns_that_only_tell_the_subject_leave_a_new_one_near_the_mean():
    rng, subject = np.random.default_rng(100), np.arange(2_000) % 40
    traits, level = rng.normal(size=(40, 3)), rng.normal(size=40)
    y = level[subject] + 0.1 * rng.normal(size=2_000)
    x = traits[subject] + 0.01 * rng.normal(size=(2_000, 3))
    model = CMBRLRegressor(params=SHORT | {"predictor.correction": False}, random_state=0)
    assert model.fit(x, y, subject).predict(rng.normal(size=(500, 3))).std() < 0.3
