"""What a run's page says about its inputs. tests/flows/test_report.py opens it in a browser."""

from dataclasses import replace

import numpy as np
import pytest

from cmbrl.report.effects import Effects
from cmbrl.report.run_page import render_report
from tests.evaluation import runs


@pytest.mark.parametrize("removed", [True, False])
def test_a_struck_latent_has_one_card_whether_or_not_its_removal_worked(removed):
    source, options = runs.source("reversed latent"), runs.CASES["reversed latent"][1].split()
    first = runs.case("reversed latent").evaluation.metrics["latents"][0]
    run = runs.run(source, [*options, f"--nuisance={first['strike']}"], False).evaluation
    findings = [replace(own, removed=removed) for own in run.model.predictor.findings]
    model = replace(run.model, predictor=replace(run.model.predictor, findings=findings))
    metrics = run.metrics | {
        "shortcuts": [s | {"removed": removed} for s in run.metrics["shortcuts"]]
    }
    page = render_report(model, run.prepared, metrics, {}, run.outputs, run.measured)
    assert page.count(f'<h4>{first["name"]} <span class="chip">Struck out') == 1
    assert ("may still follow it</span>" in page) != removed


def test_a_column_rises_or_falls_only_if_it_does_so_in_most_rows(tmp_path):
    rows = runs.table(3_000)
    rows[["up", "down", "bowl"]] = np.random.default_rng(103).normal(size=(3_000, 3))
    rows["kind"] = np.resize([*"pqr"], 3_000)
    rows["y"] = rows.eval("up - down + bowl**2 + 2 * a * b") + 2 * (rows["kind"] == "q")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = [*runs.USUAL.split(), "--method=boosting"]
    run = runs.run(tmp_path / "rows.csv", options, False, learner=()).evaluation
    effects = Effects(run.model, run.prepared.training)
    assert {name: effects.direction(name) for name in effects.importances} == {
        "up": "rises with it",
        "down": "falls with it",
        "bowl": "mixed",
        "a": "mixed",
        "b": "mixed",
        "kind": "highest for 'q'",
    }


@pytest.mark.parametrize("classes", [2, 3])
def test_a_column_that_tells_only_by_being_missing_is_plotted(classes, tmp_path):
    rows = runs.table(600)
    rows["y"] += (classes - 2) * 2 * (rows["b"] > 1) * (1 - rows["y"])
    is_filled = (rows["y"] == 1) ^ (runs.noise(rows) > 1)
    rows["dose"] = np.where(is_filled, 7.5, np.nan)
    rows["day"] = np.where(is_filled, "2024-01-05", "")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    run = runs.run(tmp_path / "rows.csv", runs.USUAL.split(), False).evaluation
    effects = Effects(run.model, run.prepared.training)
    for name in effects.fields:
        effects.direction(name)
        assert effects.curve(name).url.startswith("data:image/png")
