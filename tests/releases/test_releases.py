"""What users stored with a release, and their programs, work in this version. See record.py."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError, load
from cmbrl.flows.cli import main
from cmbrl.params.file import read_params
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.ownership import MANIFEST, Output
from tests.releases.record import IMAGES, LEVEL, OPTIONS, ROLES, TREE
from tests.support import CMBRL, call, predicted

HERE = Path(__file__).parent
VERSIONS = sorted(HERE.glob("v[0-9]*"))
TRUST = f"--trust={TREE}"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
since_version_2 = pytest.mark.parametrize(
    "study", VERSIONS[1:], indirect=True, ids=lambda path: path.name
)


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "study"))
    return Path()


@pytest.mark.parametrize("program", sorted(HERE.glob("program_*.py")), ids=lambda path: path.name)
def test_a_program_for_a_release_runs(program):
    assert "done" in call(sys.executable, program).splitlines()


def test_every_model_predicts_what_it_did(study):
    for stored in study.glob("predictions/*.csv"):
        name, wanted = stored.stem, pd.read_csv(stored)
        model = study / name if name in ("run", "adapt") else study / "models" / name
        found = predicted(model, study / IMAGES.get(name, "new.csv"), TRUST)
        if name == "deleted":  # Its positive class is the first of `classes_`, and last in a file.
            wanted = wanted.iloc[:, [0, 2, 1]]
        # A backbone runs in bfloat16 on some processors only.
        pd.testing.assert_frame_equal(found, wanted, atol=0.1 if name == "backbone" else 1e-4)
        load(model, trust=[TREE]).save(study / "again")
        again = predicted(study / "again", study / IMAGES.get(name, "new.csv"), TRUST)
        pd.testing.assert_frame_equal(again, found)


@pytest.mark.parametrize("study", VERSIONS[2:], indirect=True, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["numbers", "unmixed"])
def test_intervals_and_sets_are_what_they_were(name, study):
    found = predicted(study / "models" / name, study / "new.csv", LEVEL)
    pd.testing.assert_frame_equal(found, pd.read_csv(f"levels/{name}.csv"), atol=1e-3)


def test_a_loaded_model_keeps_its_findings(study):
    model, metrics = load(study / "run"), json.loads((study / "run/metrics.json").read_bytes())
    assert model.invariance_ == {"untested": []} | metrics["invariance"]
    assert model.validation_ == metrics["validation"]
    assert model.blanket_.tolist() == metrics["blanket"]["latents"]
    assert len(model.tests_) == len(pd.read_csv(study / "run/tests.csv"))


def test_a_file_of_another_model_is_noticed(study):
    shutil.copy(study / "models/paper/blanket.json", study / "run/model")
    with pytest.raises(InputError, match=r"two models|another model"):
        load(study / "run")


def test_params_yaml_still_holds_the_defaults(study, request):
    example = {
        "source": "example.csv",
        "target": "label",
        "domain": "site",
        "test_domain": "site-3",
    }
    former = {"blanket.max_steps": 2_000, "latent.prior_learning_rate": 0.001}
    former = former if request.node.callspec.id in ("v1", "v2") else {}
    if request.node.callspec.id in ("v1", "v2", "v3"):
        former["images.backbone"] = "facebook/dinov2-small"
    assert read_params(study / "params.yaml") == override(Params(), {"data": example, **former})


def test_every_file_of_a_run_is_recognised_as_ours(study):
    files = {
        path.relative_to("run").as_posix() for path in Path("run").rglob("*") if path.is_file()
    }
    assert set(Output(study / "run", "cmbrl run").check()) == files - {MANIFEST}


@pytest.mark.parametrize("step", list(STAGES)[1:])
def test_a_step_goes_on_from_a_projects_stored_stages(step, study):
    folders = {name: study / "project/outputs/stages" / name for name in STAGES[step].needs}
    job = Job(read_params(study / "project/params.yaml"), with_baseline=True, folders=folders)
    for name in list(STAGES)[len(folders) :]:
        job.run(name)
    wanted = json.loads((study / "project/outputs/metrics.json").read_bytes())["test"]["accuracy"]
    found = job.evaluation.metrics["test"]["accuracy"]
    assert found == wanted if step == "evaluate" else found > wanted - 0.05


def test_the_search_goes_on_with_the_folds_that_the_stored_tests_had(study):
    folders = {name: study / "project/outputs/stages" / name for name in STAGES}
    job = Job(read_params(study / "project/params.yaml"), folders=folders)
    stored, found = (
        [test.p_value for test in blanket.decisions if test.level == job.params.blanket.level]
        for blanket in (job.product("verify"), job.run("verify"))
    )
    assert stored
    assert found == pytest.approx(stored, abs=1e-3)


def test_a_sweeps_models_load(study):
    for row in pd.read_csv(study / "sweep/results.csv").itertuples():
        table = pd.read_csv("patients.csv", dtype=str).query("site == @row.test_domain")
        assert load(study / "sweep" / row.model).score(table, table["ill"]) == pytest.approx(
            row.accuracy
        )


def test_the_model_inside_an_mlflow_model_opens(study):
    found = load("mlflow-model/artifacts/model").predict_proba(pd.read_csv("new.csv"))
    wanted = pd.read_csv("predictions/run.csv")
    np.testing.assert_allclose(found[:, 1], wanted["probability_yes"], atol=1e-4)


@since_version_2
def test_an_mlflow_model_answers_as_it_did(study):
    mlflow = pytest.importorskip("mlflow")
    found = mlflow.pyfunc.load_model("mlflow-model").predict(pd.read_csv("new.csv"))
    wanted = pd.read_csv("predictions/run.csv")
    np.testing.assert_allclose(found["probability_yes"], wanted["probability_yes"], atol=1e-4)


@since_version_2
def test_an_audit_replaces_the_stored_one_and_still_finds_the_wrong_unit(study):
    assert main(["audit", "models/boosting", "months.csv", "--out=audit"]) == 0
    severe = pd.read_csv("audit/audit.csv").query("severity == 'high'")
    assert severe["column"].tolist() == ["age"]


@pytest.mark.slow
@since_version_2
def test_an_adaptation_replaces_the_stored_one(study):
    assert load("adapt").threshold_ is not None
    assert main(["adapt", "models/boosting", "labelled.csv", "--target=ill", "--out=adapt"]) == 0
    assert load("adapt").threshold_ is None


@pytest.mark.slow
def test_a_run_replaces_the_stored_one(study):
    assert main(["run", "patients.csv", *ROLES, *OPTIONS, "--method=linear", "--out=run"]) == 0
    assert load("run").method == "linear"


@pytest.mark.slow
def test_a_sweep_goes_on_and_keeps_its_old_cells(study):
    cells = {file: file.read_bytes() for file in study.glob("sweep/cells/*/**/*.*")}
    sweep = ["--methods=linear", "--seeds=1", "--test-domain=east", "--out=sweep"]
    call(*CMBRL, "sweep", "patients.csv", *ROLES, *OPTIONS, *sweep)
    assert all(file.read_bytes() == content for file, content in cells.items())
    assert pd.read_csv("sweep/results.csv")["method"].tolist() == ["linear"]


@pytest.mark.slow
def test_a_project_runs_only_the_stages_that_a_change_reaches(study):
    params = study / "project/params.yaml"
    params.write_text(params.read_text().replace("/tmp/study/", "../"))
    call(
        "sh",
        "-c",
        "printf '[core]\\nno_scm = true\\n' > .dvc/config && dvc commit -f",
        cwd="project",
    )
    params.write_text(params.read_text().replace("folds: 2", "folds: 3"))
    output = call("dvc", "repro", cwd="project")
    assert output.count("Running stage") == 2
    assert load("project/outputs").params["predictor.folds"] == 3
