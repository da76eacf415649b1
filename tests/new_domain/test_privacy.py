"""What the audit and adaptation store gives no row away."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cmbrl import CMBRLRegressor
from cmbrl.model.trained import Model
from cmbrl.params.parse import override
from tests.new_domain.cases import PARAMS, STRENGTHS, clinic_model, patients, with_shortcut

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stored_numbers(folder):
    numbers = []
    records, arrays = ("deployment", "conformal"), []
    for name in records:
        json.loads((folder / f"{name}.json").read_bytes(), parse_float=numbers.append)
        arrays += load_file(folder / f"{name}.safetensors").values()
    return np.concatenate([np.array(numbers, dtype=float), *(array.ravel() for array in arrays)])


def holds(folder, values):
    stored = stored_numbers(folder)
    return np.isclose(stored[:, None], np.unique(values), rtol=1e-9, atol=0).any()


def test_no_cell_or_label_of_one_person_is_stored(tmp_path):
    person = np.arange(1_800) // 6
    x, y = with_shortcut(STRENGTHS[person % 3], None, 0)
    x["height"] = np.random.default_rng(0).normal(170, 10, 300)[person]
    x.loc[person == 7, "a"] = 8888.0
    model = CMBRLRegressor(learner="linear", params=PARAMS, random_state=0)
    model.fit(x, y, person % 3, person)
    new, labels = with_shortcut(np.full(60, -1), None, 1)
    new = new.assign(b=-new["b"], height=np.linspace(1.501, 1.9, 60))
    adapted = model.adapt(new, labels)
    assert adapted.adaptation_["taken"].any()
    adapted.save(tmp_path)
    target, every_label = Model.load(tmp_path).preprocessing.target, np.append(y, labels)
    scaled = (every_label - target.mean) / target.std
    assert not holds(tmp_path, pd.concat([x, new]).to_numpy())
    assert not holds(tmp_path, [every_label, scaled, scaled.astype(np.float32)])
    assert '"8888.0"' not in (tmp_path / "deployment.json").read_text()


def test_the_account_of_adaptation_quotes_no_cell():
    x, y = patients(300, 7)
    x = x.assign(sex=[f"patient-{i}@example.org" for i in range(300)], age=x["age"] + 7_000)
    for labels in (None, y):
        reasons = " ".join(clinic_model().adapt(x, labels).adaptation_["reason"])
        assert "'sex', unknown categories" in reasons
        assert "'age'" in reasons
        assert "example.org" not in reasons
        assert "70" not in reasons


@pytest.mark.parametrize("home", ["/home/jane/study", "C:\\Users\\jane", "../jane"])
def test_no_folder_is_stored(home, tmp_path):
    clinic_model().save(tmp_path)
    model = Model.load(tmp_path)
    paths = {"data.source": "heart.csv", "data.folder": "copies", "images.backbone": "vit"}
    params = override(model.params, {key: f"{home}/{name}" for key, name in paths.items()})
    replace(model, params=params).save(tmp_path)
    assert not any(b"jane" in file.read_bytes() for file in tmp_path.iterdir())
    params = Model.load(tmp_path).params
    assert params.data.source == "heart.csv"
    assert params.data.text_backbone == "sentence-transformers/all-MiniLM-L6-v2"
