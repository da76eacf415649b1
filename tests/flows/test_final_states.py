"""What Prefect and MLflow show once a sweep has stopped. Variables name the servers."""

import os
import signal
from itertools import count

import httpx2
import pandas as pd
import psutil
import pytest

from cmbrl.flows.prefect import NO_RETRY, RunOnce, current_flow_run, run_as_flow, update_links
from cmbrl.flows.sharing import TOO_FEW, WITHHELD
from cmbrl.steps import prepare
from tests.flows.conftest import run_here
from tests.flows.stores import (
    children,
    deliver_events,
    everything_logged,
    mlflow_client,
    prefect_items,
    prefect_post,
)
from tests.flows.test_report import opened
from tests.support import CMBRL, ROLE_OPTIONS, call, hospital_table, wait_until

pytestmark = pytest.mark.slow
LEARNER = """
import pathlib, time
from sklearn.linear_model import LogisticRegression

class Stuck(LogisticRegression):
    def fit(self, X, y):
        pathlib.Path(__file__).with_name("stuck").touch()
        time.sleep(600)

class Failing(LogisticRegression):
    def fit(self, X, y):
        raise ValueError("It broke.")
"""
NAMES = (f"out{number}" for number in count())


class Study:
    def __init__(self, folder, servers):
        hospital_table().to_csv(folder / "t.csv", index=False)
        (folder / "own.py").write_text(LEARNER)
        self.folder, self.out, self.servers = folder, next(NAMES), servers
        self.prefect, self.mlflow = (
            servers["PREFECT_API_URL"],
            mlflow_client(servers["MLFLOW_TRACKING_URI"]),
        )

    def command(self, methods, *options):
        fixed = ["--seeds=1", f"--out={self.out}", f"--methods={methods}", *ROLE_OPTIONS]
        return [*CMBRL, "sweep", self.folder / "t.csv", *fixed, *options]

    def flow(self):
        return prefect_items(
            self.prefect, "flow_runs", flow_runs={"name": {"like_": f" {self.out}:"}}
        )[0]

    def deployments(self):
        return prefect_items(
            self.prefect, "deployments", deployments={"name": {"any_": [self.out]}}
        )

    def states(self):
        """Those of the sweep, of its cells, and of all their tasks."""
        flow = self.flow()
        cells = prefect_items(
            self.prefect, "flow_runs", flow_runs={"parent_flow_run_id": {"any_": [flow["id"]]}}
        )
        family = {"id": {"any_": [run["id"] for run in (flow, *cells)]}}
        tasks = prefect_items(self.prefect, "task_runs", flow_runs=family)
        return (
            flow["state_type"],
            sorted(run["state_type"] for run in cells),
            {t["state_type"] for t in tasks},
        )

    def parents(self):
        experiment = self.mlflow.get_experiment_by_name("cmbrl").experiment_id
        return self.mlflow.search_runs([experiment], f"attributes.run_name LIKE '% {self.out}:%'")

    def post(self, path, body):
        prefect_post(self.prefect, path, body)


@pytest.fixture
def study(tmp_path, ui):
    return Study(tmp_path, {"PREFECT_API_URL": ui["prefect"], "MLFLOW_TRACKING_URI": ui["mlflow"]})


@pytest.mark.parametrize(
    ("how", "workers"), [("Ctrl-C", 2), ("SIGTERM", 1), ("cancel", 1), ("served", 1)]
)
def test_a_stopped_sweep_is_shown_as_stopped(how, workers, study, start, request):
    options = [
        "--no-references",
        "--test-domain=east",
        f"--workers={workers}",
        *["--serve"] * (how == "served"),
    ]
    process = start(
        *study.command("own:Stuck", *options), cwd=study.folder, env=os.environ | study.servers
    )
    if how == "served":
        (deployment,) = wait_until(study.deployments, pause=0.5)
        assert str(study.folder) not in str(deployment)
        study.post(f"deployments/{deployment['id']}/create_flow_run", {})
    wait_until((study.folder / "stuck").exists)
    assert [run.info.status for run in study.parents()] == ["RUNNING"]
    if how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    elif how == "SIGTERM":
        process.terminate()
    elif how == "cancel":
        page, site = request.getfixturevalue("page"), study.prefect.removesuffix("/api")
        page.goto(f"{site}/v2/runs/flow-run/{study.flow()['id']}")
        page.get_by_role("button", name="Open menu").first.click(timeout=60_000)
        page.get_by_role("menuitem", name="Cancel").click()
        page.get_by_role("alertdialog").get_by_role("button", name="Cancel Flow Run").click()
    else:
        study.post(f"flow_runs/{study.flow()['id']}/set_state", {"state": {"type": "CANCELLING"}})
    if how != "served":
        assert process.wait(90) == 130
    wait_until(lambda: study.parents()[0].info.status == "KILLED", 90, 0.5)
    wait_until(lambda: study.states()[:2] == ("CANCELLED", ["CANCELLED"]), 30, 0.5)
    wait_until(lambda: study.states()[2] <= {"COMPLETED", "CANCELLED"}, 30, 0.5)
    of_sweep = {"flow_run_id": {"any_": [study.flow()["id"]]}}
    assert "Crash" not in str(prefect_items(study.prefect, "logs", logs=of_sweep))


def test_a_failed_cell_fails_the_sweep_whose_log_and_link_say_so(study):
    command = study.command(
        "linear,own:Failing", "--test-domain=east", "--workers=2", "--no-references"
    )
    call(*command, cwd=study.folder, status=1, **study.servers)
    assert study.states()[:2] == ("FAILED", ["COMPLETED", "FAILED"])
    (parent,), of_sweep = study.parents(), {"any_": [study.flow()["id"]]}
    runs = {run.info.status: run for run in children(study.mlflow, parent.info.run_id)}
    assert (parent.info.status, set(runs)) == ("FAILED", {"FAILED", "FINISHED"})
    carriers = {"task_runs": {"flow_run_id": of_sweep, "name": {"like_": "own:Failing"}}}
    assert {
        task["state_type"] for task in prefect_items(study.prefect, "task_runs", **carriers)
    } == {"FAILED"}
    lines = [
        log["message"]
        for log in prefect_items(study.prefect, "logs", logs={"flow_run_id": of_sweep})
    ]
    assert any("/2] east: own:Failing" in line and "It broke." in line for line in lines)
    artifacts = prefect_items(study.prefect, "artifacts", flow_runs={"id": of_sweep})
    assert any(f"runs/{parent.info.run_id}" in artifact["data"] for artifact in artifacts)

    done = runs["FINISHED"]
    assert done.info.end_time - done.info.start_time == pytest.approx(
        1_000 * done.data.metrics["seconds"], abs=2
    )
    model = study.mlflow.get_logged_model(done.outputs.model_outputs[0].model_id)
    assert model.name == "east, linear, seed 0"
    assert {"test_auroc", "test_auroc_low"} <= {metric.key for metric in model.metrics}


def test_an_error_that_may_quote_the_data_is_shown_only_locally(study, monkeypatch):
    def refuse_east(job):
        if job.params.data.test_domain == "east":
            raise ValueError(" ".join(["Private", "cell"]))
        return usual(job)

    usual = prepare.run
    monkeypatch.setattr(prepare, "run", refuse_east)
    monkeypatch.setattr("cmbrl.flows.sweep.running._refuse_bad_data", lambda *_: None)
    command = study.command("linear", "--no-references")
    assert "Private cell" in run_here(*command, cwd=study.folder, status=1, **study.servers)
    assert "Private cell" in (study.folder / study.out / "results.csv").read_text()
    deliver_events()
    wait_until(lambda: "FAILED" in study.states()[2])
    shared = [
        prefect_items(study.prefect, kind, **{kind: {"state": {"type": {"any_": ["FAILED"]}}}})
        for kind in ("flow_runs", "task_runs")
    ]
    shared += prefect_items(
        study.prefect, "logs", logs={"level": {"ge_": 20}}, sort="TIMESTAMP_DESC"
    )
    assert WITHHELD in str(shared)
    assert "Private cell" not in str(shared)
    logged = everything_logged(study.parents()[0].info.run_id)
    assert WITHHELD.encode() in logged
    assert b"Private cell" not in logged
    assert str(study.folder) not in f"{shared} {logged}"


def test_scores_of_a_domain_of_three_people_stay_in_the_folder(study):
    table = hospital_table()
    table.loc[:2, "hospital"] = "tiny"
    table.to_csv(study.folder / "t.csv", index=False)
    command = study.command("linear", "--no-references", "--test-domain=tiny", "--test-domain=east")
    run_here(*command, cwd=study.folder, **study.servers)
    deliver_events()
    assert "tiny" in (study.folder / study.out / "table.md").read_text()
    (parent,), of_sweep = study.parents(), {"any_": [study.flow()["id"]]}
    assert (parent.data.metrics, study.mlflow.list_artifacts(parent.info.run_id)) == ({}, [])
    runs = {run.info.run_name[:4]: run for run in children(study.mlflow, parent.info.run_id)}
    assert ["test_accuracy" in runs[name].data.metrics for name in ("east", "tiny")] == [
        True,
        False,
    ]
    logs = prefect_items(study.prefect, "logs", logs={"flow_run_id": of_sweep})
    assert f"[1/2] tiny: linear, seed 0: {TOO_FEW}" in [log["message"] for log in logs]
    artifacts = prefect_items(study.prefect, "artifacts", flow_runs={"id": of_sweep})
    assert [own["data"] for own in artifacts if own["key"] == "sweep-results"] == [TOO_FEW]


def test_a_second_sweep_into_a_folder_keeps_the_firsts_table_and_each_gets_a_page(study, request):
    first, second = (
        study.command("linear", "--adapt"),
        study.command("linear", "--adapt", "--test-domain=east"),
    )
    for command in (first, second, first):
        run_here(*command, cwd=study.folder, **study.servers)
    table = pd.read_csv(study.folder / study.out / "results.csv").set_index("test_domain")
    whole, part = sorted(study.parents(), key=lambda run: len(run.info.run_name))
    means = [run.data.metrics["mean_test_accuracy_linear"] for run in (whole, part)]
    assert means == pytest.approx([table["accuracy"].mean(), table["accuracy"]["east"]])
    assert ["north" in run.data.tags["mlflow.note.content"] for run in (whole, part)] == [
        True,
        False,
    ]
    assert [len(children(study.mlflow, run.info.run_id)) for run in (whole, part)] == [3, 1]
    assert {"auroc_low", "boosting_brier", "adapted_accuracy", "sensitivity"} <= set(table)
    opened(page := request.getfixturevalue("page"), study.folder / study.out / "report.html")
    assert "linear is the only method" in page.inner_text("#verdict")
    assert page.locator(".metric").first.locator(".forest").count() == 4
    assert "cannot be compared" in page.inner_text("#adapted")


def test_a_sweep_that_grows_keeps_its_run_and_deleted_runs_come_back(study):
    def cells_after(*options):
        run_here(*study.command("linear", *options), cwd=study.folder, **study.servers)
        (parent,) = study.parents()
        found = {run.info.run_id for run in children(study.mlflow, parent.info.run_id)}
        assert found == set(pd.read_csv(study.folder / study.out / "results.csv")["mlflow_run_id"])
        assert "mean_test_accuracy_linear" in parent.data.metrics
        return found

    (first,) = cells_after("--test-domain=east")
    assert first in (more := cells_after("--test-domain=east", "--seeds=2"))
    assert "2 seeds" in study.parents()[0].info.run_name
    study.mlflow.delete_run(first)
    again = cells_after("--test-domain=east", "--seeds=2")
    assert again & more == more - {first}
    for run_id in (study.parents()[0].info.run_id, *again):
        study.mlflow.delete_run(run_id)
    assert len(cells_after("--test-domain=east", "--seeds=2") - again) == 2


def test_a_stopped_sweep_leaves_no_old_page_and_no_empty_parent(study, monkeypatch):
    def run(*options, status=0):
        command = study.command("linear", "--no-references", *options)
        run_here(*command, cwd=study.folder, status=status, **study.servers)

    def interrupt(*_):
        raise KeyboardInterrupt

    run("--test-domain=east")
    with monkeypatch.context() as patch:
        patch.setattr("cmbrl.flows.sweep.executors.compute", interrupt)
        run("--test-domain=north", status=130)
        assert (study.folder / study.out / "report.html").exists()
        run(status=130)
    assert [path.name for path in (study.folder / study.out).glob("[!.]*.*")] == ["results.csv"]
    assert [len(children(study.mlflow, run.info.run_id)) for run in study.parents()] == [1]


def test_a_sweep_that_is_stopped_after_its_last_cell_keeps_its_page(study, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("cmbrl.flows.sweep.tracking.Progress.log_table", interrupt)
    command = study.command("linear", "--no-references", "--test-domain=east")
    run_here(*command, cwd=study.folder, status=130, **study.servers)
    assert "linear is the only method" in (study.folder / study.out / "report.html").read_text()


def test_links_to_the_local_store_follow_its_port_and_others_stay(study):
    old = "[A cell](http://127.0.0.1:5000/#/experiments/1/runs/"
    for name, note in (("local", None), ("own", "On a server of your own")):
        study.post(
            "artifacts/",
            {"key": "mlflow-run", "type": "markdown", "data": f"{old}{name})", "description": note},
        )
    before = psutil.Process().children()
    update_links(study.prefect, "http://127.0.0.1:5001")
    deliver_events()
    assert set(psutil.Process().children()) <= set(before), "Prefect started a second server."
    links = {str(artifact["data"]) for artifact in prefect_items(study.prefect, "artifacts")}
    assert {f"{old}local)".replace("5000", "5001"), f"{old}own)"} <= links


def test_work_that_prefect_refuses_runs_once_unwatched(study, monkeypatch, capsys):
    def refusing(*_, **__):
        raise httpx2.HTTPError("503 Service Unavailable")

    runs = []
    monkeypatch.setattr("prefect.client.orchestration.SyncPrefectClient.create_flow_run", refusing)
    run_as_flow(study.prefect, "cell", "refused", RunOnce(lambda: runs.append(current_flow_run())))
    assert runs == [None]
    assert "Prefect has no full record of refused" in capsys.readouterr().err


def test_retry_in_the_ui_says_how_to_resume_and_does_not_wait(study):
    run_as_flow(study.prefect, "sweep", f"in {study.out}:", RunOnce(list), cancellable=True)
    retry = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}, "force": True}
    for _ in range(2):
        study.post(f"flow_runs/{study.flow()['id']}/set_state", retry)
        wait_until(lambda: study.flow()["state_type"] == "CANCELLED", 60, 0.5)
        assert study.flow()["state"]["message"] == NO_RETRY
