"""Assemble the model, score it, and write the report. No other step scores the unseen domain."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cmbrl.evaluation.summary import evaluate
from cmbrl.files import write_json
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.tables.output import write_csv
from cmbrl.model import Model
from cmbrl.nn.crossfit import Curve
from cmbrl.steps.job import Job
from cmbrl.storage import Json


class Evaluation(NamedTuple):
    model: Model
    metrics: Json
    prepared: Prepared
    tests_curve: Curve
    """That of the network behind Phase II's tests, which the model does not keep."""


def run(job: Job) -> Evaluation:
    prepared, (predictor, baseline) = job.product("prepare"), job.product("train_predictor")
    representation, blanket = job.product("train_vae").representation, job.product("verify")
    blanket = replace(blanket, selected=predictor.blanket or blanket.selected)
    model = Model(job.params, prepared.preprocessing, representation, blanket, predictor)
    metrics = evaluate(model, prepared, baseline)
    model = replace(model, validation=metrics["validation"])
    return Evaluation(model, metrics, prepared, job.product("mi_tests").curve)


def save(evaluation: Evaluation, folder: Path) -> None:
    """Write the outputs of a run into an empty folder."""
    from cmbrl.report.page import render_report  # An estimator needs no plotting library.

    model, metrics, prepared, tests_curve = evaluation
    curves = {
        "VAE": model.representation.curve,
        "predictor of the tests": tests_curve,
        **{f"{name} predictor": curve for name, curve in model.predictor.curves.items()},
    }
    model.save(folder / "model")
    write_json(folder / "metrics.json", metrics)
    (folder / "report.html").write_text(render_report(model, prepared, metrics, curves), "utf-8")
    write_csv(model.blanket.tests_table(model.latent_names()), folder / "tests.csv")
    plots = {
        "vae": pd.DataFrame(model.representation.curve, columns=["step", "reconstruction"]),
        "predictor": pd.DataFrame(
            model.predictor.curves["plain"], columns=["step", "held_out_loss"]
        ),
        "information": pd.DataFrame(
            map(vars, model.blanket.last_tests()), columns=["latent", "estimate", "dependent"]
        ),
    }
    for name, table in plots.items():
        write_csv(table, folder / "plots" / f"{name}.csv")
