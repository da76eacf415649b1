import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl.inputs.dataset import group_numbers
from cmbrl.inputs.splits import validation_mask
from cmbrl.utils.folds import Folds
from tests.support import ROLES, hospital_table, quick, rows_of, run_stages


@pytest.mark.parametrize(
    "settings", [{}, {"latent.encoder": "x"}, {"method": "cmbrl-paper"}, {"method": "irm"}]
)
def test_the_unseen_domain_changes_no_weight_and_no_choice(settings, tmp_path):
    table, path, runs = hospital_table(), tmp_path / "table.csv", []
    changed, unseen = table.copy(), table["hospital"] == "east"
    changed.loc[unseen, ["age", "pain", "visit", "disease"]] = [500, "new", "1999-01-01", "other"]
    values = {"data.source": str(path), "data.test_domain": "east", "evaluation.adapt_labels": 20}
    params = quick(ROLES, values, {"evaluation.references": False}, settings)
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
    folds = Folds(
        replace(rows_of(groups[:, None], groups % 2), group=torch.tensor(groups)), 4, seed
    )
    assert sum(map(len, folds.held_out)) == 500
    for training, held_out in zip(folds.training, folds.held_out, strict=True):
        assert not set(groups[training]) & set(groups[held_out])


@pytest.mark.parametrize("visits", [1, 3])
def test_every_fold_gets_its_share_of_a_rare_class(visits):
    group = np.repeat(np.arange(200), visits)
    rows = replace(rows_of(group[:, None], 1 * (group < 8)), group=torch.tensor(group))
    assert [int(rows.y[part].sum()) for part in Folds(rows, 4, 0).held_out] == [2 * visits] * 4
