import os
import subprocess

import pandas as pd
import pytest

from cmbrl.flows import servers
from tests.flows.conftest import run_here
from tests.flows.stores import finished_cells
from tests.support import CMBRL, QUICK_OPTIONS, ROLE_OPTIONS, wait_until

pytestmark = pytest.mark.slow


def test_servers_that_go_down_lose_no_result_and_mlflow_catches_up(hospitals, start, tmp_path):
    out, port = tmp_path / "out", servers.free_port()
    sweep = [*CMBRL, "sweep", hospitals, *ROLE_OPTIONS, *QUICK_OPTIONS, "--seeds=1", "--out", out]
    sweep += ["--methods=erm,linear", "--no-references"]
    with (
        servers.prefect_server(servers.free_port(), ui=False) as prefect,
        servers.mlflow_server(port) as mlflow,
    ):
        addresses = {"PREFECT_API_URL": prefect.wait(), "MLFLOW_TRACKING_URI": mlflow.wait()}
        process = start(*sweep, env=os.environ | addresses, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: len(finished_cells(out)) > 1)
        for server in (prefect, mlflow):
            server.process.stdin.close()
            server.process.stdin = None
    errors = process.communicate(timeout=600)[1]
    assert process.returncode == 0, errors
    assert "saved, but not in MLflow" in errors
    assert "Traceback" not in errors
    done = finished_cells(out)
    assert len(done) == 6

    with servers.mlflow_server(port) as mlflow:
        run_here(*sweep, MLFLOW_TRACKING_URI=mlflow.wait())
    assert pd.read_csv(out / "results.csv")["mlflow_run_id"].nunique() == 6
    assert finished_cells(out) == done
