import json

import numpy as np
import pytest

from cmbrl.data.splits import group_numbers, validation_mask
from cmbrl.nn.crossfit import Folds
from tests.support import ROLES, hospital_table, quick, rows_of, run_stages


@pytest.mark.parametrize(
    "settings", [{}, {"latent.encoder": "x"}, {"method": "cmbrl-paper"}, {"method": "irm"}]
)
def test_the_unseen_domain_changes_no_weight_and_no_choice(settings, tmp_path):
    table, path, runs = hospital_table(), tmp_path / "table.csv", []
    changed, unseen = table.copy(), table["hospital"] == "east"
    changed.loc[unseen, ["age", "pain", "visit", "disease"]] = [500, "new", "1999-01-01", "other"]
    params = quick(ROLES, {"data.source": str(path), "data.test_domain": "east"}, settings)
    for name, version in (("before", table), ("after", changed.drop(index=2))):
        version.to_csv(path, index=False)
        runs.append(run_stages(params, tmp_path / name))
    before, after = ({f.name: f.read_bytes() for f in (run / "model").iterdir()} for run in runs)
    assert before == after
    before, after = (json.loads((run / "metrics.json").read_bytes())["test"] for run in runs)
    assert before["accuracy"] > after["accuracy"] == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_group_is_never_split(seed):
    groups = group_numbers(np.random.default_rng(seed).integers(100, size=500), 500)
    held = validation_mask(groups, groups % 2, 0.2, seed)
    assert 0.1 < held.mean() < 0.3
    assert not set(groups[held]) & set(groups[~held])
    folds = Folds(rows_of(groups[:, None], groups).y, 4, seed)
    assert sum(map(len, folds.held_out)) == 500
    for training, held_out in zip(folds.training, folds.held_out, strict=True):
        assert not set(groups[training]) & set(groups[held_out])
