import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import CMBRLClassifier, InputError, load
from cmbrl.adaptation.calibration import fit_line
from cmbrl.adaptation.rates import rate_shift
from cmbrl.adaptation.tilt import fit_tilt
from cmbrl.flows.cli import main
from cmbrl.steps.job import Job
from tests.new_domain.cases import (
    PARAMS,
    STRENGTHS,
    clinic_model,
    error,
    patients,
    shortcut_model,
    taken,
    with_shortcut,
)
from tests.support import local_store_named, notes_of, predicted, quick

RELEASE = Path(__file__).parents[1] / "releases/v1"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_tilt_recovers_a_known_likelihood_ratio_from_noisy_labels():
    rng = np.random.default_rng(0)
    p = rng.choice([0.25, 0.75], 50_000)
    s = rng.normal(np.where(rng.random(len(p)) < p, -0.8, 0.8))
    tilt = fit_tilt(s[:, None], np.column_stack([1 - p, p]), np.eye(2), np.ones(1))
    assert np.diff(tilt(np.array([[0.0], [1.0]]))).ravel() == pytest.approx([0, -1.6], abs=0.12)


def test_a_known_class_rate_and_a_known_line_are_recovered():
    rng = np.random.default_rng(0)
    y = 1 * (rng.random(50_000) < 0.8)
    logits = rng.normal(2 * y - 1)[:, None] * [-1, 1]
    rates = np.exp(rate_shift(special.softmax(logits, axis=1), np.full(2, 0.5))) / 2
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


def test_a_shortcut_that_is_tied_to_the_causes_fails_its_rehearsal():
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


@pytest.mark.parametrize("fault", ["unit", "code", "absent"])
def test_it_does_without_what_is_broken(fault):
    model, (x, y) = clinic_model(), patients(2_000, 7)
    chol = x["chol"] / 38.67 if fault == "unit" else x["chol"].mask(x.index % 4 == 0, -999)
    broken = x.drop(columns="chol") if fault == "absent" else x.assign(chol=chol)
    adapted = model.adapt(broken[:500])
    emptied = x.assign(chol=chol.where((chol > 0) & (fault == "code")))
    assert error(adapted, broken, y) == pytest.approx(error(model, emptied, y), rel=0.03)
    assert notes_of(lambda: adapted.predict(broken)) == ""


def test_labels_move_the_level_even_if_all_are_of_one_class_and_most_are_missing():
    model, (x, y) = clinic_model(), patients(2_000, 7, level=4)
    labels = [label if i < 25 and label == "ill" else None for i, label in enumerate(y[:300])]
    adapted = model.adapt(x[:300], labels)
    assert taken(adapted) == ["recalibration"]
    assert error(adapted, x[300:], y[300:]) < 0.5 * error(model, x[300:], y[300:])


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
    np.testing.assert_array_equal(
        adapted.adapt(x).predict_proba(x), model.adapt(x).predict_proba(x)
    )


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
    from cmbrl.flows.tracking import Tracker

    model, (x, y) = clinic_model(), patients(300, 7, level=3)
    model.save(tmp_path / "parent")
    tracker = Tracker()
    tracker.log_model(parent := tracker.start("parent"), tmp_path / "parent")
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
