"""`evaluate` and `cmbrl evaluate`: a saved model on labelled rows, by subgroup and by batch."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError
from cmbrl.evaluation.subgroups import as_categories, subgroup_scores
from cmbrl.flows.cli import main
from cmbrl.model.trained import Model
from tests.evaluation.test_intervals import drawn, estimates, predictions
from tests.new_domain.cases import PARAMS, clinic_model, flats, patients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OTHER = {"ill": "well", "well": "ill"}


def monthly(levels, rows=400):
    """Patients of a month for each level of risk, in no order."""
    months = [patients(rows, 20 + i, level) for i, level in enumerate(levels)]
    parts = [x.assign(y=y, month=f"2024-{i + 1:02}") for i, (x, y) in enumerate(months)]
    return pd.concat(parts, ignore_index=True).sample(frac=1, random_state=0)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `cmbrl evaluate` without MLflow, and gives what it printed and its metrics.json."""
    monkeypatch.setattr("cmbrl.flows.commands.evaluation.log_run", lambda _: None)
    clinic_model().save(tmp_path / "model")

    def run(table, *options, status=0):
        table.to_csv(tmp_path / "new.csv", index=False)
        places = [str(tmp_path / "model"), str(tmp_path / "new.csv"), f"--out={tmp_path}/out"]
        assert main(["evaluate", *places, "--target=y", *options]) == status
        found = None if status else json.loads((tmp_path / "out/metrics.json").read_bytes())
        return "".join(capsys.readouterr()), found

    return run


@pytest.mark.parametrize("classes", [2, 3, None])
def test_weights_give_the_figures_and_influences_of_repeated_rows(classes):
    (output, y), counts = drawn(300, classes), np.random.default_rng(1).integers(1, 6, 300)
    repeated = estimates(output.repeat(counts, 0), y.repeat(counts), 2.0)
    for name, own in estimates(output, y, 2.0, counts / 100).items():
        assert own.value == pytest.approx(repeated[name].value, abs=1e-5), name
        summed = np.bincount(np.arange(300).repeat(counts), repeated[name].influence)
        assert own.influence == pytest.approx(summed, abs=1e-5), name


def test_each_subgroup_has_the_figures_of_scikit_learn():
    model, (x, y) = clinic_model().adapt(patients(5, 0)[0], threshold=0.3), patients(900, 5)
    weight = np.random.default_rng(0).integers(0, 4, 900)
    found = model.evaluate(x, np.where(x.index < 50, None, y), "sex", sample_weight=weight)
    assert found.index.tolist() == ["all", "female", "male"]
    own = (x["sex"] == "male") & (x.index >= 50)
    truth, w, said = y[own] == "well", weight[own], model.predict(x[own]) == "well"
    p, sets = model.predict_proba(x[own])[:, 1], model.predict_set(x[own])
    wanted = {
        "rows": np.count_nonzero(w),
        "auroc": metrics.roc_auc_score(truth, p, sample_weight=w),
        "brier": metrics.brier_score_loss(truth, p, sample_weight=w),
        "accuracy": metrics.accuracy_score(truth, said, sample_weight=w),
        "ppv": metrics.precision_score(truth, said, sample_weight=w),
        "npv": metrics.precision_score(~truth, ~said, sample_weight=w),
        "coverage": np.average(np.where(truth, sets[:, 1], sets[:, 0]), weights=w),
    }
    assert found.loc["male", list(wanted)].to_dict() == pytest.approx(wanted, abs=1e-6)
    assert (found["auroc_low"] < found["auroc"]).all()


def test_values_keep_their_type_and_groups_widen_the_intervals():
    model, (x, y) = clinic_model(), patients(200, 5)
    assert model.evaluate(x, y, [10, 9, 9, None] * 50).index.tolist() == ["all", 9, 10, "(missing)"]
    assert "sex = male" in model.evaluate(x, y, x.assign(old=x["age"] > 60)[["sex", "old"]]).index
    copies = np.arange(200).repeat(4)
    once, together = model.evaluate(x, y), model.evaluate(x.iloc[copies], y[copies], groups=copies)
    assert together["brier_low"].item() == pytest.approx(once["brier_low"].item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": [1, 2]}, "X has 20 rows, and by 2"),
        ({"by": "ward"}, "no column 'ward'"),
        ({"y": [None] * 20}, "nothing to score"),
        ({"sample_weight": [-1] * 20}, "is negative"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    x, y = patients(20, 1)
    with pytest.raises(InputError, match=message):
        clinic_model().evaluate(x, **{"y": y} | options)


def test_the_monitor_is_quiet_until_the_risk_moves_and_then_says_since_when(command):
    said, found = command(monthly([0] * 6), "--by=month", "--by=sex")
    assert "The model holds up on these rows." in said
    assert found["batches"] == ["month"]
    said, found = command(monthly([0, 0, 0, 0, 1.5, 1.5]), "--by=month")
    assert "It is time to adapt this model." in said
    assert "In '2024-06', the model expects" in said
    assert "That began in '2024-05'." in said
    assert [bool(own["drift"]) for own in found["by"]["month"].values()] == [False] * 4 + [True] * 2


def test_small_batches_of_a_rare_outcome_raise_no_false_alarm():
    rng, rows = np.random.default_rng(0), np.arange(6_000)
    logits = np.column_stack([0 * rows, rng.normal(-4.3, 1, len(rows))])
    whole = predictions(logits, 1 * (logits[:, 1] > rng.logistic(size=6_000)))
    batches = dict(enumerate(np.split(rows, 60)))
    found = subgroup_scores(whole, batches, 0.9).values()
    assert any(own["prevalence"] == 0 for own in found)
    assert not any(own["drift"] for own in found)


def test_the_monitor_finds_a_broken_column_in_a_batch_that_has_no_labels_yet(command):
    table = monthly([0] * 3)
    last = table["month"] == "2024-03"
    table = table.assign(chol=table["chol"] / np.where(last, 38.67, 1), y=table["y"].mask(last))
    said, found = command(table, "--by=month")
    assert "Check the inputs." in said
    assert found["all"]["rows"] == 800
    findings = [own["findings"] for own in found["by"]["month"].values()]
    assert findings == [[], [], [{"column": "chol", "problem": "unit or scale"}]]


def with_fault(table, column, months, factor):
    broken = table["month"].isin([f"2024-{month:02}" for month in months])
    return table.assign(**{column: table[column] * np.where(broken, factor, 1)})


def test_a_fault_that_was_mended_is_only_mentioned(command):
    table = with_fault(monthly([0] * 7), "chol", [1, 2, 3], 1 / 38.67)
    said, found = command(table, "--by=month", "--by=sex")
    assert found["all"]["findings"]
    assert said.startswith("The model holds up on the latest batches.")
    assert "'chol' (unit or scale) from '2024-01' to '2024-03'" in said
    later = table[table["month"] > "2024-03"]
    wanted = clinic_model().evaluate(later, later["y"])["auroc"].item()
    assert found["present"]["auroc"] == pytest.approx(wanted)
    assert f"AUROC: {wanted:.3f}" in said


def test_each_fault_has_its_own_date(command):
    table = with_fault(monthly([0] * 6), "chol", [2, 3, 4, 5, 6], 1 / 38.67)
    said, _ = command(with_fault(table, "age", [5, 6], 12), "--by=month")
    assert "'chol' (unit or scale). That began in '2024-02'." in said
    assert "'age' (unit or scale). That began in '2024-05'." in said
    assert said.count("\n- ") == 2


def test_a_batch_too_small_to_show_a_drift_does_not_end_it(command):
    table = monthly([0, 0, 1.5, 1.5]).sort_values("month")[: 3 * 400 + 8]
    said, found = command(table, "--by=month")
    assert not found["by"]["month"]["2024-04"]["drift"]
    assert "It is time to adapt this model." in said


def test_a_missed_goal_and_a_reversed_ranking_are_not_green(command, tmp_path):
    table = monthly([0] * 4)
    flipped = table["y"].mask(table["month"] == "2024-04", table["y"].map(OTHER))
    said, _ = command(table.assign(y=flipped), "--by=month")
    assert said.startswith("Do not rely")
    assert "the wrong way round" in said
    clinic_model().adapt(*patients(2_000, 3), sensitivity=0.9).save(tmp_path / "model")
    x, y = patients(800, 4, older=10)
    table = pd.concat([table, x.assign(y=y, month="2024-05")])
    assert "In '2024-05', a sensitivity of 90% was asked for" in command(table, "--by=month")[0]
    assert "A sensitivity of 90% was asked for" in command(x.assign(y=y))[0]


def test_subgroups_of_one_class_are_all_listed_by_accuracy_worst_first(command):
    x, y = patients(2_900, 6)
    table = x.assign(y=y, right=clinic_model().predict(x) == y)
    kind = np.where(y == "ill", x.index % 14, 14 + x.index % 14)
    kind[table.query("not right and y == 'ill'").index[:60]] = 28
    table["kind"] = [f"kind {number}" for number in kind]
    said, _ = command(table, "--by=kind")
    lines = re.findall(r"^  (kind \d+) +\d+ +([\d.]+)%", said, re.MULTILINE)
    wanted = 100 * table.groupby("kind")["right"].mean()
    assert {name: float(own) for name, own in lines} == pytest.approx(dict(wanted), abs=0.051)
    assert [float(own) for _, own in lines] == sorted(float(own) for _, own in lines)
    assert "Most predictions are wrong where 'kind' is 'kind 28'." in said
    assert not re.search("n/a|[Aa]dapt|Off target", said)


def test_each_command_that_the_monitor_advises_runs(command, tmp_path):
    """test_advice.py runs the options that it advises for training."""
    table = monthly([0, 1.5, 1.5], 120)
    table = table.assign(**{"the id": np.arange(360) // 2, "w": np.resize([1, 2], 360)})
    said = "".join(
        command(own, "--by=month", "--group=the id", "--weight=w")[0]
        for own in (table, with_fault(table, "age", [3], 12))
    )
    advised = [shlex.split(line) for line in set(re.findall("`(cmbrl .*?)`", said))]
    assert {words[1] for words in advised} == {"audit", "adapt", "evaluate"}
    places = {"MODEL": tmp_path / "model", "ROWS": tmp_path / "new.csv", "DIR": tmp_path / "new"}
    for _, *words in advised:
        assert main([str(places.get(word, word)) for word in words]) == 0
        assert words[0] == "audit" or {"the id", "w"} <= set(words)


def test_the_command_gives_what_python_does_and_pools_single_people(command, tmp_path):
    table = monthly([0]).assign(w=np.resize([1, 2.5], 400), person=np.arange(400) // 2)
    table["ward"] = ["=a"] * 388 + list("bbccddeeffgg")
    command(table, "--by=ward", "--weight=w", "--group=person", "--level=0.8")
    found = pd.read_csv(tmp_path / "out/evaluation.csv")
    assert found["value"].tolist() == ["all", "'=a", "(rare values)"]
    wanted = clinic_model().evaluate(
        table, table["y"], groups=table["person"], sample_weight=table["w"], level=0.8
    )
    np.testing.assert_allclose(found[wanted.columns][:1], wanted, rtol=1e-5)
    assert "no column 'wards'" in command(table, "--by=wards", status=2)[0]
    assert "'age'" in command(table.drop(columns="age"), status=2)[0]


@pytest.mark.parametrize(
    ("name", "values", "order"),
    [
        ("week", ["week 10", "week 9", "week 1"], ["week 1", "week 9", "week 10"]),
        ("day", ["30/01/2024", "02/02/2024"], ["2024-01-30", "2024-02-02"]),
        ("month", ["Mar", "Jan", "Feb"], ["Jan", "Feb", "Mar"]),
        (
            "month",
            ["Jan", "Dec", "Sep", "Feb", "Nov", "Oct"],
            ["Sep", "Oct", "Nov", "Dec", "Jan", "Feb"],
        ),
        ("when", ["1Q23", "3Q22", "4Q22"], ["3Q22", "4Q22", "1Q23"]),
        ("batch_no", ["2", "10", "1"], ["1", "2", "10"]),
        ("wave", pd.Categorical([*"cab"], [*"bca"], ordered=True), [*"bca"]),
        ("period", ["early", "late", "middle"], None),
        ("ward", ["ward 1", "ward 2", "ward 3"], None),
        ("band", ["<40", "40-64", "65+"], None),
        ("age", ["40", "50", "60"], None),
        ("smoker", ["0", "1"], None),
    ],
)
def test_batches_are_told_from_subgroups(name, values, order, tmp_path):
    clinic_model().save(tmp_path)
    found = as_categories(pd.DataFrame({name: values}), Model.load(tmp_path))[name].cat
    assert (list(found.categories) if found.ordered else None) == order


def test_coefficients_are_in_the_columns_own_units():
    x, y = flats(3_000, 0)
    model = CMBRLRegressor(learner="linear", params=PARAMS, random_state=0).fit(x, y + 7)
    found = model.coefficients_["coefficient"]
    assert found[["area", "view"]].tolist() == pytest.approx([3, 10], rel=0.03)
    assert (found["(intercept)"] + x @ found[1:]).to_numpy() == pytest.approx(
        model.predict(x), 1e-5
    )
    odds = clinic_model().coefficients_["odds_ratio"]
    assert np.log(odds[["age", "chol"]]).tolist() == pytest.approx([-1 / 9, -1 / 30], rel=0.15)
    assert not hasattr(CMBRLClassifier("boosting").fit(x[:60], y[:60] > 240), "coefficients_")


@pytest.mark.slow
def test_the_command_logs_curves_below_the_models_run(tmp_path):
    from cmbrl.flows.mlflow import Tracker
    from cmbrl.storage.files import sha256_of

    clinic_model().save(tmp_path / "model")
    monthly([0, 0, 2], 100).to_csv(tmp_path / "new.csv", index=False)
    tracker, tag = Tracker(), {"cmbrl.model": sha256_of(tmp_path / "model/model.json")}
    parent = tracker.start("training", tag).info.run_id
    places = [str(tmp_path / name) for name in ("model", "new.csv")]
    assert main(["evaluate", *places, "--target=y", "--by=month"]) == 0
    query = f"tags.`mlflow.parentRunId` = '{parent}'"
    (run,) = tracker.client.search_runs([tracker.experiment], query)
    assert (run.data.metrics["test_rows"], run.data.params["by_1"]) == (300, "month")
    curve = tracker.client.get_metric_history(run.info.run_id, "by_1_mean_error")
    assert max(curve, key=lambda point: point.value).step == 2
    assert "evaluation.html" in [f.path for f in tracker.client.list_artifacts(run.info.run_id)]
