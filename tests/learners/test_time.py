"""With periods for domains, no model is judged on a period before one that it learnt from."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl import CMBRLRegressor
from cmbrl.learners.base import cross_validate
from cmbrl.learners.linear import LinearLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.phase import fit_predictor
from cmbrl.predictor.tuning import Stacking
from cmbrl.utils.folds import Folds, Splits, domain_folds
from cmbrl.utils.runtime import one_thread
from tests.support import QUICK, rows_of

PERIOD = np.arange(1_000) // 200
X, NOISE = np.split(np.random.default_rng(0).normal(size=(len(PERIOD), 9)), [8], 1)


def periods(y, period=PERIOD):
    rows = rows_of(X, y, period)
    return replace(rows, hints=replace(rows.hints, time_ordered=True))


def test_each_fold_learns_from_all_earlier_periods_and_no_other():
    rows = periods(X[:, 0], np.arange(1_000) // 100)
    folds = domain_folds(rows, 4, 0)
    assert [rows.u[part].unique().tolist() for part in folds.held_out] == [
        [first, first + 1] for first in (2, 4, 6, 8)
    ]
    assert [sorted(part.tolist()) for part in folds.training] == [
        list(range(end)) for end in (200, 400, 600, 800)
    ]
    assert folds.in_row_order(folds.held_out).tolist() == list(range(200, 1_000))
    assert domain_folds(periods(X[:, 0], 1 * (np.arange(1_000) > 20)), 4, 0) is None


@pytest.mark.parametrize("learner", ["blend", "linear"])
def test_the_left_out_models_know_nothing_of_later_periods(learner):
    """The effect changes its sign in period 2, and only a model of later rows could know that."""
    rows = periods(np.where(PERIOD < 2, 1, -1) * X[:, 0] + 0.1 * NOISE[:, 0])
    params = PredictorParams(max_steps=100, correction=False)
    with one_thread():
        own = Stacking(params) if learner == "blend" else LinearLearner()
        across = fit_predictor(rows, own, params, 0).across
    assert across.by_domain
    assert across.rows.origin.tolist() == list(range(200, 1_000))
    period_2 = across.rows.u == 2
    assert np.corrcoef(across.outputs[period_2, 0], across.rows.x[period_2, 0])[0, 1] > 0.8


@pytest.mark.parametrize(("drift", "decay"), [(0, 1.0), (0.5, 0.2)])
def test_recent_periods_count_for_more_only_where_the_effect_drifts(drift, decay):
    rows = periods((X.sum(1) / 2 + drift * PERIOD * X[:, 0] + NOISE[:, 0]) / 2)
    folds = domain_folds(rows, 4, 0)
    with one_thread():
        tuned = Stacking(PredictorParams(max_steps=100)).tune(rows, folds, [[*range(8)]], 1_000, 0)
        final = tuned.learner.fit(rows, Splits.whole(rows), 0).ensemble
    assert tuned.learner.decay == decay
    effect = np.polyfit(X[:, 0], 2 * final.outputs(rows.x)[:, 0], 1)[0]
    assert effect == pytest.approx(0.5 + 3.5 * drift, abs=0.35)


def test_only_the_latest_period_stops_a_learner():
    """The effect is gone in the last period, so it asks for the strongest penalty."""
    rows = periods(np.where(PERIOD < 4, X[:, 0], -0.1 * X[:, 0]))
    curve = cross_validate(LinearLearner(), rows, Folds(rows, 2, 0), 0).curve
    assert torch.tensor([point["held_out_loss"] for point in curve]).argmin() == 0


def test_a_fit_validates_on_the_last_period():
    model = CMBRLRegressor(params=QUICK | {"data.time_ordered": True}, random_state=0)
    with pytest.warns(UserWarning, match="in the order 8, 9, 10, 11, 12"):
        model.fit(X, X[:, 0], PERIOD + 8)
    assert (list(model.validation_["per_domain"]), model.validation_["rows"]) == (["12"], 100)
