"""A function of the user's as data.source, and an objective's own options."""

import sys
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from cmbrl import CMBRLRegressor, InputError
from cmbrl.datasets.sources import load_dataset
from cmbrl.flows.sweep.plan import Planner
from tests.flows.conftest import run_here
from tests.support import CMBRL, QUICK, call, hospital_table, quick, write_extensions

DATA = {"source": "my_data:by_site", "folder": "sites", "target": "disease", "domain": "site"}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_extensions(tmp_path)
    Path("sites").mkdir()
    for name, rows in hospital_table().groupby("hospital"):
        rows.drop(columns="hospital").to_csv(f"sites/{name}.csv", index=False)
    yield
    for name in ("my_data", "my_objective"):
        sys.modules.pop(name, None)


def arrays(rows):
    return {"x": np.eye(rows), "y": np.arange(rows) % 2, "domain": np.arange(rows) % 3}


def test_a_loader_gives_a_table_or_arrays():
    table = load_dataset(quick({"data": DATA}).data, 0)
    assert (table.x.shape, sorted(set(table.domain))) == ((240, 4), ["east", "north", "south"])
    found = load_dataset(quick({"data": {"source": f"{__name__}:arrays", "rows": 120}}).data, 0)
    assert (found.x.shape, len(set(found.domain))) == ((120, 120), 3)


@pytest.mark.parametrize(
    ("source", "message"),
    [("my_data:by_site", "failed: TypeError"), ("os:getcwd", "must return"), ("no:such", "import")],
)
def test_a_bad_loader_is_named(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(quick({"data.source": source}).data, 0)


def test_a_sweep_s_cell_changes_with_the_loader_s_data_and_code():
    def key():
        return Planner(Path("out")).cell(quick({"data": DATA | {"test_domain": "east"}}), {}).folder

    keys = [key(), key()]
    Path("sites/north.csv").write_text(Path("sites/south.csv").read_text())
    keys.append(key())
    Path("my_data.py").write_text(Path("my_data.py").read_text() + "# changed\n")
    assert [own == keys[0] for own in (*keys[1:], key())] == [True, False, False]
    assert key() != keys[2]


@pytest.mark.slow
def test_dvc_watches_the_loader_and_its_folder():
    options = [f"--set=data.{key}={value}" for key, value in DATA.items()]
    run_here(*CMBRL, "init", ".", DATA["source"], *options)
    assert YAML().load(Path("dvc.yaml"))["stages"]["prepare"]["deps"] == ["my_data.py", "sites"]
    call("dvc", "repro", "prepare")
    assert "up to date" in call("dvc", "status", "prepare")
    Path("sites/east.csv").unlink()
    assert "sites" in call("dvc", "status", "prepare")


def test_an_objective_takes_its_own_options_beside_the_network_s():
    x = np.random.default_rng(100).normal(size=(200, 2))

    def predictions(**options):
        params = QUICK | {"predictor.options": options}
        model = CMBRLRegressor("my_objective:RiskGap", params=params, random_state=0)
        return model.fit(x, x[:, 0] + x[:, 1] * (np.arange(200) % 2), np.arange(200) % 2).predict(x)

    assert np.array_equal(predictions(), predictions(power=1))
    assert not np.array_equal(predictions(hidden=8), predictions(hidden=8, power=2))
    with pytest.raises(InputError, match="Did you mean 'power'"):
        predictions(powr=2)
