"""Assemble the model, score it, and write the report. No other stage reads the unseen domain."""

from pathlib import Path

import pandas as pd

from cmbrl.blanket.screening import Screening
from cmbrl.blanket.verification import Blanket
from cmbrl.data.prepare import Prepared
from cmbrl.evaluation import evaluate
from cmbrl.files import write_json
from cmbrl.flows.stages.job import Job
from cmbrl.latent.representation import Representation
from cmbrl.model import Model
from cmbrl.predictor.phase import Predictor
from cmbrl.report.page import render_report
from cmbrl.tables.output import write_csv
from cmbrl.training import validated


def assemble(job: Job, prepared: Prepared, predictor: Predictor) -> Model:
    representation = Representation.load(job.folders["train_vae"])
    blanket = Blanket.load(job.folders["verify"])
    model = Model(job.params, prepared.coding, representation, blanket, predictor)
    return validated(model, prepared.validation, job.params.device)


def run(job: Job, out: Path) -> None:
    prepared = Prepared.load(job.folders["prepare"])
    model = assemble(job, prepared, Predictor.load(job.folders["train_predictor"]))
    metrics = evaluate(model, prepared, Predictor.load(job.folders["train_predictor"], "baseline"))
    curves = {
        "VAE": model.representation.curve,
        "predictor of the tests": Screening.load(job.folders["mi_tests"]).curve,
        **{f"{name} predictor": curve for name, curve in model.predictor.curves.items()},
    }
    model.save(out / "model")
    write_json(out / "metrics.json", metrics)
    (out / "report.html").write_text(render_report(model, prepared, metrics, curves), "utf-8")
    write_csv(model.blanket.tests_table(model.latent_names()), out / "tests.csv")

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
        write_csv(table, out / "plots" / f"{name}.csv")
