"""The box of a report, in the cases where accuracy alone would mislead."""

import numpy as np
import pytest

from cmbrl import CMBRLClassifier
from cmbrl.inputs.dataset import Dataset
from cmbrl.report.answer import answer
from cmbrl.steps.job import Job
from tests.new_domain.cases import PARAMS, patients
from tests.support import quick


def run(rows, level=0.0, new_level=0.0, signal=True, change=lambda x: x, **values):
    (x, y), (new, truth) = patients(rows, 0, level), patients(rows // 3, 1, level + new_level)
    y, site = (
        np.append(y, truth),
        np.append(np.arange(rows) % 3, np.full(len(truth), 3)).astype(str),
    )
    x = x.reindex(range(len(y))).fillna(change(new).set_axis(range(rows, len(y))))
    x = x if signal else x[["noise"]]
    params = quick(PARAMS, {"predictor.learner": "linear", "data.test_domain": "3"}, values)
    return (
        Job(params, lambda: Dataset(x, y, site, ignored=params.data.drop), with_baseline=True)
        .run_all()
        .evaluation.metrics
    )


def said(found):
    return " ".join(found.lines())


@pytest.fixture(scope="module")
def sound():
    return run(1_500)


def test_a_sound_model_is_green_and_a_small_lead_is_not_called_one(sound):
    found = answer(sound)
    assert (found.colour, found.concerns) == ("green", [])
    assert "not clearly different from a linear model" in said(found)
    low, high = sound["test"]["intervals"]["accuracy"]
    assert f"(95% interval {low:.1%} to {high:.1%})" in said(found)


def test_the_references_are_the_methods_of_those_names(sound):
    (x, y), (new, truth) = patients(1_500, 0), patients(500, 1)
    for name in ("linear", "boosting"):
        model = CMBRLClassifier(name, random_state=0).fit(x, y, np.arange(1_500) % 3)
        assert sound["references"][name]["test"]["accuracy"] == model.score(new, truth)
        difference = sound["test"]["brier"] - sound["references"][name]["test"]["brier"]
        assert sound["differences"][name]["test"]["brier"] == pytest.approx(difference)
    assert sound["references"]["constant"]["test"]["auroc"] == 0.5


def test_a_model_that_a_fixed_answer_beats_is_red():
    found = answer(run(600, new_level=4))
    assert found.colour == "red"
    assert "Always answering 'ill' would be right for 9" in said(found)
    assert "right less often than always answering" in said(found)


def test_a_rare_outcome_that_is_never_predicted_is_said_at_once():
    found = answer(run(900, level=-4.5, signal=False))
    assert found.colour == "red"
    assert "It catches none of the rows that are 'ill'" in said(found)
    assert "not shown to be right more often than always answering" in said(found)


def test_what_was_not_measured_or_is_missing_keeps_a_model_from_green():
    metrics = run(900, change=lambda x: x.assign(age=np.nan), **{"evaluation.references": False})
    assert "references" not in metrics
    texts = " ".join(concern.text for concern in answer(metrics).concerns)
    assert "not compared with simpler models" in texts
    assert "'age', which is missing for 300 of the 300 unseen rows" in texts
    assert "No domain was kept unseen" in said(answer(metrics | {"test": None}))


def test_a_subgroup_that_is_off_is_named_with_a_cause_and_a_cure():
    metrics = run(3_000, **{"evaluation.by": ["sex"], "data.drop": ["sex"]})
    parts = metrics["subgroups"]["test"]["sex"]
    assert sum(own["rows"] for own in parts.values()) == 1_000
    assert parts["male"]["mean_error"] > 0.05 > -0.05 > parts["female"]["mean_error"]
    (concern,) = [own for own in answer(metrics).concerns if "'sex'" in own.text]
    assert "--keep" in concern.cure


def test_a_threshold_is_shown_and_its_lower_accuracy_is_no_fault():
    metrics = run(1_500, level=2.5, **{"evaluation.sensitivity": 0.97, "data.positive": "well"})
    assert metrics["test"]["sensitivity"] > 0.9
    assert "always answering" not in said(answer(metrics))
    assert f"From a probability of {metrics['threshold']:.3g}" in said(answer(metrics))
