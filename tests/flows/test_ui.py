"""What a browser finds at the addresses of `cmbrl ui`, of runs that were made before it."""

import os
import re
import subprocess

import pytest

from cmbrl.flows.servers import free_port
from tests.flows.conftest import run_here
from tests.support import CMBRL, QUICK_OPTIONS, ROLE_OPTIONS, call

pytestmark = pytest.mark.slow


def test_runs_are_listed_linked_and_say_what_was_adapted(hospitals, tmp_path, start, page):
    options = [*ROLE_OPTIONS, *QUICK_OPTIONS, "--test-domain=east"]
    run_here(*CMBRL, "init", project := tmp_path / "study", hospitals, *options)
    home = {"CMBRL_HOME": str(project / ".cmbrl"), "PREFECT_HOME": str(project / "prefect")}
    call("dvc", "repro", cwd=project, **home)
    adapt = ["adapt", "outputs/model", hospitals, "--target=disease", "--sensitivity=0.9"]
    adapted = re.search(r"runs:/(\w+)", run_here(*CMBRL, *adapt, "--out=a", cwd=project, **home))
    ports = [f"--{name}-port={free_port()}" for name in ("prefect", "mlflow")]
    ui = start(*CMBRL, "ui", *ports, env=os.environ | home, stdout=subprocess.PIPE, text=True)
    _, prefect, mlflow = (ui.stdout.readline().split()[-1] for _ in range(3))
    name = "east: cmbrl on hospitals.csv, seed 0"
    page.set_default_timeout(60_000)

    page.goto(mlflow)
    page.get_by_role("link", name=name).click()
    page.get_by_text("test_accuracy", exact=True).first.wait_for()
    run = page.url.partition("?")[0]
    page.goto(mlflow.replace("/runs?", f"/runs/{adapted[1]}?"))
    assert "threshold" in page.get_by_text("Changed:").first.inner_text()

    page.goto(f"{prefect}/v2/runs")
    page.get_by_role("link", name=name).click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("mlflow-run").first.click()
    link = page.get_by_role("link", name="This run in MLflow").first
    assert link.get_attribute("href").startswith(f"{run}?")
