from dataclasses import replace

import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.rendering import as_latex, as_markdown, as_plot
from cmbrl.flows.sweep.results import Summary
from tests.support import ROLES, quick


def cells(path, methods=("cmbrl",), seeds=1, grid=(), **changes):
    params = quick(ROLES, {"data.source": str(path)}, changes)
    return plan(Sweep(params, path.with_name("out"), methods, seeds, grid))


def test_cells_share_the_stages_that_their_settings_do_not_reach(hospitals):
    found = cells(
        hospitals, ["cmbrl", "icarl"], 2, ["blanket.level=0.01,0.1", "predictor.hidden=4,8"]
    )
    assert len({cell.folder for cell in found}) == len(found) == 3 * 2 * 2 * 4
    shared = [
        len({cell.stage_folder(s) for cell in found})
        for s in ("prepare", "train_vae", "mi_tests", "verify")
    ]
    assert shared == [6, 6, 12, 24]


def test_a_key_follows_data_parameters_and_code_but_not_places(hospitals):
    def keys(found):
        return {cell.folder.name for cell in found}

    first = cells(hospitals)
    assert keys(first) < keys(cells(hospitals, ["erm", "cmbrl"], 2, workers=7))
    assert not keys(first) & keys(cells(hospitals, **{"latent.steps": 41}))
    assert not keys(first) & keys(replace(cell, code="other") for cell in first)
    moved = hospitals.rename(hospitals.with_name("moved.csv"))
    assert keys(cells(moved)) == keys(first)
    moved.write_text(moved.read_text().replace("yes", "no", 1))
    assert not keys(cells(moved)) & keys(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["emr"]}, "method must be"),
        ({"grid": ["seed=1,2"]}, "cannot be in --grid"),
        ({"grid": ["blanket.level=0.1,2"]}, "blanket.level must be"),
        ({"seeds": 10**9}, "limit is 50,000"),
    ],
)
def test_a_bad_sweep_is_refused(options, message, hospitals):
    with pytest.raises(InputError, match=message):
        cells(hospitals, **options)


def test_validation_chooses_the_grid_value_and_names_stay_text():
    rows = [
        ("erm", domain, seed, "ok", validation, test + seed / 10)
        for domain in ("a|b", "$50%_<i>")
        for seed in (0, 1)
        for validation, test in ((0.9, 0.5), (0.8, 0.7))
    ]
    columns = ["method", "test_domain", "seed", "status", "validation_accuracy", "accuracy"]
    summary = Summary(pd.DataFrame(rows, columns=columns), ["blanket.level"])
    assert summary.spelt().iloc[0].tolist() == ["erm", *["55.0 ± 7.1"] * 3]
    assert "chosen on the training domains' validation rows" in summary.caption
    assert all(text in as_markdown(summary) for text in (r"a\|b", r"\$50%\_&lt;i&gt;"))
    assert r"\$50\%\_" in as_latex(summary)
    assert as_plot(summary).startswith(b"\x89PNG")
