"""A command replaces only its own earlier output, and only while nobody has changed it."""

import json
import shutil
from pathlib import Path

import pytest

from cmbrl import InputError, load
from cmbrl.flows.cli import main
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job, module_of
from cmbrl.storage import files
from cmbrl.storage.ownership import MANIFEST, PREVIOUS, Output
from tests.support import PROJECT, ROLE_OPTIONS, hospital_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASES = PROJECT / "tests/releases"
TRAINING = ["t.csv", *ROLE_OPTIONS, "--no-references"]
COMMANDS = {
    "run": ["run", *TRAINING, "--method=linear"],
    "adapt": ["adapt", "run", "t.csv", "--target=disease"],
    "audit": ["audit", "run", "t.csv"],
    "predict": ["predict", "run", "t.csv"],
    "sweep": ["sweep", *TRAINING, "--methods=linear", "--seeds=1", "--test-domain=east"],
}
WRITTEN = ("run", "adapt", "audit", "predict")
OLD = [
    ("run", "cmbrl run"),
    ("sweep", "cmbrl sweep"),
    ("models/backbone", "Model.save"),
    ("project/outputs/stages/train_predictor", "cmbrl stage"),
]


def run(command, out=None):
    return main([*COMMANDS[command], f"--out={out or command}"])


def content(folder):
    return {name: (folder / name).read_bytes() for name in files.files_below(folder)}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("outputs"))
        hospital_table().to_csv("t.csv", index=False)
        assert [run(command) for command in WRITTEN] == [0] * 4
        load("run").save("saved")
    return folder


@pytest.fixture
def study(written, tmp_path, monkeypatch):
    """A copy of each command's output, under the command's name."""
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "study"))
    return Path()


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.delattr(Job, "run")
    monkeypatch.delattr("cmbrl.model.trained.Model.outputs")


@pytest.mark.parametrize("command", ["run", "adapt", "audit", "sweep"])
def test_another_commands_output_is_refused_before_the_work(command, study, no_work, capsys):
    before = content(study)
    for out in {"run", "adapt", "audit", "saved"} - {command}:
        assert run(command, out) == 2
        assert "holds the " in capsys.readouterr().err
    assert content(study) == before


@pytest.mark.parametrize(
    "name",
    [
        "run/metrics.json",
        "run/report.html",
        "run/plots/vae.csv",
        "run/model/model.json",
        "adapt/adaptation.json",
        "audit/audit.csv",
        "predict",
    ],
)
def test_an_edited_file_is_refused_before_the_work(name, study, no_work, capsys):
    Path(name).write_text(Path(name).read_text().replace("e", "E", 1))
    before = content(study)
    assert run(name.partition("/")[0]) == 2
    assert f"{name} has changed since" in capsys.readouterr().err
    assert content(study) == before


def test_a_rerun_keeps_the_users_files_and_writes_no_rows_elsewhere(study, monkeypatch):
    mine = ["run/plots/mine.png", "run/model/notes.txt", "adapt/notes.txt", "audit/notes.txt"]
    for name in mine:
        Path(name).write_text("mine")
    Path("run/tests.csv").unlink()
    Path("audit/audit.csv").write_bytes(
        Path("audit/audit.csv").read_bytes().replace(b"\n", b"\r\n")
    )
    # Rows that no step's record writes cannot be left behind by a kill.
    for step in list(STAGES)[:-1]:
        monkeypatch.delattr(module_of(step), "RECORD")
    assert [run(command) for command in WRITTEN] == [0] * 4
    assert {Path(name).read_text() for name in mine} == {"mine"}


def test_predict_replaces_an_empty_file_and_no_other_of_the_users(study, capsys):
    shutil.copy("predict", "copy.csv")
    Path("link.csv").symlink_to("t.csv")
    Path("empty.csv").touch()
    before = content(study)
    for out in ("copy.csv", "run/tests.csv", "t.csv", "link.csv"):
        assert run("predict", out) == 2
        assert ("is the input" if out in ("t.csv", "link.csv") else "not written by cmbrl") in (
            capsys.readouterr().err
        )
    assert content(study) == before
    assert run("predict", "empty.csv") == run("predict", "run/new.csv") == 0


def test_a_model_is_saved_over_an_unchanged_model_alone(study):
    model = load("adapt")
    model.save("run/model")
    assert run("run") == 2
    Path("saved/model.json").write_text("{}")
    for folder, message in (
        ("saved", "has changed"),
        ("audit", "cmbrl audit"),
        ("t.csv", "a file"),
    ):
        with pytest.raises(InputError, match=message):
            model.save(folder)


def write(output, **texts):
    with output.writing() as new:
        for name, text in texts.items():
            (new / name).write_text(text)


def test_a_kill_among_the_moves_leaves_an_output_that_can_be_written_again(tmp_path, monkeypatch):
    def move(source, target):
        if target.name == "b":
            raise KeyboardInterrupt
        source.replace(target)

    write(output := Output(tmp_path, "test"), a="1", b="1", c="1")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move)
        with pytest.raises(KeyboardInterrupt):
            write(output, a="2", b="2")
    write(output, b="3")
    assert {path.name for path in tmp_path.iterdir()} == {"b", MANIFEST}


def test_a_manifest_has_no_say_outside_its_folder(tmp_path):
    (mine := tmp_path / "mine").write_text("mine")
    write(output := Output(tmp_path / "out", "test"), a="1")
    listed = {name: [files.checksum_of(mine)] for name in ("../mine", str(mine))}
    (output.folder / MANIFEST).write_text(json.dumps({"command": "test", "files": listed}))
    write(output, b="1")
    assert mine.exists()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        *((f"{version}/{name}", command) for version in ("v1", "v2") for name, command in OLD),
        ("v2/adapt", "cmbrl adapt"),
        ("v2/audit", "cmbrl audit"),
    ],
)
def test_a_releases_folder_is_its_commands_alone(name, command):
    folder = RELEASES / name
    found = Output(folder, command).check()
    assert set(found) >= {path.name for path in folder.iterdir() if path.is_file()}
    with pytest.raises(InputError, match=f"holds the output of {command}"):
        Output(folder, "another command").check()


def test_a_column_added_to_a_releases_audit_is_noticed(tmp_path):
    table = shutil.copytree(RELEASES / "v2/audit", tmp_path / "audit") / "audit.csv"
    table.write_text(table.read_text().replace("evidence", "evidence,my_notes", 1))
    with pytest.raises(InputError, match=r"audit\.csv has changed"):
        Output(table.parent, "cmbrl audit").check()


@pytest.mark.parametrize("name", ["model/model.json", "metrics.json", "report.html"])
def test_a_users_file_in_a_releases_run_is_refused(name, study):
    shutil.copytree(RELEASES / "v1/run", "old")
    Path("old", name).write_text('{"format_version": 1}')
    assert run("run", "old") == 2


def test_a_run_over_a_releases_keeps_copies_of_what_has_no_checksum(study):
    shutil.copytree(RELEASES / "v2/run", "old")
    Path("old/tests.csv").write_text(edited := Path("old/tests.csv").read_text() + "my note\n")
    assert run("run", "old") == 0
    assert Path("old", PREVIOUS, "tests.csv").read_text() == edited
    assert files.files_below(Path("old/model")) == files.files_below(Path("run/model"))
