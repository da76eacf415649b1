"""dvc.yaml names every file of the user's that a stage reads."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML

from cmbrl.flows.cli import main
from cmbrl.flows.dvc import complete_pipeline, files_read
from tests.support import ROLE_OPTIONS, call, quick, write_images

SOURCE = "${data.source}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])


def deps(stage="prepare"):
    listed = YAML(typ="safe").load(Path("dvc.yaml"))["stages"][stage]["deps"]
    return [dep for dep in listed if not dep.startswith("outputs/")]


def table_of_images():
    paths = sorted(write_images(Path("photos"), each=6).rglob("*.png"))
    roles = [{"file": path, "y": path.parent.name, "site": path.parts[1]} for path in paths]
    pd.DataFrame(roles).to_csv("t.csv", index=False)
    return ["init", ".", "t.csv", "--target=y", "--domain=site", "--image-column=file"]


def test_init_names_the_images_and_a_local_backbone(backbone_file):
    assert main([*table_of_images(), f"--backbone={backbone_file}"]) == 0
    assert deps() == [SOURCE, str(backbone_file), "photos"]


def test_init_names_a_text_encoder_and_a_benchmarks_folder(hospitals, monkeypatch):
    Path("encoder").mkdir()
    options = [*ROLE_OPTIONS, "--text=pain", "--backbone=encoder"]
    assert main(["init", ".", str(hospitals), *options]) == 0
    assert deps() == [SOURCE, "encoder"]
    assert main(["init", "other", "pacs", "--set=data.folder=encoder"]) == 0
    monkeypatch.chdir("other")
    assert deps() == [str(Path("../encoder").resolve())]


def test_init_names_a_module_of_the_users_with_what_it_imports_and_no_library(hospitals):
    Path("watched_helper.py").write_text("from sklearn.svm import SVC\n")
    Path("watched.py").write_text("from watched_helper import SVC\n")
    assert main(["init", ".", str(hospitals), *ROLE_OPTIONS, "--learner=watched:SVC"]) == 0
    assert (deps(), deps("train_predictor")) == ([SOURCE], ["watched.py", "watched_helper.py"])
    own = quick({"latent.prior": "watched:SVC", "blanket.test": "watched:SVC"})
    assert all(Path("watched.py") in files_read(stage, own) for stage in ("train_vae", "mi_tests"))
    assert files_read("train_predictor", quick({"method": "sklearn.svm:SVC"})) == []


def test_images_are_covered_by_folders_that_hold_no_outputs(tmp_path):
    for name in ("a/x/1.png", "a/y/2.png", "3.png", "../far/set/4.png", "../linked/5.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("a/link").symlink_to(tmp_path / "linked")
    images = ["a/x/1.png", "a/y/2.png", "3.png", "../far/set/4.png", "a/link/5.png", "gone/6.png"]
    found = files_read("prepare", quick({"data.source": "t.csv"}), [*images, "", "data:image/png"])
    assert set(found) == {Path("a"), Path("3.png"), tmp_path / "far/set", tmp_path / "linked"}


def test_a_stage_adds_what_dvc_yaml_lacks_and_keeps_the_users_lines():
    table_of_images()
    text = "# mine\nstages:\n  prepare:\n    cmd: 'x'  # too\n    deps:\n      - ${data.source}\n"
    Path("dvc.yaml").write_text(text)
    for _ in range(2):
        complete_pipeline("prepare", quick({"data.source": "t.csv"}), ["photos/day/dark/0.png"])
        assert Path("dvc.yaml").read_text() == f"{text}      - photos/day/dark\n"


@pytest.mark.slow
def test_dvc_notices_a_changed_image_in_a_project_of_a_release():
    assert main([*table_of_images(), "--backbone=none"]) == 0
    written = Path("dvc.yaml").read_text()
    Path("dvc.yaml").write_text(written.replace("      - photos\n", ""))
    assert "Added to the deps of prepare" in call("dvc", "repro", "prepare")
    assert Path("dvc.yaml").read_text() == written
    Path("photos/day/dark/0.png").write_bytes(Path("photos/day/light/0.png").read_bytes())
    assert "photos" in call("dvc", "status", "prepare")
