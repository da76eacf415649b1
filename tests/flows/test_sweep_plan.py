from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError, load
from cmbrl.flows.sweep.cell import compute
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.rendering import as_latex, as_markdown, as_plot
from cmbrl.flows.sweep.results import Ranking, Summary, inner_scores, result_row, results_table
from tests.support import ROLES, quick


def cells(
    path, methods=("cmbrl",), seeds=1, grid=(), select=None, select_on="validation", **changes
):
    params = quick(ROLES, {"data.source": str(path)}, changes)
    return plan(
        Sweep(params, path.with_name("out"), methods, seeds, grid, 1, None, select, select_on)
    )


def test_cells_share_the_stages_that_their_settings_do_not_reach(hospitals):
    found = cells(
        hospitals, ["cmbrl", "icarl"], 2, ["blanket.level=0.01,0.1", "predictor.hidden=4,8"]
    )
    assert len({cell.folder for cell in found}) == len(found) == 3 * 2 * 2 * 4
    shared = [
        len({cell.stage_folder(s) for cell in found})
        for s in ("prepare", "train_vae", "mi_tests", "verify")
    ]
    assert shared == [6, 12, 12, 24]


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
        ({"grid": ["irm:predictor.weight=1,2"]}, "'irm', which is not among --methods"),
        ({"methods": ["no_such.module:Name"]}, "Cannot import 'no_such.module:Name'"),
        ({"select": "rmse"}, "no metric for classification named 'rmse'"),
        ({"seeds": 10**9}, "limit is 50,000"),
    ],
)
def test_a_bad_sweep_is_refused(options, message, hospitals):
    with pytest.raises(InputError, match=message):
        cells(hospitals, **options)


def test_a_sweep_over_periods_looks_only_back(hospitals):
    table = pd.read_csv(hospitals)
    table.assign(hospital=8 + table.index % 4).to_csv(hospitals, index=False)

    def left_out(**options):
        found = cells(hospitals, ["linear"], **options, **{"data.time_ordered": True})
        return {
            c.params.data.test_domain: [i.params.data.test_domain for i in c.inner] for c in found
        }

    assert left_out() == {"9": [], "10": [], "11": []}
    assert left_out(**{"data.test_domain": [11, 9]}) == {"11": [], "9": []}
    nested = {"grid": ["predictor.options.penalty=0.1,1"], "select_on": "domains"}
    assert left_out(**nested) == {"10": ["9"], "11": ["9", "10"]}
    with pytest.raises(InputError, match="first that can be left out is '10'"):
        left_out(**nested, **{"data.test_domain": "9"})


def test_validation_chooses_the_grid_value_and_names_stay_text():
    rows = [
        ("erm", domain, seed, "ok", validation, test + seed / 10)
        for domain in ("a|b", "$50%_<i>")
        for seed in (0, 1)
        for validation, test in ((0.9, 0.5), (0.8, 0.7))
    ]
    columns = ["method", "test_domain", "seed", "status", "validation_accuracy", "accuracy"]
    summary = Summary(pd.DataFrame(rows, columns=columns), ["blanket.level"])
    assert summary.formatted().iloc[0].tolist() == ["erm", *["55.0 ± 7.1"] * 3]
    assert "chosen on the training domains' validation rows" in summary.caption
    assert all(text in as_markdown(summary) for text in (r"a\|b", r"\$50%\_&lt;i&gt;"))
    assert r"\$50\%\_" in as_latex(summary)
    assert as_plot(summary).startswith(b"\x89PNG")


def test_a_grid_may_be_for_one_method(hospitals):
    tree = "sklearn.tree:DecisionTreeClassifier"
    grid = ["IRM:predictor.weight=1,10", f"{tree}:predictor.options.max_depth=2,3,4"]
    found = cells(hospitals, ["irm", "erm", tree], grid=grid, **{"data.test_domain": "east"})
    assert sorted((cell.params.method, *cell.grid.values()) for cell in found) == [
        ("erm",),
        ("irm", 1),
        ("irm", 10),
        (tree, 2),
        (tree, 3),
        (tree, 4),
    ]


def test_a_key_follows_the_code_of_an_outside_method(hospitals, monkeypatch):
    monkeypatch.syspath_prepend(hospitals.parent)
    source, keys = hospitals.with_name("changing.py"), set()
    for comment in ("", "# changed"):
        source.write_text(f"from sklearn.svm import SVC {comment}\n")
        cell = cells(hospitals, ["changing:SVC"])[0]
        keys.add((cell.stage_folder("prepare"), cell.folder))
    assert [len(set(folders)) for folders in zip(*keys, strict=True)] == [1, 2]


@pytest.mark.parametrize("changed", ["__init__", "sibling", "lazy", "deep", "named", "unused"])
def test_a_key_follows_the_modules_that_an_outside_method_imports(changed, hospitals, monkeypatch):
    monkeypatch.syspath_prepend(hospitals.parent)
    (package := hospitals.with_name(f"own{changed}")).mkdir()
    sources = dict.fromkeys(["__init__", "deep", "named", "unused"], "") | {
        "model": "from .sibling import SVC\ndef later():\n    from . import lazy\n",
        "sibling": f"from sklearn.svm import SVC\nimport {package.name}.deep\n",
        "lazy": f"import importlib\nimportlib.import_module('{package.name}.named')\n",
    }
    for name, text in sources.items():
        (package / f"{name}.py").write_text(text)
    before = cells(hospitals, [f"{package.name}.model:SVC"])[0]
    (package / f"{changed}.py").write_text(f"{sources[changed]}SCALE = 2\n")
    after = cells(hospitals, [f"{package.name}.model:SVC"])[0]
    assert (before.folder == after.folder) == (changed == "unused")


def test_a_worker_that_imported_older_code_refuses_a_cell(hospitals, monkeypatch):
    monkeypatch.syspath_prepend(hospitals.parent)
    hospitals.with_name("kept.py").write_text("from kept_helper import GaussianNB\n")
    (helper := hospitals.with_name("kept_helper.py")).write_text(
        "from sklearn.naive_bayes import *"
    )
    hospitals.with_name("out").mkdir()
    compute(cells(hospitals, ["kept:GaussianNB"])[0])
    helper.write_text(f"{helper.read_text()}\nSCALE = 2\n")
    with pytest.raises(InputError, match="another version of the code of kept:GaussianNB"):
        compute(cells(hospitals, ["kept:GaussianNB"])[0])


def test_a_sweep_counts_weights_and_people_and_knows_the_positive_class(hospitals):
    table = pd.read_csv(hospitals).drop(columns="visit")
    table["weight"] = np.where(table["disease"] == "no", 5, 1)
    table["patient"] = table.index
    pd.concat([table] * 4).to_csv(hospitals, index=False)
    roles = {"weight": "weight", "group": "patient", "positive": "no", "test_domain": "east"}
    hospitals.with_name("out").mkdir()
    (cell,) = cells(hospitals, ["linear"], data=roles)
    compute(cell)
    summary = Summary(results_table([result_row(cell, "", None)]), [])
    compared = Ranking(summary, cell.out).tables["accuracy"]["scores"]["linear"]["average"]
    row, model, own = summary.results.iloc[0], load(cell.folder), cell.result()["metrics"]["test"]
    east = table[table["hospital"] == "east"]
    right, is_no = model.predict(east) == east["disease"], east["disease"] == "no"
    accuracy = np.average(right, weights=east["weight"])
    assert (row["accuracy"], compared["accuracy"]) == pytest.approx((accuracy, accuracy))
    assert row["sensitivity"] == pytest.approx(right[is_no].mean())
    assert row["majority_accuracy"] == pytest.approx(np.average(is_no, weights=east["weight"]))
    assert (own["rows"], own["groups"]) == (320, 80)
    assert compared["intervals"]["accuracy"] == pytest.approx(own["intervals"]["accuracy"])


@pytest.mark.parametrize("key", ["latent.prior", "blanket.test"])
def test_the_shared_stages_follow_the_code_of_a_prior_or_test(key, hospitals, monkeypatch):
    monkeypatch.syspath_prepend(hospitals.parent)
    name, folders = key.replace(".", "_"), set()
    for comment in ("", "# changed"):
        hospitals.with_name(f"{name}.py").write_text(f"from torch.nn import Linear {comment}\n")
        folders.add(cells(hospitals, **{key: f"{name}:Linear"})[0].stage_folder("mi_tests"))
    assert len(folders) == 2


def test_choosing_by_training_domains_never_reads_the_unseen_one(hospitals):
    def inner_results():
        options = {"grid": ["predictor.options.penalty=0.1,1"], "data.test_domain": "east"}
        cell = cells(hospitals, ["linear"], select_on="domains", **options)[0]
        cell.out.mkdir(exist_ok=True)
        for inner in cell.inner:
            compute(inner)
        assert [[*inner.result()["metrics"]["test"]["per_domain"]] for inner in cell.inner] == [
            ["north"],
            ["south"],
        ]
        return inner_scores(cell)

    before, table = inner_results(), pd.read_csv(hospitals)
    table.loc[table["hospital"] == "east", ["age", "disease"]] = [500, "no"]
    table.to_csv(hospitals, index=False)
    assert inner_results() == before
    assert before["inner_auroc"] > 0.9


@pytest.mark.parametrize(("select_on", "shown"), [("validation", "0.100"), ("domains", "0.300")])
def test_the_named_metric_chooses_and_lower_may_be_better(select_on, shown):
    scores = {"validation_brier": [0.1, 0.2], "inner_brier": [0.4, 0.3], "brier": [0.1, 0.3]}
    results = pd.DataFrame(scores).assign(method="m", test_domain="a", seed=0, status="ok")
    assert Summary(results, ["k"], "brier", select_on).formatted().iloc[0, 1] == shown
