"""Real sweeps, which report to the servers of `cmbrl ui`."""

import os
import random
import signal
import sqlite3
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import httpx2
import mlflow
import pandas as pd
import pytest

from cmbrl import load
from cmbrl.flows.servers import answers, free_port
from tests.flows.conftest import run_here
from tests.flows.stores import (
    children,
    finished_cells,
    mlflow_client,
    prefect_items,
    prefect_post,
    results,
)
from tests.support import (
    CMBRL,
    QUICK_OPTIONS,
    ROLE_OPTIONS,
    call,
    hospital_table,
    wait_until,
    write_extensions,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, ui):
    path = tmp_path_factory.mktemp("sweep") / "hospitals.csv"
    hospital_table().to_csv(path, index=False)
    options = [
        *ROLE_OPTIONS,
        *QUICK_OPTIONS,
        "--methods=cmbrl",
        "--set=latent.encoder=x",
        "--seeds=2",
        "--no-references",
    ]
    return [*CMBRL, "sweep", path, *options]


@pytest.fixture(scope="module")
def whole(sweep):
    out = sweep[4].with_name("whole")
    run_here(*sweep, "--out", out)
    return out


def test_prefect_shows_each_cell_with_its_phases_tests_and_link(whole, ui, page):
    url, name = ui["prefect"], "east: cmbrl, seed 0"
    cell = prefect_items(url, "flow_runs", flow_runs={"name": {"any_": [name]}})[0]
    of_cell = {"flow_runs": {"id": {"any_": [cell["id"]]}}}
    wanted = {
        "train_vae",
        "mi_tests",
        "test-latent-0",
        "test-latent-1",
        "train_predictor",
        "evaluate",
    }
    wait_until(
        lambda: wanted <= {task["name"] for task in prefect_items(url, "task_runs", **of_cell)}
    )
    run_id = pd.read_csv(whole / "results.csv")["mlflow_run_id"][0]
    (link,) = prefect_items(url, "artifacts", **of_cell)
    assert f"{ui['mlflow']}/#/experiments/1/runs/{run_id}" in link["data"]
    tables = prefect_items(url, "artifacts", artifacts={"key": {"any_": ["sweep-results"]}})
    assert (whole / "table.md").read_text() in [table["data"] for table in tables]
    page.goto(link["data"].partition("(")[2].rstrip(")"))
    page.get_by_text(name).first.wait_for(timeout=60_000)
    page.goto(url.removesuffix("/api") + "/runs")
    page.get_by_text("sweep of hospitals.csv into whole").first.wait_for(timeout=60_000)


def test_a_run_reports_to_the_server_that_is_up(sweep, ui, tmp_path):
    run_here(*CMBRL, "run", sweep[4], *ROLE_OPTIONS, "--method=linear", "--out", tmp_path)
    named = {"flow_runs": {"name": {"any_": ["linear on hospitals.csv, seed 0"]}}}
    (link,) = prefect_items(ui["prefect"], "artifacts", **named)
    assert link["data"].startswith(f"[This run in MLflow]({ui['mlflow']}")


def test_mlflow_compares_registers_and_serves_the_cells(whole, ui, start):
    table, client = pd.read_csv(whole / "results.csv"), mlflow_client(ui["mlflow"])
    first = table.iloc[0]
    runs = children(client, client.get_run(first["mlflow_run_id"]).data.tags["mlflow.parentRunId"])
    logged = {run.info.run_id: run.data.metrics["test_accuracy"] for run in runs}
    assert logged == pytest.approx(
        dict(zip(table["mlflow_run_id"], table["accuracy"], strict=True))
    )
    assert 20 < len(runs[0].data.metrics) <= 32
    assert len({frozenset(run.data.params) for run in runs}) == 1
    phases = {
        run.info.run_name: run.info.run_id for run in children(client, first["mlflow_run_id"])
    }
    assert set(phases) == {"Phase I: latents", "Phase II: blanket", "Phase III: predictor"}
    assert len(client.get_metric_history(phases["Phase I: latents"], "vae_reconstruction")) == 40
    assert "curves.png" in [
        file.path for file in client.list_artifacts(phases["Phase II: blanket"])
    ]
    assert "report.html" in [file.path for file in client.list_artifacts(first["mlflow_run_id"])]

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=ui["mlflow"]):
        mlflow.register_model(f"runs:/{first['mlflow_run_id']}/model", "best")
    port, new = free_port(), hospital_table(5, seed=1).assign(pain="new")
    serve = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/best/1",
        "--env-manager=local",
        f"--port={port}",
    ]
    start(*serve, env=os.environ | {"MLFLOW_TRACKING_URI": ui["mlflow"]})
    wait_until(lambda: answers(f"http://127.0.0.1:{port}"))
    request = {"dataframe_records": new.to_dict("records")}
    reply = httpx2.post(
        f"http://127.0.0.1:{port}/invocations", json=request, trust_env=False, timeout=60
    )
    served = [row["probability_yes"] for row in reply.json()["predictions"]]
    assert served == pytest.approx(load(whole / first["model"]).predict_proba(new)[:, 1])


def test_after_kills_at_any_moment_no_cell_is_lost_or_repeated(sweep, whole, start, tmp_path):
    def advanced(process, count):
        return len(finished_cells(tmp_path)) > count or process.poll() is not None

    rng, done = random.Random(0), {}
    for kill in range(4):
        process = start(*sweep, "--out", tmp_path, stdout=subprocess.PIPE)
        assert b"still to run" in process.stdout.readline()
        if kill % 2:
            wait_until(partial(advanced, process, len(done)))
        time.sleep(rng.uniform(0, 0.7 if kill % 2 else 5))
        process.send_signal(signal.SIGINT if kill == 3 else signal.SIGKILL)
        status = process.wait(120)
        assert status == 130 or kill != 3
        before, done = done, finished_cells(tmp_path)
        assert before.items() <= done.items()
        assert all(load(tmp_path / "cells" / key) for key in done)
    assert done
    run_here(*sweep, "--out", tmp_path)
    assert done.items() <= finished_cells(tmp_path).items()
    pd.testing.assert_frame_equal(results(tmp_path), results(whole))
    client, run_ids = mlflow_client(), pd.read_csv(tmp_path / "results.csv")["mlflow_run_id"]
    runs = children(client, client.get_run(run_ids[0]).data.tags["mlflow.parentRunId"])
    assert sorted(run.info.run_id for run in runs) == sorted(run_ids)


def test_two_workers_give_the_same_results_and_a_second_sweep_is_refused(
    sweep, whole, start, tmp_path
):
    first = start(*sweep, "--workers=2", "--out", tmp_path, stdout=subprocess.PIPE)
    first.stdout.readline()
    first.send_signal(signal.SIGSTOP)
    assert "Another sweep is running" in run_here(*sweep, "--out", tmp_path, status=2)
    first.send_signal(signal.SIGCONT)
    assert first.wait(600) == 0
    pd.testing.assert_frame_equal(results(tmp_path), results(whole))


def test_a_failing_cell_is_recorded_and_a_grid_trains_no_extra_vae(sweep, tmp_path):
    command = [*sweep, "--seeds=1", "--test-domain=east", "--out", tmp_path]
    run_here(*command, "--grid=predictor.learning_rate=0.003,1e20", status=1)
    table, done = results(tmp_path), finished_cells(tmp_path)
    assert table["status"].tolist() == ["ok", "failed"]
    assert "NaN" in table["error"][1]
    assert len(list(tmp_path.glob("work/train_vae-*"))) == 1
    assert "2 cells, of which 1 are still to run" in run_here(*command, "--methods=cmbrl,erm")
    assert done.items() < finished_cells(tmp_path).items()
    (tmp_path / "table.md").write_text("My own table")
    assert "table.md has changed since" in run_here(*command, status=2)


def test_a_finished_sweep_needs_no_server(sweep, whole):
    before, dead = pd.read_csv(whole / "results.csv"), f"http://127.0.0.1:{free_port()}"
    output = run_here(*sweep, "--out", whole, PREFECT_API_URL=dead, MLFLOW_TRACKING_URI=dead)
    assert "0 are still to run" in output
    assert "saved, but not in MLflow" in output
    pd.testing.assert_frame_equal(pd.read_csv(whole / "results.csv"), before)


def test_a_served_sweep_starts_when_prefect_asks(sweep, whole, ui, start, tmp_path):
    start(*sweep, "--seeds=1", "--test-domain=east", "--serve", "--out", tmp_path / "served")
    named = {"deployments": {"name": {"any_": ["served"]}}}
    (deployment,) = wait_until(lambda: prefect_items(ui["prefect"], "deployments", **named))
    # The request meets another write, as it may at any time, and is refused at first.
    database = Path(os.environ["PREFECT_HOME"], "prefect.db")
    writer = sqlite3.connect(database, timeout=60, check_same_thread=False)
    writer.execute("BEGIN IMMEDIATE")
    threading.Timer(1, writer.close).start()
    prefect_post(ui["prefect"], f"deployments/{deployment['id']}/create_flow_run", {})
    wait_until((tmp_path / "served" / "table.md").exists)
    pd.testing.assert_frame_equal(results(tmp_path / "served"), results(whole)[:1])


def test_outside_methods_run_on_dask_and_are_chosen_by_training_domains(sweep, tmp_path):
    write_extensions(tmp_path)
    methods = ["my_learner:DomainBalanced", "my_objective:RiskGap"]
    grid = f"--grid={methods[0]}:predictor.options.penalty=1e9,0.01"
    options = [f"--methods={','.join(methods)}", grid, "--select=brier", "--select-on=domains"]
    options += ["--set=latent.encoder=auto", "--seeds=1", "--test-domain=east", "--workers=2"]
    output = call("cmbrl", *sweep[3:], *options, "--out=out", cwd=tmp_path)
    assert "7 cells" in output
    table = results(tmp_path / "out").set_index("predictor.options.penalty")
    assert table["status"].tolist() == ["ok"] * 3
    assert table.loc[0.01, "inner_brier"] < table.loc[1e9, "inner_brier"]
    assert f"{table.loc[0.01, 'brier']:.3f}" in (tmp_path / "out/table.md").read_text()
