"""Prefect and MLflow get no folder of this machine, and the user's Prefect profile holds."""

import re
import sys

import pytest

from cmbrl import InputError
from cmbrl.flows.cli import main
from cmbrl.flows.sharing import WITHHELD, file_names_only, shared_message_of
from tests.flows.stores import everything_logged
from tests.support import ROLE_OPTIONS, call, hospital_table


@pytest.mark.parametrize(
    ("error", "shared"),
    [
        (ValueError("It broke."), "ValueError: It broke."),
        (InputError("Too few rows."), "Too few rows."),
        (ValueError("Cannot open /home/ann/Ward 7/t.csv"), WITHHELD),
        (ValueError(r"Cannot open C:\Users\ann"), WITHHELD),
        (FileNotFoundError(2, "No such file", "ann.csv"), WITHHELD),
    ],
)
def test_an_error_that_names_a_file_is_withheld(error, shared):
    assert shared_message_of(error) == shared


def test_a_grid_keeps_the_names_of_its_files():
    grid = ["m:images.backbone=/a/b c/x.pt,../y.pt,none", "blanket.level=0.1"]
    assert file_names_only(grid) == ("m:images.backbone=x.pt,y.pt,none", "blanket.level=0.1")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_command_gives_mlflow_a_folder(tmp_path, capsys):
    (folder := tmp_path / "WardSeven").mkdir()
    hospital_table().to_csv(source := folder / "t.csv", index=False)
    training = [*ROLE_OPTIONS, "--test-domain=east", "--method=linear", "--nuisance=pain"]
    scoring = [str(folder / "run"), str(source), "--target=disease"]
    assert main(["run", str(source), *training, f"--out={folder / 'run'}"]) == 0
    run_id = re.search(r"runs:/(\w+)", capsys.readouterr().out)[1]
    for command in ("adapt", "evaluate"):
        assert main([command, *scoring, f"--out={folder / command}"]) == 0
    logged = everything_logged(run_id)
    assert all(part in logged for part in (b"'t.csv'", b"adapted", b"evaluation on t.csv"))
    assert not re.findall(rb".{0,60}WardSeven", logged)


@pytest.mark.slow
def test_the_users_prefect_profile_gives_the_key_and_the_server(ui, tmp_path, monkeypatch):
    (tmp_path / ".prefect").mkdir()
    settings = f'PREFECT_API_KEY = "made-up"\nPREFECT_API_URL = "{ui["prefect"]}"\n'
    (tmp_path / ".prefect/profiles.toml").write_text(f'active = "a"\n[profiles.a]\n{settings}')
    script = """
from cmbrl.flows import servers
from prefect.settings import get_current_settings
print(servers.running_prefect(), get_current_settings().api.key.get_secret_value())
"""
    monkeypatch.delenv("PREFECT_HOME")
    found = call(sys.executable, "-c", script, HOME=str(tmp_path), CMBRL_HOME=str(tmp_path))
    assert found.split() == [ui["prefect"], "made-up"]
