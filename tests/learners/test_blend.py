"""The default learner chooses its weights, calibration and pruning by left-out training domains."""

from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from cmbrl import CMBRLClassifier, CMBRLRegressor, load
from cmbrl.params.methods import apply_method
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.blend import Mixture
from cmbrl.predictor.tuning import Stacking
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.runtime import one_thread
from tests.support import QUICK, quick, rows_of

DOMAIN = np.arange(3_000) % 3


def test_members_with_independent_errors_share_the_weight_and_a_useless_one_gets_none():
    rng = np.random.default_rng(0)
    y = rng.normal(size=len(DOMAIN))
    outputs = y + np.array([[0.3], [0.3], [3.0]]) * rng.normal(size=(3, len(y)))
    outputs, rows = torch.tensor(outputs).float()[..., None], rows_of(y[:, None], y, DOMAIN)
    mixture = Mixture.fit(outputs, rows, [1, 1, 1], len(rows))
    assert mixture.weights == pytest.approx([0.5, 0.5, 0], abs=0.04)
    assert mixture.slope == pytest.approx(1 / (1 + 0.3**2 / 2), abs=0.03)


@pytest.mark.parametrize("sources", [2, 20])
def test_few_domains_leave_the_weights_near_their_prior(sources):
    """The error is 1 + 0.09 w², and the penalty 2 (w - 0.75)² / sources."""
    rng = np.random.default_rng(0)
    y, shared, own = rng.normal(size=(3, len(DOMAIN)))
    own -= shared * (own @ shared) / (shared @ shared)
    outputs = torch.tensor(y + shared + [[0.3], [0]] * own).float()[..., None]
    weights = Mixture.fit(outputs, rows_of(y[:, None], y, DOMAIN), [3, 1], sources).weights
    assert weights[0] == pytest.approx(0.75 / (1 + 0.09 * sources / 2), abs=0.02)


def test_a_domain_that_no_member_can_predict_does_not_choose_the_weights():
    """The first member is right in two domains. In the third, the other is a little less wrong."""
    rng = np.random.default_rng(0)
    y, noise, own = rng.normal(size=(3, len(DOMAIN)))
    errors = np.where(DOMAIN == 2, [[10], [9]], [0.3 * noise, 0.3 * noise + own])
    outputs = torch.tensor(y + errors).float()[..., None]
    assert Mixture.fit(outputs, rows_of(y[:, None], y, DOMAIN), [1, 1], 50).weights[0] > 0.85


def test_one_odd_domain_does_not_stop_the_trees():
    """There the interaction is reversed and far larger, so the trial's first tree is its best."""
    rng, domain = np.random.default_rng(0), np.arange(4_000) % 4
    x = rng.normal(size=(len(domain), 3))
    y = np.where(domain == 3, -2, 1) * np.sign(x[:, 0] * x[:, 1]) + rng.normal(0, 0.1, len(x))
    rows = rows_of(x, y / y.std(), domain)
    with one_thread():
        stacking = Stacking(PredictorParams())
        blend = stacking.tune(rows, domain_folds(rows, 4, 0), [[0, 1, 2]], len(rows), 0).learner
    pairs = zip(blend.members, blend.mixture.weights, strict=True)
    rounds = {own.learner.n_estimators: weight for own, weight in pairs if own.name == "trees"}
    assert (min(rounds) < 20, rounds[200], sum(blend.mixture.weights)) == (
        True,
        0.25,
        pytest.approx(1),
    )


def test_logits_that_are_twice_too_large_are_halved():
    rng = np.random.default_rng(0)
    odds = 2 * rng.normal(size=len(DOMAIN))
    y, logits = 1 * (rng.random(len(odds)) < special.expit(odds)), np.stack([-odds, odds], 1)
    outputs = torch.tensor(logits).float()[None]
    mixture = Mixture.fit(outputs, rows_of(logits, y, DOMAIN), [1], len(y))
    assert mixture(outputs).softmax(1)[:, 1].numpy() == pytest.approx(special.expit(odds), abs=0.03)


def test_a_column_that_names_the_domain_is_not_learnt_by_heart():
    """Each domain has a level of its own, which a patient's exact age would give away."""
    rng, domain = np.random.default_rng(0), np.arange(4_000) % 40
    level, age, cause = rng.normal(size=40), rng.normal(size=40), rng.normal(size=len(domain))
    x, y, seen = np.c_[age[domain], cause], cause + level[domain], domain < 20
    errors = {}
    for learner in ("auto", "boosting"):
        params = {"blanket.test": "none", "predictor.max_steps": 600}
        model = CMBRLRegressor(learner=learner, params=params, random_state=0)
        with pytest.warns(UserWarning, match="repeats the domain"):
            model.fit(x[seen], y[seen], domain[seen])
        errors[learner] = np.square(model.predict(x[~seen]) - y[~seen]).mean()
    assert errors["auto"] < 0.8 * errors["boosting"]


@pytest.mark.parametrize("domain", [DOMAIN, 0 * DOMAIN])
def test_a_blanket_is_widened_just_until_it_costs_nothing(domain):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(domain), 40))
    rows = rows_of(x, (x[:, 0] + 0.4 * x[:, 1] + rng.normal(size=len(x))) / 1.5, domain)
    with one_thread():
        stacking = Stacking(PredictorParams(max_steps=200))
        folds = domain_folds(rows, 4, 0) or Folds(rows, 4, 0)
        tuned = stacking.tune(rows, folds, [[0], [0, 1], list(range(40))], len(rows), 0)
    assert tuned.reads == [0, 1]
    assert (tuned.left_out is None) == (not domain.any())


def test_domain_folds_keep_domains_and_groups_whole_or_are_refused():
    x, y, domain = np.zeros((600, 1)), np.arange(600) % 2, np.arange(600) // 100
    folds = domain_folds(rows := rows_of(x, y, domain), 4, 0)
    assert [len(folds.fold[rows.u == u].unique()) for u in range(6)] == [1] * 6
    assert sorted(folds.fold.bincount().tolist()) == [100, 100, 200, 200]
    shifted = replace(rows, group=(torch.arange(600) + 5) // 10)
    fold = domain_folds(shifted, 4, 0).fold
    assert all(len(fold[shifted.group == g].unique()) == 1 for g in range(61))
    assert domain_folds(rows_of(x, y, domain // 3), 4, 0).count == 2
    assert domain_folds(rows_of(x, y), 4, 0) is None
    assert domain_folds(rows_of(x, y, np.r_[[0] * 580, [1, 2] * 10]), 4, 0) is None


def test_the_result_is_the_same_whichever_thread_is_first_and_after_loading(monkeypatch, tmp_path):
    """The trees are fitted in a thread of their own, beside the other members or before them."""

    @contextmanager
    def at_once(work):
        (future := Future()).set_result(work())
        yield future

    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 4))
    y, found = np.digitize(x[:, 0] + (x[:, 1] > 0) + rng.normal(0, 0.3, 600), [0, 1]), []
    for schedule in (run_in_background, at_once):
        monkeypatch.setattr("cmbrl.predictor.blend.run_in_background", schedule)
        model = CMBRLClassifier(params=QUICK, random_state=0).fit(x, y, DOMAIN[:600])
        found.append(model.predict_proba(x).tolist())
    model.save(tmp_path)
    assert list(tmp_path.glob("*.cbm"))
    assert found[0] == found[1] == load(tmp_path).predict_proba(x).tolist()


@pytest.mark.parametrize(
    ("values", "learner"),
    [
        ({}, "blend"),
        ({"method": "cmbrl-paper"}, "network"),
        ({"method": "erm"}, "network"),
        ({"predictor.objective": "irm"}, "network"),
    ],
)
def test_auto_is_the_blend_for_the_default_method_alone(values, learner):
    assert apply_method(quick(values)).predictor.learner == learner
