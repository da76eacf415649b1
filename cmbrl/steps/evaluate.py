"""Assemble the model, score it, and write the report. No other step scores the unseen domain."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from cmbrl.audit.expectations import Expectations
from cmbrl.evaluation.adapted import adapted_scores
from cmbrl.evaluation.next_domain import next_domain
from cmbrl.evaluation.nuisances import Compared, nuisance_summary, worst_group
from cmbrl.evaluation.references import SPLITS, References, fit_references
from cmbrl.evaluation.scores import Scorer
from cmbrl.evaluation.summary import Outputs, evaluate, latents_summary
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.tables.output import write_csv
from cmbrl.latent.mcc import recovery
from cmbrl.learners.protocol import domain_by_domain
from cmbrl.model.calibrating import calibrated
from cmbrl.model.conformal import LEVEL
from cmbrl.model.latents import importances
from cmbrl.model.trained import Model
from cmbrl.nn.crossfit import Curve
from cmbrl.steps.job import Job
from cmbrl.steps.striking import nuisances_of
from cmbrl.storage.files import write_json
from cmbrl.storage.records import Json
from cmbrl.utils.origins import positions
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, one_thread


class Evaluation(NamedTuple):
    model: Model
    metrics: Json
    prepared: Prepared
    tests_curve: Curve
    """That of the network behind Phase II's tests, which the model does not keep."""
    outputs: Outputs
    references: References | None


@one_thread()
def run(job: Job) -> Evaluation:
    prepared, trained, params = job.product("prepare"), job.product("train_predictor"), job.params
    representation, blanket = (
        trained.representation or job.product("train_vae").representation,
        job.product("verify"),
    )
    blanket = replace(blanket, selected=trained.predictor.blanket or blanket.selected)
    model = Model(params, prepared.preprocessing, representation, blanket, trained.predictor)
    model, latents = replace(model, rehearsal=trained.rehearsal), _latents(job)
    if not job.scores_only:
        model = replace(model, importances=importances(model, latents))
    if prepared.columns is not None and not job.scores_only:
        expectations = Expectations.of(model, prepared.training, prepared.columns)
        model = replace(model, expectations=expectations)
    if trained.held_out is not None:
        model = calibrated(model, trained.held_out, trained.by_domain, latents)
    outputs, regions = {}, {}
    for split in SPLITS:
        own = replace(model, predictor=trained.by_split[split])
        outputs[split], regions[split] = _predicted(own, getattr(prepared, split))
    references = None
    if params.evaluation.references and (job.with_baseline or job.references):
        references = (job.references or fit_references)(
            prepared, params.seed, params.predictor.refit
        )
    metrics = evaluate(model, prepared, outputs, regions, trained.baseline, references)
    metrics["data"]["set_aside"] = prepared.summary.set_aside
    metrics["data"]["test_has_returning"] = prepared.summary.test_has_returning
    if (rows := prepared.returning) is not None:
        scorer = Scorer(rows, prepared.preprocessing.target, model.threshold)
        metrics["returning"] = scorer.scores(*_predicted(model, rows))
    metrics["latents"] = latents_summary(model, latents)
    if prepared.truth is not None:
        truth, z = as_array(prepared.truth), as_array(latents.x)
        metrics["recovery"] = recovery(truth, prepared.true_blanket, z, blanket.members)
    if trained.compared is not None:
        metrics["nuisances"] = _nuisances(job, model, outputs)
        for split in filter(metrics.get, SPLITS):
            metrics[split] |= worst_group(metrics["nuisances"], split)
    model = replace(model, validation=metrics["validation"])
    target = prepared.preprocessing.target
    metrics["next_domain"] = trained.held_out and next_domain(
        trained.held_out, trained.by_domain, target, model.threshold
    )
    if params.evaluation.adapts:
        metrics["adapted"] = adapted_scores(model, prepared)
    curve = job.product("mi_tests").curve
    return Evaluation(model, metrics, prepared, curve, outputs, references)


def _latents(job: Job) -> Rows:
    """Get the training rows' latents, with the scores that a removal has learnt again."""
    latents, new = job.latents().to(CPU), job.product("train_predictor").representation
    return latents.with_x(new.with_rest(latents.x, job.rows("training").x)) if new else latents


def _nuisances(job: Job, model: Model, outputs: Outputs) -> Json:
    """Compare the model with a quick one that leans on them. Held-out training rows count too."""
    trained, first = job.product("train_predictor"), job.product("train_vae").representation
    latents, splits = [job.latents()], {}
    for split in SPLITS:
        rows = (first.vae is None and job.before(split)) or job.rows(split)
        z = replace(model, representation=first).encode(rows.x, model.params.device)
        latents.append(rows.with_x(z))
        before = trained.before.outputs(z[:, trained.before.blanket])
        splits[split] = Compared(rows.with_x(before), rows.with_x(outputs[split]))
    before, after = (own.to(CPU) for own in trained.compared)
    before = before.take(torch.isin(before.origin, after.origin))
    after = after.take(positions(after.origin, before.origin))
    pairs = zip(splits["validation"], (before, after), strict=True)
    splits["validation"] = Compared(*(rows.joined(more) for rows, more in pairs))
    return {
        nuisance.name: nuisance_summary(nuisance, model, job.rows("training"), splits)
        for nuisance in nuisances_of(job, [own for own in latents if len(own)])
    }


def _predicted(model: Model, rows: Rows) -> tuple[Tensor, Array | None]:
    z, outputs = model.all_latents(rows.x, model.params.device), model.outputs_of_latents
    apart = model.predictor.ensemble.reads_batch and len(rows)
    output = domain_by_domain(outputs, z, rows.u) if apart else outputs(z)
    return output, model.regions(z, output, LEVEL)


def save(evaluation: Evaluation, folder: Path) -> None:
    """Write the outputs of a run into an empty folder."""
    from cmbrl.report.page import render_report  # An estimator needs no plotting library.

    model, metrics, prepared, tests_curve, outputs, _ = evaluation
    curves = {
        "VAE": model.representation.curve,
        "predictor of the tests": tests_curve,
        **{f"{name} predictor": curve for name, curve in model.predictor.curves.items()},
    }
    model.save(folder / "model")
    write_json(folder / "metrics.json", metrics)
    page = render_report(model, prepared, metrics, curves, outputs)
    (folder / "report.html").write_text(page, "utf-8")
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
