import json
import sys

import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, load
from cmbrl.flows import servers
from cmbrl.flows.cli import main
from tests.flows.stores import children, mlflow_client, recorded_tasks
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
    home = tmp_path / "prefect"
    output = call(*CMBRL, "run", hospitals, *options, "--prefect", cwd=tmp_path, PREFECT_HOME=home)
    assert {"train_vae", "test-latent-0", "evaluate"} <= recorded_tasks(home)
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_bytes())
    assert f"unseen domain 'east': cmbrl {metrics['test']['accuracy']:.1%}, ERM" in output
    assert {"validation", "test", "blanket", "invariance", "data", "baseline"} < set(metrics)
    assert list(metrics["references"]) == ["constant", "linear", "boosting"]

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
    files = {
        name: {file.path for file in client.list_artifacts(run)} for name, run in phases.items()
    }
    assert (files["Phase I: latents"], files["Phase III: predictor"]) == (
        {"model", "latents.csv"},
        {"curves.png", "model"},
    )
    assert client.get_run(run_id).info.run_name == "east: cmbrl on hospitals.csv, seed 0"


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "latent.stepz=1"], "Did you mean 'latent.steps'"),
        (["--set", "latent.steps"], "KEY=VALUE"),
        (["--device", "tpu"], "device must be"),
        (["--test-domain", "west"], "'east', 'north', 'south'"),
        (["--drop", "agee"], "Did you mean 'age'"),
        (["--learner", "sklearn.preprocessing:StandardScaler"], "has no method predict_proba"),
        (["--learner", "no_such.module:Name"], "Cannot import 'no_such.module:Name'"),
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


def test_a_run_starts_no_prefect_server_unasked(hospitals, monkeypatch):
    monkeypatch.delattr(servers, "prefect_address")
    options = [*ROLE_OPTIONS, *QUICK_OPTIONS, "--learner=linear", "--no-references"]
    assert main(["run", str(hospitals), *options, f"--out={hospitals.with_name('out')}"]) == 0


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


@pytest.mark.slow
def test_run_takes_a_learner_text_and_a_kept_column(tmp_path, capsys):
    table = hospital_table().assign(pain=lambda t: t["pain"] + " pain today")
    table.to_csv(tmp_path / "t.csv.gz", index=False)
    options = [
        "--learner=sklearn.naive_bayes:GaussianNB",
        "--text=pain",
        "--backbone=none",
        "--keep=dose",
    ]
    command = ["run", str(tmp_path / "t.csv.gz"), *ROLE_OPTIONS, *QUICK_OPTIONS, *options]
    assert main([*command, "--set=blanket.search=iamb", "--out", str(tmp_path / "out")]) == 0
    assert "not in MLflow" not in capsys.readouterr().err
    model = load(tmp_path / "out")
    assert type(model.learner).__name__ == "GaussianNB"
    assert {"age", "dose"} < set(model.get_feature_names_out())
    assert "pain: words" in model.latent_names_


def test_a_column_named_like_a_formula_stays_text_in_the_table_of_tests(tmp_path):
    hospital_table().rename(columns={"age": "=1+1"}).to_csv(tmp_path / "t.csv", index=False)
    options = [*ROLE_OPTIONS, *QUICK_OPTIONS, "--learner=linear", "--set=blanket.search=iamb"]
    assert main(["run", str(tmp_path / "t.csv"), *options, "--out", str(tmp_path / "out")]) == 0
    assert "'=1+1" in set(pd.read_csv(tmp_path / "out/tests.csv")["name"])


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_the_status_of_bad_input(hospitals):
    options = [*ROLE_OPTIONS, *QUICK_OPTIONS, "--method=erm", "--out", hospitals.with_name("out")]
    limited = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *CMBRL, "run", hospitals, *options]
    (line,) = call(*limited, status=2, PYTHONDONTWRITEBYTECODE="1").splitlines()
    assert "too large" in line
