"""People and weights count in every step of adaptation, in the audit, and in their commands."""

import json
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from cmbrl import CMBRLClassifier, InputError, load
from cmbrl.adaptation.refinement import PENALTIES, ridge_path
from cmbrl.flows.cli import main
from cmbrl.model.trained import Model
from cmbrl.steps.job import Job
from cmbrl.utils.groups import Design
from tests.new_domain.cases import (
    PARAMS,
    case_control,
    clinic_model,
    error,
    patients,
    shortcut_model,
    taken,
    visits,
    visits_model,
    with_shortcut,
)
from tests.support import notes_of, quick

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@cache
def weighted_model():
    x, y, weight = case_control(3_000, 0)
    model = CMBRLClassifier(learner="linear", params=PARAMS, random_state=0)
    return model.fit(x, y, np.arange(len(y)) % 3, sample_weight=weight)


def mean_risk(model):
    x, _, weight = case_control(4_000, 1)
    return np.average(model.predict_proba(x)[:, 1], weights=weight)


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_the_effective_size_gives_the_variance_of_a_weighted_mean(correlation):
    rng = np.random.default_rng(0)
    person = np.arange(400).repeat(rng.integers(1, 12, 400))
    design = Design.of(len(person), person, rng.lognormal(size=len(person)))
    values = correlation**0.5 * rng.normal(size=(400, 1_500))[person]
    values += (1 - correlation) ** 0.5 * rng.normal(size=values.shape)
    variance = np.average(values, 0, design.weight).var()
    assert design.correlation(values) == pytest.approx(correlation, abs=0.01)
    assert design.counts(values).sum() == pytest.approx(1 / variance, rel=0.1)


def test_leaving_a_person_out_gives_the_errors_of_a_fit_without_them():
    rng = np.random.default_rng(0)
    person = rng.permutation(np.arange(12).repeat([1, 1, 1, 2, 2, 3, 3, 3, 4, 9, 9, 20]))
    x, y = rng.normal(size=(len(person), 5)), rng.normal(size=(len(person), 2))
    changes = ridge_path(x, y, np.ones(len(y)), person)[1]
    for penalty, found in zip(PENALTIES, changes, strict=True):
        for own in person == np.arange(12)[:, None]:
            slopes = np.linalg.solve(x[~own].T @ x[~own] + penalty * np.eye(5), x[~own].T @ y[~own])
            np.testing.assert_allclose(found[own], x[own] @ slopes)


@pytest.mark.parametrize("classes", [2, None])
@pytest.mark.parametrize("each", [6, np.resize([1, 1, 2, 4, 30], 50)], ids=["six", "unequal"])
def test_repeated_visits_teach_nothing_of_the_patients_themselves(classes, each):
    model, (x, y, _) = visits_model(classes), visits(3_000, 1, 1)
    scored, errors = (x, y > 0 if classes else y), []
    for seed in range(2, 8):
        x, y, who = visits(50, each, seed)
        labels = y > 0 if classes else y
        errors.append([error(model.adapt(x, labels, own), *scored) for own in (who, None)])
    grouped, ungrouped = np.mean(errors, 0) / error(model, *scored)
    assert grouped < 1.03
    assert ungrouped > 1.1


def test_repeated_visits_still_teach_what_has_changed():
    model, (x, y, who), (new, truth, _) = visits_model(), visits(200, 5, 2, 2), visits(3_000, 1, 1)
    best = error(model, new, truth)
    adapted = model.adapt(x.assign(a=-x["a"]), y, who)
    assert error(adapted, new.assign(a=-new["a"]), truth + 2) < 1.15 * best


@pytest.mark.parametrize("classes", [2, None])
def test_copies_in_a_group_are_one_row_of_that_weight(classes):
    model, (x, y) = shortcut_model(classes), with_shortcut(np.full(400, -1), classes, 1)
    x["b"] *= -1
    counts = np.resize([1, 2, 5], 400)
    rows = np.arange(400).repeat(counts)
    weighted = model.adapt(x, y, sample_weight=counts / 1e6)
    copied = model.adapt(x.iloc[rows], y[rows], rows)
    assert {"shortcut", "refinement"} <= set(taken(weighted)) == set(taken(copied))
    assert error(copied, x, y) == pytest.approx(error(weighted, x, y), rel=0.02)


def test_copies_of_a_few_people_are_too_few_for_any_step():
    (x, y), rows = patients(8, 1, level=4), np.arange(8).repeat(40)
    with pytest.warns(UserWarning, match="320 rows, whose groups or weights make them count as 8"):
        adapted = clinic_model().adapt(x.iloc[rows], y[rows], rows)
    assert taken(adapted) == []
    np.testing.assert_array_equal(adapted.predict_set(x), clinic_model().predict_set(x))
    with pytest.raises(InputError, match="8 groups are too few to set a threshold"):
        clinic_model().adapt(x.iloc[rows], None, rows, sensitivity=0.9)


def test_copies_are_no_evidence_of_a_shortcut():
    rows, found = np.arange(80).repeat(20), []
    for seed in range(1, 9):
        x = with_shortcut(np.zeros(80), 2, seed)[0].iloc[rows]
        found.append(
            ["shortcut" in taken(shortcut_model(2).adapt(x, None, g)) for g in (rows, None)]
        )
    grouped, ungrouped = np.sum(found, 0)
    assert grouped <= 1 < 4 <= ungrouped


@pytest.mark.parametrize("labelled", [True, False])
def test_weights_keep_a_right_rate_and_follow_a_changed_one(labelled):
    model, (x, y, weight) = weighted_model(), case_control(3_000, 2)
    labels, rate = y if labelled else None, np.average(y, weights=weight)
    assert mean_risk(model.adapt(x, labels, None, weight)) == pytest.approx(rate, abs=0.01)
    kept = (y == 1) | (x.index % 2 == 0)  # Two cases to a control, as the weights below say.
    thinned = mean_risk(model.adapt(x[kept], y[kept] if labelled else None))
    assert mean_risk(model.adapt(x, labels, None, 1 + y)) == pytest.approx(thinned, abs=0.02)
    assert thinned > mean_risk(model.adapt(x, labels)) + 0.08


def test_a_rare_class_that_has_become_common_is_followed_by_most_models():
    """Training has too few cases to show a change of their rate in its own domains."""
    followed = []
    for seed in range(1, 7):
        x, y, weight = case_control(3_000, seed)
        model = clone(weighted_model()).fit(x, y, np.arange(len(y)) % 3, sample_weight=weight)
        followed.append("class rate" in taken(model.adapt(case_control(3_000, 10 + seed)[0])))
    assert sum(followed) >= 3


def test_a_threshold_and_its_yields_are_those_of_the_weighted_population():
    (x, y), (new, truth) = patients(3_000, 1), patients(20_000, 2)
    weight, counted = (np.where(own["chol"] > 260, 10, 1) for own in (x, new))
    for labels in (y, None):
        adapted = clinic_model().adapt(x, labels, sample_weight=weight, sensitivity=0.8)
        scores = adapted.evaluate(new, truth, sample_weight=counted).loc["all"]
        assert scores["sensitivity"] == pytest.approx(0.8, abs=0.04)
        said = re.findall(r"(\d+)%", adapted.adaptation_["reason"].iloc[-1])[-4:]
        wanted = 100 * scores[["sensitivity", "specificity", "ppv", "npv"]]
        assert list(map(int, said)) == pytest.approx(wanted.tolist(), abs=4)


def test_a_row_of_weight_zero_is_left_out():
    x, y = patients(400, 1, level=2)
    broken, weight = x.assign(chol=x["chol"].where(x.index < 200, -999)), 1 * (x.index < 200)
    both = clinic_model().adapt(broken, y, None, weight), clinic_model().adapt(x[:200], y[:200])
    np.testing.assert_array_equal(*(own.predict_proba(x) for own in both))
    pd.testing.assert_frame_equal(*(own.adaptation_ for own in both))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "X has 60 rows, and groups 2"),
        ({"sample_weight": [1, 2]}, "X has 60 rows, and sample_weight 2"),
        ({"sample_weight": [-1] * 60}, "sample_weight is negative"),
        ({"sample_weight": [0] * 60}, "zero in every row"),
        ({"groups": pd.Series(range(60))[::-1]}, "groups has the index of X in another order"),
    ],
)
def test_bad_groups_and_weights_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        clinic_model().adapt(*patients(60, 1), **options)


def test_validation_scores_other_people_than_it_learnt_from():
    """Nothing differs between the domains, so only knowing the people could gain much."""
    x, y, who = visits(90, 20, 0)
    model = clone(visits_model()).fit(x, y, who % 3, who)
    assert model.adapt(x).adaptation_.set_index("step").loc["refinement", "gain"] < 0.02


def test_domains_of_one_person_each_are_validated_as_without_groups():
    x, y, who = visits(12, 100, 0)
    x += np.random.default_rng(0).normal(size=x.shape)
    for groups in (who, None):
        model = clone(visits_model()).fit(x, y, who, groups)
        assert model.adapt(x).adaptation_.set_index("step").loc["recalibration", "gain"] > 0.4


def test_a_few_people_with_many_rows_raise_no_alarm_unless_a_column_is_broken():
    x, y, who = visits(300, 30, 0)
    model, alarms = clone(visits_model()).fit(x, y, who % 3, who), []
    for seed in range(1, 31):
        x, _, who = visits(4, 30, seed)
        found = [model.audit(x, groups) for groups in (who, np.arange(len(x)))]
        alarms.append([bool(notes_of(lambda x=x: model.predict(x)))])
        alarms[-1] += ["high" in set(own["severity"]) for own in found]
    in_predict, grouped, as_independent = np.sum(alarms, 0)
    assert in_predict == grouped <= 2 < 6 <= as_independent
    for broken in (np.nan, -999, 100 * x["a"]):
        assert "'a'" in notes_of(lambda broken=broken: model.predict(x.assign(a=broken)))


def trained_from(table, folder, **changes):
    """Train on a file, whose site 3 is unseen."""
    table.to_csv(folder / "t.csv", index=False)
    data = {"source": str(folder / "t.csv"), "target": "y", "domain": "site", "test_domain": "3"}
    params = quick(PARAMS, {"data": data, "predictor.learner": "linear"}, changes)
    return Job(params).run_all().evaluation


@pytest.mark.parametrize("labels", [0, 200])
def test_a_run_adapts_with_its_weights(labels, tmp_path):
    x, y, weight = case_control(6_000, 0)
    table = x.assign(y=y, w=weight, site=x.index % 4)
    evaluation = {"adapt": True, "adapt_labels": labels}
    found = trained_from(table, tmp_path, data={"weight": "w"}, evaluation=evaluation).metrics
    assert abs(found["adapted"]["test"]["mean_error"]) < 0.02


def test_a_run_adapts_with_its_groups(tmp_path):
    x, y, who = visits(400, 6, 0)
    table, evaluation = x.assign(y=y, who=who, site=who % 4), {"adapt": True, "adapt_labels": 300}
    found = trained_from(table, tmp_path, data={"group": "who"}, evaluation=evaluation).metrics
    assert found["adapted"]["gain"]["r2"] > -0.05
    assert found["adapted"]["test"]["coverage"] > 0.85


def test_the_commands_use_the_columns_that_training_did(tmp_path, capsys):
    x, y, who = visits(400, 3, 0)
    table = x.assign(y=y, who=who, w=1 + who % 5, site=who % 4)
    trained = trained_from(table, tmp_path, data={"group": "who", "weight": "w"}).model
    trained.save(parent := tmp_path / "parent")
    x, y, who = visits(60, 5, 1, level=1)
    weight, model, new = np.where(y > 1, 3.5, 1), load(parent), tmp_path / "new.csv"

    def run(command, columns, *options):
        x.assign(y=y, **columns).to_csv(new, index=False)
        out = f"--out={tmp_path / command}"
        assert main([command, str(parent), str(new), "--target=y", out, *options]) == 0

    for columns, options, given in [
        ({"Who": who, "w": weight}, [], (who, weight)),
        ({"id": who, "v": weight, "w": 1}, ["--group=id", "--weight=v"], (who, weight)),
        ({"who": who}, ["--group="], (None, None)),
    ]:
        run("adapt", columns, *options)
        found = load(tmp_path / "adapt").predict_interval(x)
        np.testing.assert_allclose(found, model.adapt(x, y, *given).predict_interval(x), atol=1e-4)
    assert "read without training's --weight" in capsys.readouterr().err
    run("evaluate", {"who": who, "w": weight})
    scores = json.loads((tmp_path / "evaluate/metrics.json").read_bytes())["all"]
    wanted = model.evaluate(x, y, groups=who, sample_weight=weight).loc["all"]
    assert scores["intervals"]["rmse"] == pytest.approx(wanted[["rmse_low", "rmse_high"]].tolist())
    assert main(["audit", str(parent), str(new), "--group=nobody"]) == 2
    assert Model.load(parent).expectations.group_size == 3
