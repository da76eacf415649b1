import json
import resource
import shutil
import sys

import numpy as np
import pytest

from cmbrl import CMBRLClassifier, InputError, load
from cmbrl.storage.files import staged_folder
from tests.support import QUICK, call


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    x, folder = np.random.default_rng(0).normal(size=(60, 3)), tmp_path_factory.mktemp("model")
    CMBRLClassifier(params=QUICK | {"latent.encoder": "x"}).fit(x, x[:, 0] > 0).save(folder)
    return folder


def test_any_truncated_or_missing_file_is_named(saved, tmp_path):
    for file in saved.glob("[!.]*"):
        copy = shutil.copytree(saved, tmp_path / f"without-{file.name}") / file.name
        copy.write_bytes(file.read_bytes()[:-20])
        with pytest.raises(InputError, match=f"/{file.name} is truncated"):
            load(copy.parent)
        copy.unlink()
        with pytest.raises(InputError, match=f"/{file.name} is missing"):
            load(copy.parent)


def test_a_later_format_asks_for_an_upgrade(saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade cmbrl"):
        load(path.parent)


def test_saving_spares_a_folder_with_other_files(saved, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="something other than a model"):
        load(saved).save(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_failed_write_leaves_the_old_content(tmp_path):
    def write():
        with staged_folder(tmp_path) as new:
            (new / "result").write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "result").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"result": "old"}


def test_the_library_and_predict_import_no_orchestration(saved, tmp_path):
    np.savez(tmp_path / "new.npz", x=np.zeros((2, 3)))
    script = f"""
import sys
from cmbrl import CMBRLClassifier, MarkovBlanketSelector
from cmbrl.flows.cli import main
assert main(["predict", {str(saved)!r}, "new.npz", "--out", "out.csv"]) == 0
print(sorted({{"prefect", "dvc", "mlflow", "pydantic", "distributed"}} & set(sys.modules)))
"""
    assert "[]" in call(sys.executable, "-c", script, cwd=tmp_path).splitlines()


def test_half_zeroed_files_and_those_of_another_model_are_named(saved, tmp_path):
    x = np.random.default_rng(1).normal(size=(60, 3))
    other = CMBRLClassifier(params=QUICK | {"latent.encoder": "x"}).fit(x, x[:, 0] > 0)
    other.save(tmp_path / "other")
    for file in saved.glob("*.safetensors"):
        copy, content = shutil.copytree(saved, tmp_path / file.name) / file.name, file.read_bytes()
        zeroed = content[: len(content) // 2].ljust(len(content), b"\0")
        for damage in (zeroed, (tmp_path / "other" / file.name).read_bytes()):
            copy.write_bytes(damage)
            with pytest.raises(InputError, match=f"/{file.name} is .* its checksum differs"):
                load(copy.parent)


def test_line_endings_that_git_changed_are_no_damage(saved, tmp_path):
    for file in shutil.copytree(saved, tmp_path / "model").glob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert load(tmp_path / "model").validation_ == load(saved).validation_


def test_saving_again_removes_the_old_models_files_and_no_others(saved, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3))
    CMBRLClassifier("boosting").fit(x, x[:, 0] > 0).save(tmp_path)
    (tmp_path / "predictor-notes.cbm").write_text("mine")
    load(saved).save(tmp_path)
    names = {file.name for file in tmp_path.iterdir()}
    assert names == {"predictor-notes.cbm", *(file.name for file in saved.iterdir())}


@pytest.mark.parametrize("method", ["erm", "boosting", "sklearn.svm:LinearSVC"])
def test_a_full_disk_is_an_os_error_and_leaves_the_old_model(method, saved, tmp_path):
    x, folder = (
        np.random.default_rng(0).normal(size=(200, 3)),
        shutil.copytree(saved, tmp_path / "m"),
    )
    model = CMBRLClassifier(method, params={"predictor.max_steps": 5}).fit(x, x[:, 0] > 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"(?i)too large|cannot write"):
            model.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load(folder).validation_ == load(saved).validation_
