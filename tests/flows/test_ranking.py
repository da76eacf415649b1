"""Which method a sweep names, from real cells that report to no server."""

import numpy as np
import pandas as pd
import pytest

from cmbrl.flows.sweep.cell import compute
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.rendering import write_summary
from cmbrl.flows.sweep.results import Ranking, Summary, result_row, results_table
from cmbrl.flows.sweep.tracking import without_links
from tests.flows.test_report import opened
from tests.support import quick

TREE, GUESS = "sklearn.tree:DecisionTreeClassifier", "sklearn.dummy:DummyClassifier"
SIZES = {"a": 300, "b": 300, "<i>sick": 200, "tiny": 7}


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    """Only a tree can learn this label. In one domain nearly every row has it, whatever x is."""
    folder, rng = tmp_path_factory.mktemp("ranking"), np.random.default_rng(0)
    site = np.repeat(list(SIZES), list(SIZES.values()))
    x = rng.choice([-1, 0, 1], len(site), p=[0.15, 0.7, 0.15])
    y = np.where(site == "<i>sick", np.arange(len(site)) % 20 > 0, x != 0)
    pd.DataFrame({"site": site, "x": x, "y": 1 * y}).to_csv(folder / "t.csv", index=False)
    params = quick({"data": {"source": str(folder / "t.csv"), "target": "y", "domain": "site"}})

    def sweep(*methods, select=None):
        cells = plan(Sweep(params, folder, methods, 1))
        for cell in cells:
            if not cell.folder.exists():
                compute(cell)
        table = results_table([result_row(cell, "", None) for cell in cells])
        return Ranking(Summary(table, [], select), folder)

    return sweep


def written(ranking):
    write_summary(ranking, ranking.out, "t.csv")
    return [(ranking.out / name).read_bytes() for name in ("report.html", "table.md", "table.tex")]


def test_the_best_is_named_whatever_the_order_of_the_methods(ranked):
    ranking = ranked(GUESS, "linear", TREE)
    assert written(ranking) == written(ranked(TREE, GUESS, "linear"))
    assert ranking.headline.startswith(f"By mean accuracy, {TREE} is best")
    assert ranking.summary.methods[0] == TREE
    assert "In these domains the lead is real" in ranking.lead


def test_a_lead_in_an_error_is_positive_too(ranked):
    ranking = ranked("linear", TREE, select="brier")
    means = ranking.summary.results.groupby("method")["brier"].mean()
    assert ranking.headline == f"By mean Brier score, {TREE} is best, with {means[TREE]:.3f}."
    assert f"linear, is {means['linear'] - means[TREE]:.3f} (95% interval +" in ranking.lead


def test_the_page_shows_each_cell_and_the_reference_of_its_report(ranked, page):
    ranking = ranked("linear", TREE)
    assert b"href" not in without_links(written(ranking)[0])
    opened(page, ranking.out / "report.html")
    assert "'tiny' has only 7 rows" in page.inner_text("#verdict")
    assert "In '<i>sick'" in page.inner_text("#verdict")
    sick = page.locator(".metric").first.locator("h3:has-text('<i>sick 200 rows') + .forest")
    assert "commonest class (reference)\n95.0%" in sick.inner_text()
    sick.get_by_role("link", name="do not rely").first.click()
    assert "Always answering '1' would be right for 95.0%" in page.inner_text("#verdict")
    assert "commonest class\t95.0%" in page.inner_text("#references")


def summary_of(scores, rows):
    cells = [
        (method, domain, count, score)
        for method, own in scores.items()
        for domain, count, score in zip("abc", rows, own, strict=True)
    ]
    table = pd.DataFrame(cells, columns=["method", "test_domain", "rows", "accuracy"])
    return Summary(table.assign(seed=0, status="ok"), [])


def test_a_small_domain_that_decides_the_average_is_named():
    scores = {"steady": [0.8, 0.8, 3 / 7], "lucky": [0.7, 0.7, 1.0]}
    summary = summary_of(scores, [300, 300, 7])
    assert summary.methods == ["lucky", "steady"]
    assert "In the other domains, steady is best, with 80.0%" in summary.remarks[0]
    assert summary_of(scores, [70, 70, 70]).remarks == []


def test_a_method_gains_nothing_by_lacking_the_hard_domain():
    summary = summary_of({"whole": [0.8, 0.8, 0.3], "partial": [0.7, 0.7, None]}, [300] * 3)
    assert summary.ranked().to_dict() == pytest.approx({"whole": 80, "partial": 70})


def test_a_lead_that_rests_on_a_seed_which_the_next_lacks_is_not_real(ranked):
    """The tree's cells stand in for a second seed of `linear`, which makes its mean the best."""
    whole = ranked("linear", TREE)
    table = whole.summary.results
    lucky = table[table["method"] == TREE].assign(method="linear", seed=1, accuracy=2.0)
    ranking = Ranking(Summary(pd.concat([table, lucky], ignore_index=True), []), whole.out)
    assert "linear is best" in ranking.headline
    assert "may be chance" in ranking.lines[1]


def test_every_table_names_the_best_of_the_one_ranking(ranked):
    ranking = ranked(GUESS, "linear", TREE)
    means = ranking.summary.cells.groupby("method")[["accuracy", "brier"]].mean()
    best = {name: ranking.tables[name]["best"] for name in means}
    assert best == {"accuracy": means["accuracy"].idxmax(), "brier": means["brier"].idxmin()}


def test_a_sweep_whose_cells_all_failed_has_no_best(tmp_path):
    row = {"method": "erm", "test_domain": "a", "seed": 0, "status": "failed", "error": "No."}
    ranking = Ranking(Summary(results_table([row]), []), tmp_path)
    assert ranking.lines == ["No cell has finished.", "Failed cells, which are left out: 1."]
