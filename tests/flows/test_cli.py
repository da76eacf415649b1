import json
import sys

import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, load
from cmbrl.flows import servers
from cmbrl.flows.cli import main
from tests.flows.stores import children, mlflow_client
from tests.support import CMBRL, QUICK, QUICK_OPTIONS, ROLE_OPTIONS, call, hospital_table


def test_help_imports_no_torch():
    script = """
import sys, cmbrl.flows.cli
cmbrl.flows.cli.build_parser().print_help()
print("torch" in sys.modules)
"""
    output = call(sys.executable, "-c", script)
    assert "predict" in output
    assert output.endswith("False\n")


@pytest.mark.slow
def test_run_and_predict_agree_with_the_estimator_and_reach_mlflow(hospitals, tmp_path):
    options = [*ROLE_OPTIONS, *QUICK_OPTIONS, "--test-domain", "East", "--out", "run"]
    output = call(*CMBRL, "run", hospitals, *options, cwd=tmp_path)
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_bytes())
    assert f"unseen domain 'east': cmbrl {metrics['test']['accuracy']:.1%}, ERM" in output
    assert {"validation", "test", "blanket", "invariance", "data", "baseline"} == set(metrics)

    table = hospital_table()
    seen = table[table["hospital"] != "east"]
    model = CMBRLClassifier(params=QUICK, random_state=0)
    model.fit(seen.drop(columns=["hospital", "disease"]), seen["disease"], seen["hospital"])
    assert (
        main(
            [
                "predict",
                str(tmp_path / "run/model"),
                str(hospitals),
                "--out",
                str(tmp_path / "p.csv"),
            ]
        )
        == 0
    )
    written = pd.read_csv(tmp_path / "p.csv")
    assert written["prediction"].tolist() == model.predict(table).tolist()
    assert written.iloc[:, 1:].to_numpy() == pytest.approx(model.predict_proba(table), abs=1e-12)
    assert (load(tmp_path / "run/model").predict_proba(table) == model.predict_proba(table)).all()

    client, run_id = mlflow_client(), output.partition("runs:/")[2].partition("/")[0]
    assert client.get_run(run_id).data.metrics["test_accuracy"] == metrics["test"]["accuracy"]
    assert "report.html" in [file.path for file in client.list_artifacts(run_id)]
    phases = {run.info.run_name: run.info.run_id for run in children(client, run_id)}
    assert set(phases) == {"Phase I: latents", "Phase II: blanket", "Phase III: predictor"}
    for phase in phases.values():
        assert {"curves.png", "model"} <= {file.path for file in client.list_artifacts(phase)}


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "latent.stepz=1"], "Did you mean 'latent.steps'"),
        (["--set", "latent.steps"], "KEY=VALUE"),
        (["--device", "tpu"], "device must be"),
        (["--test-domain", "west"], "'east', 'north', 'south'"),
        (["--drop", "agee"], "Did you mean 'age'"),
        (["--out", "."], "holds something other than"),
        (["--out", "hospitals.csv"], "is a file"),
    ],
)
def test_bad_input_ends_with_one_line_before_any_server(
    command, options, message, hospitals, monkeypatch, capsys
):
    monkeypatch.chdir(hospitals.parent)
    monkeypatch.delattr(servers, "Server")
    assert main([command, hospitals.name, *ROLE_OPTIONS, "--out", "out", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(hospitals.parent.iterdir()) == [hospitals]


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize("variable", ["PREFECT_API_URL", "MLFLOW_TRACKING_URI"])
def test_a_server_that_is_down_at_the_start_is_named(
    command, variable, hospitals, monkeypatch, capsys
):
    monkeypatch.setenv(variable, f"http://user:secret@127.0.0.1:{servers.free_port()}")
    assert (
        main([command, str(hospitals), *ROLE_OPTIONS, "--out", str(hospitals.with_name("out"))])
        == 2
    )
    error = capsys.readouterr().err
    assert f"which {variable} names" in error
    assert "secret" not in error


def test_a_nan_loss_leaves_no_output(hospitals, capsys):
    options = [
        "--method",
        "erm",
        "--set",
        "predictor.learning_rate=1e20",
        "--out",
        str(hospitals.with_name("out")),
    ]
    assert main(["run", str(hospitals), *ROLE_OPTIONS, *options]) == 1
    assert "became NaN" in capsys.readouterr().err
    assert list(hospitals.parent.iterdir()) == [hospitals]


def test_predict_does_not_overwrite_its_input(hospitals, capsys):
    before = hospitals.read_bytes()
    assert main(["predict", "model", str(hospitals), "--out", str(hospitals)]) == 2
    assert "something other than predictions" in capsys.readouterr().err
    assert hospitals.read_bytes() == before
