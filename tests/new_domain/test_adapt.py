import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.adaptation.label_shift import rate_shift
from cmbrl.adaptation.relearning import fit_likelihood_ratio
from cmbrl.flows.cli import main
from cmbrl.model.trained import Model
from cmbrl.serving import predictor_of
from cmbrl.steps.job import Job
from cmbrl.utils.calibration import fit_line
from tests.new_domain.cases import (
    PARAMS,
    STRENGTHS,
    clinic_model,
    error,
    flats,
    patients,
    shortcut_model,
    taken,
    with_shortcut,
)
from tests.support import QUICK, local_store_named, notes_of, predicted, quick

RELEASE = Path(__file__).parents[1] / "releases/v1"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_known_likelihood_ratio_is_recovered_from_noisy_labels():
    rng = np.random.default_rng(0)
    p = rng.choice([0.25, 0.75], 50_000)
    s = rng.normal(np.where(rng.random(len(p)) < p, -0.8, 0.8))
    weights, bias, _ = fit_likelihood_ratio(
        s[:, None], np.column_stack([1 - p, p]), np.eye(2), np.ones(1), np.ones(len(p))
    )
    assert np.diff([bias, weights[0] + bias]).ravel() == pytest.approx([0, -1.6], abs=0.12)


def test_a_known_class_rate_and_a_known_line_are_recovered():
    rng = np.random.default_rng(0)
    y = 1 * (rng.random(50_000) < 0.8)
    logits = rng.normal(2 * y - 1)[:, None] * [-1, 1]
    rates = (
        np.exp(rate_shift(special.softmax(logits, axis=1), np.full(2, 0.5), np.ones(len(y)))) / 2
    )
    assert rates == pytest.approx([0.2, 0.8], abs=0.01)
    line = fit_line(2 * logits, y, np.full(2, 10.0)).line
    assert (line.slope, *np.diff(line.intercept)) == pytest.approx((-0.5, np.log(4)), abs=0.05)


@pytest.mark.parametrize("classes", [2, 3, None])
def test_a_removed_shortcut_is_put_back_to_use_whatever_it_now_means(classes):
    model = shortcut_model(classes)
    assert model.invariance_["left_out"] == ["s"]
    for strength, most in ((-1, 0.85), (1.1, 0.85), (0, 1.01)):
        (seen, _), scored = (
            with_shortcut(np.full(3_000, strength), classes, seed) for seed in (1, 2)
        )
        adapted = model.adapt(seen)
        assert error(adapted, *scored) < most * error(model, *scored)
        assert ("shortcut" in taken(adapted)) == bool(strength)


def test_a_kept_shortcut_that_has_turned_is_relearnt():
    model, (seen, _), scored = (
        shortcut_model(2, ("s",)),
        *(with_shortcut(np.full(3_000, -1), 2, i) for i in (1, 2)),
    )
    adapted = model.adapt(seen)
    assert error(adapted, *scored) < error(shortcut_model(2), *scored) < error(model, *scored)
    assert adapted.audit(scored[0]).empty


def test_a_shortcut_that_is_tied_to_the_causes_fails_its_validation():
    """In each domain the column holds a cause too, with a sign that the label does not explain."""
    site = np.arange(9_000) % 3
    x, y = with_shortcut(STRENGTHS[site], 2, 0)
    x["s"] += np.array([-3, 3, -3])[site] * (x["a"] + x["b"]) / 2
    model = CMBRLClassifier(learner="linear", params=PARAMS, random_state=0).fit(x, y, site)
    (step,) = model.adapt(x[site == 0]).adaptation_.query("step == 'shortcut'").itertuples()
    assert not step.taken
    assert "did not reliably help" in step.reason


def test_rows_without_the_shortcuts_column_are_adapted_to_without_it():
    model, (x, _) = shortcut_model(2), with_shortcut(np.full(500, -1), 2, 1)
    assert "lacks columns" in " ".join(model.adapt(x[["a", "b"]]).adaptation_["reason"])
    with pytest.raises(InputError, match="needs the column 's'"):
        model.adapt(x).predict(x[["a", "b"]])


def test_a_changed_class_rate_is_followed_and_an_older_population_is_not():
    model, (x, y) = clinic_model(), patients(8_000, 7)
    kept = (y == "ill") | (np.arange(len(y)) % 5 == 0)
    x, y = x[kept], y[kept]
    adapted = model.adapt(x[:2_000])
    assert taken(adapted) == ["class rate"]
    assert adapted.predict_proba(x[2_000:])[:, 0].mean() == pytest.approx(5 / 6, abs=0.03)
    assert taken(model.adapt(patients(2_000, 7, older=8)[0])) == []


def test_a_real_difference_within_the_training_range_costs_no_column():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dust": rng.exponential(size=3_000), "other": rng.normal(size=3_000)})
    y = x["dust"] + rng.normal(size=3_000) > 1
    model = CMBRLClassifier("linear", random_state=0).fit(x, y, np.arange(3_000) % 3)
    cleaner = x.assign(dust=x["dust"] / 2.5)
    assert model.audit(cleaner)["severity"].tolist() == ["low"]
    assert "broken column" not in taken(model.adapt(cleaner))


def test_a_few_rows_that_merely_look_sicker_do_not_change_the_class_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4_000, 16))
    model = CMBRLClassifier("linear", random_state=0).fit(
        x, x.sum(1) / 6 + rng.logistic(size=4_000) > 2
    )
    assert all(taken(model.adapt(rows + 0.08)) == [] for rows in np.split(x[:1_500], 10))


@pytest.mark.parametrize("fault", ["unit", "code", "empty", "absent"])
def test_it_does_without_what_is_broken(fault):
    """Only a wrong unit takes labels to tell."""
    model, (x, y) = clinic_model(), patients(2_000, 7)
    chol = {"unit": x["chol"] / 38.67, "code": x["chol"].mask(x.index % 4 == 0, -999)}
    broken = x.drop(columns="chol") if fault == "absent" else x.assign(chol=chol.get(fault, np.nan))
    adapted = model.adapt(broken[:500], y[:500] if fault == "unit" else None)
    emptied = x.assign(chol=x["chol"].where((x.index % 4 > 0) & (fault == "code")))
    assert error(adapted, broken, y) < 1.03 * error(model, emptied, y)
    assert notes_of(lambda: adapted.predict(broken)) == ""
    names = adapted.get_feature_names_out().tolist()
    assert ("chol" in names) == (fault == "code")
    assert adapted.transform(broken).shape == (2_000, len(names))


@pytest.mark.parametrize("dearer", [0, 130])
def test_a_town_of_smaller_flats_keeps_its_column_with_or_without_labels(dearer):
    """In the dearer town, dropping the column would mend the level."""
    x, y = flats(1_200, 0)
    model = CMBRLRegressor(params=QUICK, random_state=0).fit(x, y, np.arange(1_200) % 4)
    (x, y), (new, truth) = flats(400, 1, size=0.45), flats(1_000, 2, size=0.45)
    assert "high" in set(model.audit(x)["severity"])
    with pytest.warns(UserWarning, match="'area'.*mend the column or empty it"):
        np.testing.assert_array_equal(model.adapt(x).predict(new), model.predict(new))
    adapted = model.adapt(x, y + dearer)
    assert "area" in adapted.get_feature_names_out()
    assert notes_of(lambda: adapted.predict(new)) == ""
    assert "'area', unit or scale" in notes_of(lambda: adapted.predict(new * [10.76, 1]))
    assert error(adapted, new, truth + dearer) < min(1.05 * error(model, new, truth), 50)


def test_labels_overrule_a_shortcut_that_validation_trusts():
    """Here the column follows a cause and not the label, so using it counts that cause twice."""
    model, (x, y) = shortcut_model(None), with_shortcut(np.zeros(2_000), None, 1)
    x["s"] = 0.5 * x["s"] + x["a"] + x["b"]
    assert "shortcut" in taken(model.adapt(x))
    adapted = model.adapt(x, np.where(x.index < 50, y, np.nan))
    assert "shortcut" not in taken(adapted)
    assert error(adapted, x, y) < 1.05 * error(model, x, y)


def test_labels_of_one_class_move_the_level():
    model, (x, y) = clinic_model(), patients(2_000, 7, level=4)
    adapted = model.adapt(x[y == "ill"][:25], ["ill"] * 25)
    assert taken(adapted) == ["recalibration"]
    assert error(adapted, x[300:], y[300:]) < 0.5 * error(model, x[300:], y[300:])


def test_blanks_that_stand_for_a_class_are_refused():
    x, y = patients(300, 7)
    with pytest.raises(InputError, match="labels are the same and the other rows are blank"):
        clinic_model().adapt(x, np.where(y == "ill", y, None))
    x, y = with_shortcut(np.zeros(300), 3, 1)
    with pytest.raises(InputError, match="No row is labelled '0'"):
        shortcut_model(3).adapt(x, np.where(y > 0, y, np.nan))


@pytest.mark.parametrize("method", ["adapt", "score"])
def test_labels_in_another_order_are_refused(method):
    x, y = patients(100, 7)
    with pytest.raises(InputError, match="y has the index of X in another order"):
        getattr(clinic_model(), method)(x.sort_values("age"), pd.Series(y))


def test_labels_do_no_harm_where_nothing_has_changed():
    model, scored = clinic_model(), patients(3_000, 50)
    errors = [error(model.adapt(*patients(50, seed)), *scored) for seed in range(10, 20)]
    assert np.mean(errors) < 1.01 * error(model, *scored)


@pytest.mark.parametrize("classes", [2, None])
def test_more_labels_teach_a_relation_that_training_lacked(classes):
    model, (x, y) = shortcut_model(classes), with_shortcut(np.zeros(4_000), classes, 3)
    x["b"] *= -1
    few, many = (error(model.adapt(x[:n], y[:n]), x[2_000:], y[2_000:]) for n in (15, 1_000))
    best = error(model, x[2_000:].assign(b=-x["b"]), y[2_000:])
    assert many < 1.08 * best < few


@pytest.mark.parametrize("labelled", [True, False])
def test_a_threshold_gives_the_wanted_sensitivity_and_is_stored(labelled, tmp_path):
    (x, y), (new, truth) = patients(1_500, 7), patients(4_000, 8)
    clinic_model().adapt(x, y if labelled else None, sensitivity=0.95).save(tmp_path)
    model = load(tmp_path)
    assert (model.predict(new)[truth == "well"] == "well").mean() == pytest.approx(0.95, abs=0.02)
    assert (
        (model.predict(new) == "well") == (model.predict_proba(new)[:, 1] >= model.threshold_)
    ).all()


def test_with_too_few_rows_nothing_changes_and_it_says_so():
    model, (x, y) = clinic_model(), patients(200, 7, level=4)
    with pytest.warns(
        UserWarning, match="Nothing was changed.*5 rows are too few.*5 labels are too few"
    ):
        adapted = model.adapt(x[:5], y[:5])
    np.testing.assert_array_equal(adapted.predict_proba(x), model.predict_proba(x))


def test_an_adapted_model_is_an_ordinary_one_and_its_parent_is_unchanged(tmp_path):
    model, (x, y) = shortcut_model(2), with_shortcut(np.full(1_000, -1), 2, 1)
    x["b"] *= -0.8
    before, adapted = model.predict_proba(x), model.adapt(x, y)
    assert {"shortcut", "refinement"} <= set(taken(adapted))
    np.testing.assert_array_equal(model.predict_proba(x), before)
    assert model.adaptation_.empty
    adapted.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict_proba(x), adapted.predict_proba(x))
    pd.testing.assert_frame_equal(load(tmp_path).adaptation_, adapted.adaptation_)
    np.testing.assert_allclose(
        adapted.predict_proba(x[5:6]), adapted.predict_proba(x)[5:6], atol=1e-5
    )
    with pytest.raises(InputError, match="adapted already"):
        adapted.adapt(x)


def test_an_adapted_model_says_that_it_uses_the_shortcut():
    site, (x, _) = np.arange(3_000) % 3, with_shortcut(np.full(1_000, -1), 2, 1)
    model = CMBRLClassifier(params=QUICK, random_state=0)
    model.fit(*with_shortcut(STRENGTHS[site], 2, 0), site)
    for own, removed in ((model, True), (model.adapt(x), False)):
        assert own.shortcuts_.set_index("name").loc["s", "removed"] == removed
        assert own.invariance_["left_out"] == ["s"] * removed
        assert own.invariance_["status"] == ("corrected" if removed else "differs")
        assert own.get_feature_names_out().tolist() == ["a", "b", "s"][: 3 - removed]
        assert own.transform(x).shape == (1_000, 3 - removed)
        assert (own.predict(x) == own.predict(x.assign(s=-x["s"]))).all() == removed


def test_an_assigned_threshold_is_used_stored_served_and_kept_by_adapting(tmp_path):
    model, (x, y) = copy.copy(clinic_model()), patients(300, 7, level=2)
    model.threshold_ = 0.1
    wanted = np.where(model.predict_proba(x)[:, 1] >= 0.1, "well", "ill")
    model.save(tmp_path)
    served = predictor_of(str(tmp_path), ())(x)["prediction"]
    assert all((found == wanted).all() for found in (load(tmp_path).predict(x), served))
    assert (model.adapt(x, y).threshold_, clinic_model().threshold_) == (0.1, None)
    model.threshold_ = None
    assert (model.predict(x) == clinic_model().predict(x)).all()
    with pytest.raises(InputError, match="between 0 and 1"):
        model.threshold_ = 10
    with pytest.raises(InputError, match="two classes"):
        shortcut_model(3).threshold_ = 0.5


def test_a_sensitivity_that_cannot_be_met_is_refused():
    with pytest.raises(InputError, match="5 rows are too few to set a threshold"):
        clinic_model().adapt(patients(5, 7)[0], sensitivity=0.9)


def test_kept_suspects_are_relearnt_only_with_labels_unless_they_have_reversed():
    model = shortcut_model(3, ("s",))
    (x, y), scored = (with_shortcut(np.full(2_000, 0.3), 3, seed) for seed in (1, 2))
    assert "shortcut" not in taken(model.adapt(x))
    adapted = model.adapt(x, np.where(x.index < 200, y, np.nan))
    assert "shortcut" in taken(adapted)
    assert error(adapted, *scored) < error(model, *scored)


def test_causes_that_have_moved_are_not_taken_for_another_class_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8_000, 2))
    model = CMBRLClassifier("linear", random_state=0).fit(x, x.sum(1) > rng.logistic(size=8_000))
    assert all(taken(model.adapt(rng.normal(0.4, size=(1_000, 2)))) == [] for _ in range(10))


def test_a_model_of_the_second_release_still_audits_and_adapts():
    folder = RELEASE.with_name("v2")
    model, table = load(folder / "run"), pd.read_csv(folder / "patients.csv")
    assert "high" not in set(model.audit(table)["severity"])
    found = model.audit(table.assign(age=12 * table["age"])).iloc[0]
    assert found[["column", "problem", "severity"]].tolist() == ["age", "unit or scale", "high"]
    assert "recalibration" in taken(model.adapt(table[:40], ["yes"] * 40))
    assert "672" not in " ".join(load(folder / "models/adapted").adaptation_["reason"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["ill"] * 3}, "X has 60 rows"),
        ({"y": ["sick"] * 60}, "no class 'sick'"),
        ({"sensitivity": 90}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        clinic_model().adapt(patients(60, 1)[0], **options)


def test_a_model_of_the_first_release_takes_labels_and_otherwise_says_to_train_again(tmp_path):
    model, table = load(RELEASE / "run"), pd.read_csv(RELEASE / "patients.csv", dtype=str)
    with pytest.raises(InputError, match="Train it again to adapt it without labels"):
        model.adapt(table)
    model.adapt(table[:40], ["yes"] * 40).save(tmp_path)
    assert (
        load(tmp_path).predict_proba(table)[:, 1].mean()
        > 0.85
        > model.predict_proba(table)[:, 1].mean()
    )


def test_the_command_adapts_as_python_does_and_logs_below_the_parents_run(tmp_path, capsys):
    mlflow = pytest.importorskip("mlflow")
    from cmbrl.flows.mlflow import Tracker
    from cmbrl.flows.tracking import RunRecord

    model, (x, y) = clinic_model(), patients(300, 7, level=3)
    model.save(tmp_path / "parent")
    tracker = Tracker()
    parent = tracker.log(RunRecord("parent", {}, model=tmp_path / "parent")).id
    labels = np.where(np.arange(300) < 60, y, None)
    x.assign(Outcome=pd.Series(labels).str.upper()).to_csv(new := tmp_path / "new.csv", index=False)
    command = ["adapt", str(tmp_path / "parent"), str(new), "--target=outcome"]
    assert main([*command, f"--out={tmp_path}/parent"]) == 2
    assert main([*command, f"--out={tmp_path}/out"]) == 0
    wanted, output = model.adapt(x, labels).predict_proba(x)[:, 0], capsys.readouterr().out
    assert "300 rows, of which 60 have a label" in output
    assert json.loads((tmp_path / "out/adaptation.json").read_bytes())["labels"] == 60
    np.testing.assert_allclose(predicted(tmp_path / "out/model", new)["probability_ill"], wanted)
    address = output.partition("MLflow: ")[2].strip()
    with local_store_named():
        served = mlflow.pyfunc.load_model(address)
    sets = served.predict(x, params={"level": 0.8})[["in_set_ill", "in_set_well"]]
    assert (sets == model.adapt(x, labels).predict_set(x, 0.8)).all(axis=None)
    np.testing.assert_allclose(served.predict(x)["probability_ill"], wanted)
    assert tracker.client.get_run(address.split("/")[1]).data.tags["mlflow.parentRunId"] == parent


def test_a_runs_adapted_score_is_kept_apart_and_changes_nothing_else(tmp_path):
    site = np.arange(8_000) % 4
    x, y = with_shortcut(np.append(STRENGTHS, -1)[site], 2, 0)
    x.assign(y=y, site=site).to_csv(tmp_path / "t.csv", index=False)
    data = {"source": str(tmp_path / "t.csv"), "target": "y", "domain": "site", "test_domain": "3"}
    params = quick(PARAMS, {"data": data, "predictor.learner": "linear"})
    job = Job(params).run_all()
    plain = job.evaluation.metrics
    adapted = Job(
        quick(PARAMS, {"data": data, "predictor.learner": "linear", "evaluation.adapt": True}),
        products=job.products,
    ).run("evaluate")
    scores = adapted.metrics.pop("adapted")
    assert adapted.metrics == plain
    assert adapted.model.adaptation is None
    assert (scores["steps"], scores["labels"], scores["test"]["rows"]) == (["shortcut"], 0, 2_000)
    assert scores["gain"]["intervals"]["accuracy"][0] > 0.05


def test_validation_learns_from_the_population_that_the_weights_stand_for(tmp_path):
    x, y = patients(4_000, 0)
    model = CMBRLClassifier("linear", random_state=0)
    model.fit(x, y, sample_weight=np.where(y == "ill", 1, 4)).save(tmp_path)
    counts = Model.load(tmp_path).adaptation_validation[0].step.counts
    assert counts[0] / counts.sum() == pytest.approx(0.2, abs=0.03)
