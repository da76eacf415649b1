"""A threshold by probability, sensitivity or specificity, in training and in adaptation."""

import numpy as np
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError
from cmbrl.adaptation.threshold import Goal, choose_threshold
from cmbrl.report.performance import net_benefit
from cmbrl.utils.groups import Design
from tests.new_domain.cases import CLINIC, clinic_model, patients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(**goal):
    model = CMBRLClassifier("linear", params=CLINIC | {"evaluation": goal}, random_state=0)
    return model.fit(*patients(12_000, 0))


@pytest.mark.parametrize("name", ["sensitivity", "specificity"])
def test_training_meets_its_goal_and_adaptation_meets_it_again(name):
    model, shifted = trained(**{name: 0.9}), patients(6_000, 2, level=-2, older=18)
    assert model.evaluate(*patients(6_000, 1)).loc["all", name] == pytest.approx(0.9, abs=0.025)
    assert model.validation_[name] == pytest.approx(0.9, abs=0.05)
    assert abs(model.evaluate(*shifted).loc["all", name] - 0.9) > 0.04
    adapted = model.adapt(*patients(4_000, 3, level=-2, older=18))
    assert adapted.evaluate(*shifted).loc["all", name] == pytest.approx(0.9, abs=0.04)
    model.threshold_ = 0.3
    assert model.adapt(*shifted).threshold_ == 0.3


def test_adaptation_says_what_a_threshold_yields():
    x, y = patients(600, 1)
    adapted = clinic_model().adapt(x, y, threshold=0.25)
    assert adapted.adaptation_.query("taken")["step"].tolist() == ["threshold"]
    flagged, positive = adapted.predict_proba(x)[:, 1] >= 0.25, y == "well"
    assert (
        adapted.adaptation_["reason"]
        .iloc[-1]
        .endswith(
            f"sensitivity {flagged[positive].mean():.0%}, specificity "
            f"{1 - flagged[~positive].mean():.0%}, positive predictive value "
            f"{positive[flagged].mean():.0%}, negative predictive value "
            f"{1 - positive[~flagged].mean():.0%}."
        )
    )
    assert (
        "own probabilities"
        in clinic_model().adapt(x, threshold=0.25).adaptation_["reason"].iloc[-1]
    )


def test_weights_choose_the_threshold_of_repeated_rows():
    p = np.linspace(0.01, 0.99, 2_000)
    goal, counts, y = Goal("sensitivity", 0.8), np.where(p > 0.5, 5, 1), np.ones(2_000)
    copies = Design.of(counts.sum(), np.arange(2_000).repeat(counts))
    repeated = choose_threshold(goal, *(part.repeat(counts) for part in (p, p, y)), copies)[0]
    assert choose_threshold(goal, p, p, y, Design.of(2_000, weight=counts / 7))[0] == repeated > 0.5


def test_two_goals_and_a_goal_for_numbers_are_refused():
    with pytest.raises(InputError, match="threshold or sensitivity, and not both"):
        trained(threshold=0.2, sensitivity=0.9)
    with pytest.raises(InputError, match="sensitivity or specificity, and not both"):
        clinic_model().adapt(*patients(60, 1), sensitivity=0.9, specificity=0.9)
    with pytest.raises(InputError, match="needs a model of two classes"):
        CMBRLRegressor(params={"evaluation.threshold": 0.2}).fit(np.eye(20), range(20))


def test_the_net_benefit_is_its_textbook_value():
    p, positive = np.array([0.9, 0.3, 0.3, 0.1]), np.array([True, True, False, True])
    found = net_benefit(p, positive, np.array([1, 1, 2, 1]), np.array([0, 0.2, 0.5]))
    assert found == pytest.approx([3 / 5, 2 / 5 - 2 / 5 * 0.25, 1 / 5])
