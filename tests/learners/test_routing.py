"""A meta-estimator learns from the weights alike with and without metadata routing."""

from dataclasses import replace

import numpy as np
import pytest
import sklearn
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    BaggingRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.linear_model import LassoCV, LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cmbrl import CMBRLClassifier, InputError
from cmbrl.learners.base import cross_validate
from cmbrl.learners.wrapped import WrappedLearner
from cmbrl.utils.folds import Folds
from tests.support import rows_of


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), Ridge()),
        make_pipeline(StandardScaler(), make_pipeline(RidgeCV())),
        BaggingRegressor(Ridge()),
        VotingRegressor([("ridge", Ridge())]),
        StackingRegressor([("ridge", Ridge())]),
        GridSearchCV(make_pipeline(Ridge()), {"ridge__alpha": [0.1, 1]}),
        TransformedTargetRegressor(Ridge()),
        LassoCV(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_row_counts_by_its_weight_under_routing(estimator):
    """Half of the rows have the slope 1 and the weight 1.8, and the others -1 and 0.2."""
    x, sign = np.random.default_rng(0).normal(size=(2_000, 1)), np.resize([1, -1], 2_000)
    rows = replace(rows_of(x, sign * x[:, 0]), weight=torch.tensor(1 + 0.8 * sign).float())
    found = []
    for routing in (False, True):
        with sklearn.config_context(enable_metadata_routing=routing):
            learner = WrappedLearner(estimator, "regression")
            found.append(cross_validate(learner, rows, Folds(rows, 2, 0), 0).out_of_fold[:, 0])
    assert found[0].equal(found[1])
    assert np.polyfit(x[:, 0], found[1], 1)[0] == pytest.approx(0.8, abs=0.1)


def test_a_learners_methods_are_those_that_it_has_once_it_is_fitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000, 1))
    y, stack = 2 * x[:, 0] + rng.logistic(size=len(x)) > 0, [("linear", LogisticRegression())]
    model = CMBRLClassifier("erm", learner=StackingClassifier(stack), random_state=0).fit(x, y)
    assert model.predict_proba([[0.5], [-1]])[:, 1] == pytest.approx([0.731, 0.119], abs=0.06)
    with pytest.raises(InputError, match="Pipeline has no method predict_proba"):
        CMBRLClassifier("erm", learner=make_pipeline(StandardScaler())).fit(x, y)
