"""No sum or difference of the shared scores leaves fewer than five people."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from cmbrl.evaluation.comparison import next_domain
from cmbrl.evaluation.scores import Predictions, split_scores
from cmbrl.evaluation.subgroups import scores_by, shareable_rows
from cmbrl.flows.cli import main
from cmbrl.flows.training import save_step
from cmbrl.inputs.target import Target
from cmbrl.report.sharing import shareable_metrics, shareable_page
from tests.evaluation import runs
from tests.evaluation.test_intervals import drawn, predictions
from tests.new_domain.cases import clinic_model, patients
from tests.support import rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def in_domains(sizes, visits=1):
    """Scored rows of domains with those numbers of people."""
    u = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes) * visits)
    rows = rows_of(*drawn(len(u), 2))
    return replace(rows, u=u, group=torch.arange(len(u)) // visits, domains=[*"abcd"][: len(sizes)])


@pytest.fixture
def logged(tmp_path, monkeypatch):
    """Runs `cmbrl evaluate`, and gives the records that it sent to MLflow."""
    records = []
    monkeypatch.setattr("cmbrl.flows.commands.evaluation.log_run", records.append)
    clinic_model().save(tmp_path / "model")

    def run(table, *options):
        table.to_csv(tmp_path / "new.csv", index=False)
        places = [str(tmp_path / "model"), str(tmp_path / "new.csv"), f"--out={tmp_path}/out"]
        assert main(["evaluate", *places, "--target=y", *options]) == 0
        return records

    return run


def test_the_parts_cover_all_rows_and_each_has_five_people():
    rng = np.random.default_rng(100)
    for _ in range(200):
        values = pd.Series(rng.choice([*"abcd", None], 60, p=rng.dirichlet([0.4] * 5)))
        person = rng.integers(20, size=60)
        parts = shareable_rows(values, person).values()
        assert sorted(np.concatenate([*parts])) == list(range(60))
        assert min(len(set(person[rows])) for rows in parts) >= 5


def test_a_domain_of_few_people_is_pooled_however_many_rows_it_has():
    rows = in_domains([30, 2, 20], visits=10)
    found = split_scores(rows, Predictions.of(rows, rows.x, Target([0, 1])))["per_domain"]
    assert {name: own["groups"] for name, own in found.items()} == {"a": 30, "b + c": 22}
    forecast = next_domain(rows, True, Target([0, 1]))
    assert (list(forecast["per_domain"]), forecast["domains"]) == (["a", "c"], 2)
    forecast = next_domain(in_domains([2, 2, 2, 2], visits=10), True, Target([0, 1]))
    assert (forecast["per_domain"], forecast["domains"]) == ({}, 4)


def test_a_column_that_nearly_repeats_a_shared_partition_or_another_stays_local():
    number = np.arange(200)
    columns = {
        "sex": number % 2,
        "town": number < 102,
        "age": number % 3,
        "gender": np.where(number == 0, 1, number % 2),
        "sex by age": number % 6,
    }
    columns = {name: pd.Series(values) for name, values in columns.items()}
    domains = {"a": number[:100], "b": number[100:]}
    found = scores_by(predictions(*drawn(200, 2)), columns, 0.9, {}, [domains])
    shared = shareable_metrics({"data": {}, "subgroups": {"test": found}})["subgroups"]["test"]
    assert list(found) == list(columns)
    assert list(shared) == ["sex", "age", "sex by age"]


def test_a_column_that_nearly_repeats_a_nuisance_stays_local(tmp_path):
    rows = runs.with_subgroup().assign(ward=lambda own: own.index % 3)
    rows["gender"] = rows["sex"].mask(
        rows.index == rows.query("site == 'd' and sex == 'm'").index[0], "f"
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = f"{runs.USUAL} --nuisance sex --by gender --by ward --drop gender --drop ward"
    metrics = runs.run(tmp_path / "rows.csv", options.split(), False).evaluation.metrics
    assert list(metrics["subgroups"]["test"]) == ["gender", "ward"]
    assert list(shareable_metrics(metrics)["subgroups"]["test"]) == ["ward"]


def test_a_column_that_nearly_repeats_the_domains_stays_local(tmp_path):
    rows = runs.table().assign(town=lambda own: own["site"].mask(own.index == 3, "c"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = f"{runs.USUAL} --test-domain c --by town --drop town"
    metrics = runs.run(tmp_path / "rows.csv", options.split(), False).evaluation.metrics
    assert list(metrics["subgroups"]["test"]) == ["town"]
    assert shareable_metrics(metrics)["subgroups"]["test"] == {}


@pytest.mark.parametrize("people", [4, 5])
def test_a_run_shares_no_score_of_an_unseen_domain_of_four_people(people, tmp_path):
    rows = runs.with_subgroup()
    rows["person"] = np.where(rows["site"] == "d", -1 - rows.index // 4 % people, rows.index)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = f"{runs.USUAL} --group person --by sex --nuisance sex --adapt"
    job = runs.run(tmp_path / "rows.csv", options.split())
    save_step(job, "evaluate", tmp_path / "out")
    metrics, page = job.evaluation.metrics, (tmp_path / "out/report.html").read_text("utf-8")
    shared = shareable_metrics(metrics)
    assert shared["validation"] == metrics["validation"]
    unseen = [metrics, metrics["baseline"], metrics["adapted"], *metrics["references"].values()]
    private = [own["test"]["brier"] for own in unseen]
    private += [metrics["differences"]["linear"]["test"]["brier"]]
    private += [metrics["data"]["class_counts"]["test"]]
    assert {json.dumps(own) in json.dumps(shared) for own in private} == {people == 5}
    auroc = f">{metrics['test']['auroc']:.3f}<"
    assert (auroc in page, auroc in shareable_page(page)) == (True, people == 5)


def test_mlflow_gets_no_part_of_one_person_or_of_one_label(logged, tmp_path):
    x, y = patients(300, 1)
    table = x.assign(y=y, month=np.repeat(["2024-01", "2024-02", "2024-03"], 100))
    table = table.assign(y=table["y"].where(table.index <= 200), gender=table["sex"])
    table.loc[0, ["sex", "gender"]] = "male", "female"
    table["ward"] = [None] + ["east", "west"] * 149 + ["east"]
    (record,) = logged(table, "--by=sex", "--by=gender", "--by=month", "--by=ward")
    sent = json.loads(record.files["metrics.json"])
    assert list(sent["by"]) == ["sex", "month", "ward"]
    assert [own["rows"] for own in sent["by"]["month"].values()] == [101, 100, 0]
    for parts in [*(own.values() for own in sent["by"].values()), *record.curves.values()]:
        sizes = [own["rows"] for own in parts if own["rows"]]
        assert (sum(sizes), min(sizes) >= 5) == (201, True)
    assert b"By gender" not in record.files["evaluation.html"]
    assert "By gender" in (tmp_path / "out/evaluation.html").read_text("utf-8")


def test_mlflow_gets_no_scores_of_four_people(logged):
    x, y = patients(80, 1)
    assert logged(x.assign(y=y, person=x.index % 4), "--group=person") == []
