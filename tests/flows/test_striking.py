"""Strike out a latent, and name a nuisance, in drawn pictures whose background is a shortcut."""

import json
import re

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cmbrl import load
from cmbrl.flows.cli import main
from cmbrl.flows.environment import local_mlflow_uri
from tests.support import call, hospital_table

pytestmark = pytest.mark.slow
OPTIONS = ["--test-domain=new", "--backbone=none", "--learner=linear", "--no-references"]
OPTIONS += ["--set=latent.steps=400", "--set=latent.size=10", "--set=blanket.max_steps=100"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A lying or a standing bar, wrongly labelled one time in seven, on green or on blue."""
    folder, rng, rows = tmp_path_factory.mktemp("study"), np.random.default_rng(100), []
    for domain, count, agreement in (("old", 1_500, 0.92), ("new", 500, 0.1)):
        for number in range(count):
            y = rng.integers(2)
            standing, blue = y ^ (rng.random() < 1 / 7), y ^ (rng.random() > agreement)
            pixels = rng.integers(0, 50, (12, 12, 3))
            pixels[..., 1 + blue] += 90
            (pixels.swapaxes(0, 1) if standing else pixels)[5:7, 1:11] += 110
            path = folder / "photos" / domain / str(y) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("uint8")).save(path)
            rows.append({"path": str(path.relative_to(folder)), "blue": blue, "domain": domain})
    table = pd.DataFrame(rows)
    known = table[(table.index < 80) | (table["domain"] == "new")]
    known[["path", "blue"]].to_csv(folder / "backgrounds.csv", index=False)
    return folder, table


def run(folder, out, *options, status=0):
    assert main(["run", str(folder / "photos"), f"--out={out}", *OPTIONS, *options]) == status
    return json.loads((out / "metrics.json").read_text())


def test_see_it_strike_it_out_and_compare(photos, tmp_path, monkeypatch, capsys):
    (folder, table), out = photos, tmp_path / "run"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "backgrounds")
    run(folder, out)
    z = load(out).encode([str(folder / path) for path in table["path"]])
    name = z.corrwith(table["blue"]).abs().idxmax()
    command = re.search(f"--nuisance ({name}@[0-9a-f]+)", (out / "report.html").read_text())[1]

    metrics = run(folder, out, f"--nuisance={command}")
    assert metrics["invariance"]["left_out"] == [name]
    assert "Struck out" in (out / "report.html").read_text()
    client = mlflow.MlflowClient(local_mlflow_uri())
    experiment = client.get_experiment_by_name("backgrounds").experiment_id
    after, before = client.search_runs([experiment], "metrics.test_accuracy >= 0")
    assert before.data.metrics["test_accuracy"] < 0.4 < 0.75 < after.data.metrics["test_accuracy"]
    assert after.data.metrics["test_worst_group_accuracy"] > 0.6
    assert "latents.csv" in [file.path for file in client.list_artifacts(after.info.run_id)]

    capsys.readouterr()
    run(folder, out, f"--nuisance={name}", "--seed=1", status=2)
    assert "another seed" in capsys.readouterr().err


def test_a_file_gives_it_for_a_few_images_and_a_project_watches_that_file(photos, tmp_path):
    folder, project = photos[0], tmp_path / "project"
    named = f"--nuisance={folder / 'backgrounds.csv'}"
    metrics = run(folder, tmp_path / "run", named)
    worst = metrics["nuisances"]["blue"]["test"]["worst"]
    assert worst["before"] < 0.4 < 0.65 < worst["after"]
    assert str(folder) not in (tmp_path / "run/model/model.json").read_text()

    assert main(["init", str(project), str(folder / "photos"), *OPTIONS, named]) == 0
    assert "backgrounds.csv" in (project / "dvc.yaml").read_text()
    call("dvc", "repro", cwd=project)
    staged = json.loads((project / "outputs/metrics.json").read_text())
    assert staged["nuisances"] == metrics["nuisances"]


def test_a_sweep_selects_by_the_worst_group(hospitals, tmp_path):
    command = ["sweep", str(hospitals), "--target=disease", "--domain=hospital", "--methods=linear"]
    command += [
        "--test-domain=east",
        "--select=worst_group_accuracy",
        "--seeds=1",
        f"--out={tmp_path}/sweep",
    ]
    assert main(command) == 2
    assert main([*command, "--nuisance=dose", "--grid=predictor.options.penalty=0.01,100"]) == 0
    results = pd.read_csv(tmp_path / "sweep/results.csv")
    best = results.loc[results["validation_worst_group_accuracy"].idxmax(), "worst_group_accuracy"]
    for page in ("table.md", "report.html"):
        assert f"{100 * best:.1f}" in (tmp_path / "sweep" / page).read_text()


def test_a_sweeps_page_follows_the_weights_and_the_threshold(tmp_path):
    table = hospital_table(600)
    table["w"] = np.where((table["age"] - 55).abs() < 6, 9, 1)
    table.to_csv(tmp_path / "t.csv", index=False)
    command = ["sweep", f"{tmp_path}/t.csv", "--target=disease", "--domain=hospital", "--weight=w"]
    command += ["--methods=linear", "--test-domain=east", "--threshold=0.1"]
    assert main([*command, "--seeds=1", f"--out={tmp_path}/sweep"]) == 0
    (accuracy,) = pd.read_csv(tmp_path / "sweep/results.csv")["accuracy"]
    assert f"{accuracy:.1%}" in (tmp_path / "sweep/report.html").read_text()
