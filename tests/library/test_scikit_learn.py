import numpy as np
import pytest
import sklearn
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cmbrl import CMBRLClassifier, CMBRLRegressor, MarkovBlanketSelector
from tests.support import QUICK

SHORT = {
    "blanket.max_steps": 5,
    "predictor.max_steps": 30,
    "predictor.learning_rate": 0.02,
    "predictor.hidden": 16,
}
REPEATED = "Copies of a row fall into different folds, and count as several people in the tests."


def expected_failures(_):
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": REPEATED for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        CMBRLClassifier(params=SHORT, random_state=0),
        MarkovBlanketSelector(params=SHORT, random_state=0),
    ],
    expected_failed_checks=expected_failures,
)
def test_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [CMBRLRegressor(params=SHORT, random_state=0)], expected_failed_checks=expected_failures
)
def test_the_estimator_checks_for_numbers(estimator, check):
    check(estimator)


def test_a_pipeline_under_leave_one_group_out_gets_its_domains():
    x, domain = np.random.default_rng(0).normal(size=(300, 4)), np.arange(300) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        model = CMBRLClassifier(params=QUICK, random_state=0).set_fit_request(
            domains=True, groups=False
        )
        pipeline, routed = (
            make_pipeline(StandardScaler(), model),
            {"groups": domain, "domains": domain},
        )
        scores = cross_val_score(pipeline, x, x[:, 0] > 0, cv=LeaveOneGroupOut(), params=routed)
        pipeline.fit(x, x[:, 0] > 0, domains=domain)
    assert len(scores) == 3
    assert scores.min() > 0.9
    assert len(model.validation_["per_domain"]) == 3
