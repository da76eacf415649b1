import json
import re
import shutil
import sys

import numpy as np
import pytest

from cmbrl import CMBRLClassifier, load
from cmbrl.datasets.sources import load_dataset
from cmbrl.params.file import render_params
from tests.flows.conftest import run_here
from tests.flows.stores import children, mlflow_client, recorded_tasks
from tests.support import CMBRL, PROJECT, QUICK, QUICK_OPTIONS, ROLE_OPTIONS, call, quick

pytestmark = pytest.mark.slow
AUTHOR = {
    f"GIT_{who}_{key}": "test" for who in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
}


def stages_run(output):
    return re.findall(r"Running stage '(\w+)'", output)


def test_dvc_repro_in_a_clone(tmp_path):
    clone, params = tmp_path / "clone", quick({"data.rows": 2_000})
    ignored = shutil.ignore_patterns(
        ".git", ".venv", "build", "outputs", "data", ".*cache", "cache", "tmp", "dvc.lock", ".cmbrl"
    )
    shutil.copytree(
        PROJECT,
        clone,
        ignore=lambda at, names: (
            ignored(at, names) if at in (str(PROJECT), str(PROJECT / ".dvc")) else []
        ),
    )
    (clone / "params.yaml").write_text(render_params(params))
    call("sh", "-c", "git init -q && git add . && git commit -qm start", cwd=clone, **AUTHOR)

    output = call("dvc", "repro", cwd=clone, PREFECT_HOME=str(tmp_path / "prefect"))
    assert "test-latent-0" in recorded_tasks(tmp_path / "prefect")
    assert len(stages_run(output)) == 6
    assert "Accuracy on the unseen domain 'flip-0.9'" in output
    shown = call("dvc", "metrics", "show", cwd=clone)
    assert "test.auroc" in shown
    assert "references.boosting.test.brier" in shown
    assert "failed" not in shown
    assert stages_run(
        call("dvc", "repro", "--dry", "adapt/dvc.yaml", cwd=clone).replace("adapt/dvc.yaml:", "")
    ) == ["adapt"]
    call("dvc", "plots", "show", cwd=clone)
    assert "Phase II: mutual information" in (clone / "dvc_plots" / "index.html").read_text()

    data = load_dataset(params.data, 0)
    seen = data.domain != data.test_domain
    model = CMBRLClassifier(params=QUICK, device="cpu", random_state=0)
    model.fit(data.x[seen], data.y[seen], data.domain[seen], data.group[seen])
    np.testing.assert_array_equal(
        load(clone / "outputs/model", "cpu").predict_proba(data.x), model.predict_proba(data.x)
    )

    (clone / "outputs/plots/mine.png").write_text("mine")
    output = call("dvc", "exp", "run", "-S", "predictor.hidden=8", cwd=clone, **AUTHOR)
    assert stages_run(output) == ["train_predictor", "evaluate"]
    assert (clone / "outputs/plots/mine.png").read_text() == "mine"
    client, run_id = mlflow_client(), re.search(r"runs:/(\w+)", output)[1]
    logged, metrics = (
        client.get_run(run_id).data,
        json.loads((clone / "outputs/metrics.json").read_bytes()),
    )
    assert (logged.params["predictor.hidden"], logged.params["latent.steps"]) == ("8", "40")
    assert logged.metrics["test_accuracy"] == metrics["test"]["accuracy"]
    assert len(children(client, run_id)) == 3


def test_a_wheel_makes_a_project_that_dvc_runs_and_that_follows_its_data(hospitals, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("cmbrl", "flows"):
        shutil.copytree(PROJECT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    call(
        sys.executable,
        "-c",
        "from setuptools.build_meta import build_wheel; build_wheel('.')",
        cwd=source,
    )
    shutil.unpack_archive(next(source.glob("*.whl")), site, "zip")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["cmbrl"]
    modules = {
        path.relative_to(source)
        for path in [*source.glob("cmbrl/**/*.py"), *source.glob("flows/**/*.py")]
    }
    assert len(list(site.rglob("*.py"))) == len(modules)

    installed, project = {"PYTHONPATH": str(site)}, tmp_path / "project"
    where = "import cmbrl.flows; print(cmbrl.flows.__file__)"
    assert call(sys.executable, "-c", where, cwd=tmp_path, **installed).startswith(str(site))
    options = [
        *ROLE_OPTIONS,
        *QUICK_OPTIONS,
        "--method",
        "erm",
        "--adapt-labels=30",
        "--test-domain=east",
    ]
    call(*CMBRL, "init", "project", hospitals.name, *options, cwd=tmp_path, **installed)
    call("dvc", "repro", cwd=project, **installed)
    assert (project / "outputs" / "report.html").exists()
    assert "recalibration" in set(load(project / "outputs/adapted").adaptation_["step"])
    assert "adapted.test.accuracy" in call("dvc", "metrics", "show", cwd=project)
    assert "up to date" in call("dvc", "status", cwd=project)
    hospitals.write_text(hospitals.read_text().replace("mild", "slight"))
    assert "hospitals.csv" in call("dvc", "status", cwd=project)
    assert "exists already" in run_here(*CMBRL, "init", "project", cwd=tmp_path, status=2)


def test_an_experiment_in_a_temporary_copy_finds_data_outside_the_project(hospitals, tmp_path):
    project, options = tmp_path / "project", [*ROLE_OPTIONS, "--method=linear"]
    run_here(*CMBRL, "init", "project", hospitals.name, *options, cwd=tmp_path)
    call("sh", "-c", "git add . && git commit -qm start", cwd=project, **AUTHOR)
    output = call("dvc", "exp", "run", "--temp", "prepare", cwd=project, **AUTHOR)
    assert stages_run(output) == ["prepare"]
    assert "Ran experiment" in output
