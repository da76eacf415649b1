"""Assemble the model, score it, and write the report. No other step scores the unseen domain."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from cmbrl.audit.expectations import Expectations
from cmbrl.concepts.training import MeasuredRows
from cmbrl.evaluation.adapted import adapted_scores
from cmbrl.evaluation.comparison import next_domain
from cmbrl.evaluation.nuisances import Compared, nuisance_summary, worst_group
from cmbrl.evaluation.references import SPLITS, References, fit_references
from cmbrl.evaluation.scores import Predictions, split_scores
from cmbrl.evaluation.summary import Outputs, evaluate, latents_summary
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.io.files import write_csv
from cmbrl.latent.recovery import recovery
from cmbrl.learners.base import domain_by_domain
from cmbrl.model.conformal import LEVEL
from cmbrl.model.latents import importances
from cmbrl.model.prediction import calibrated
from cmbrl.model.trained import Model
from cmbrl.nn.training import Curve
from cmbrl.predictor.predictor import Predictor
from cmbrl.predictor.scores import LabelScores
from cmbrl.steps.job import Job
from cmbrl.steps.latent_nuisances import nuisances_of
from cmbrl.steps.train_predictor import Predictors
from cmbrl.storage.files import write_json
from cmbrl.storage.records import Json
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows, positions
from cmbrl.utils.runtime import CPU, one_thread


@dataclass(frozen=True)
class Evaluation:
    """The product of the last step."""

    model: Model
    metrics: Json
    prepared: Prepared
    """As the model reads it."""
    tests_curve: Curve
    """That of the network behind Phase II's tests, which the model does not keep."""
    outputs: Outputs
    references: References | None
    measured: MeasuredRows | None
    """The concepts in some training rows, from which the report takes its examples."""

    def write(self, folder: Path) -> None:
        """Write the outputs of a run into an empty folder."""
        from cmbrl.report.run_page import render_report

        model = self.model
        curves = {
            "VAE": model.representation.training_curve(),
            "predictor of the tests": self.tests_curve,
            **{f"{name} predictor": curve for name, curve in model.predictor.curves.items()},
        }
        model.save(folder / "model")
        write_json(folder / "metrics.json", self.metrics)
        page = render_report(
            model, self.prepared, self.metrics, curves, self.outputs, self.measured
        )
        (folder / "report.html").write_text(page, "utf-8")
        write_csv(model.blanket.tests_table(model.latent_names()), folder / "tests.csv")
        plots = {
            "vae": (curves["VAE"], ["step", "reconstruction"]),
            "predictor": (curves["plain predictor"], ["step", "held_out_loss"]),
            "information": (
                [vars(test) for test in model.blanket.last_tests()],
                ["latent", "estimate", "dependent"],
            ),
        }
        for name, (points, columns) in plots.items():
            write_csv(pd.DataFrame(points, columns=columns), folder / "plots" / f"{name}.csv")


def run(job: Job) -> Evaluation:
    trained, measured = job.product("train_predictor"), None
    with one_thread():
        model, prepared = _assembled(job, trained.predictor, trained.scores)
    if (within := trained.within or trained.held_out) and not job.scores_only:
        # This may run a pretrained network, which should have all the cores.
        measured = MeasuredRows.of(prepared, within, model.needed_fields(), job.params)
        model = replace(model, reliance=measured.reliance_of(within))
        # A table's columns name a shortcut themselves.
        if trained.removed and any(own.kind != "column" for own in model.reliance or []):
            model = replace(model, removed_reliance=measured.reliance_of(trained.removed))
    return _finished(job, model, prepared, measured)


@one_thread()
def _finished(
    job: Job, model: Model, prepared: Prepared, measured: MeasuredRows | None
) -> Evaluation:
    """Add what the model needs for its audit, adaptation and intervals, and score it."""
    params, trained = job.params, job.product("train_predictor")
    latents = trained.scores.added_to(job.latents().to(CPU))
    # A fine-tuned backbone has learnt the labels of every training domain.
    by_domain = trained.by_domain and not prepared.preprocessing.reader.fine_tuned
    model = replace(model, adaptation_validation=trained.adaptation_validation)
    if not job.scores_only:
        model = replace(model, importances=importances(model, latents))
    if prepared.columns is not None and not job.scores_only:
        expectations = Expectations.of(model, prepared.training, prepared.columns)
        model = replace(model, expectations=expectations)
    # The validation rows are scored by a model that has not seen them, with its own intervals.
    cross_validated = replace(model, predictor=trained.by_split["validation"])
    if trained.held_out is not None:
        model = calibrated(model, trained.held_out, by_domain, latents)
        cross_validated = calibrated(cross_validated, trained.held_out, by_domain, latents)

    metrics, outputs, references = _scored(job, model, cross_validated, prepared, trained)
    metrics["latents"] = latents_summary(model, latents)
    if prepared.truth is not None:
        truth, z = as_array(prepared.truth), as_array(job.latents().x)
        metrics["recovery"] = recovery(truth, prepared.true_blanket, z, model.blanket.members)
    model = replace(model, validation=metrics["validation"])
    metrics["next_domain"] = None
    if trained.held_out:
        target = prepared.preprocessing.target
        metrics["next_domain"] = next_domain(trained.held_out, by_domain, target, model.threshold)
    if params.evaluation.adapts:
        metrics["adapted"] = adapted_scores(model, prepared)
    curve = job.product("mi_tests").curve
    return Evaluation(model, metrics, prepared, curve, outputs, references, measured)


def _assembled(job: Job, predictor: Predictor, scores: LabelScores) -> tuple[Model, Prepared]:
    """Chain the steps' products into a model, and give the data as that model reads it."""
    prepared, of_reader = job.product("prepare"), scores.of_reader()
    preprocessing = prepared.preprocessing.with_scores(of_reader.maps)
    representation = job.product("train_vae").representation.with_scores(scores.maps)
    model = Model(job.params, preprocessing, representation, job.product("verify"), predictor)
    cross_fitted = of_reader.added_to(prepared.training)
    return model, replace(prepared.read_by(preprocessing), training=cross_fitted)


def _scored(
    job: Job, model: Model, cross_validated: Model, prepared: Prepared, trained: Predictors
) -> tuple[Json, Outputs, References | None]:
    """Score the model on the validation and unseen rows, beside the models to compare it with."""
    params, outputs, regions = job.params, {}, {}
    for split, own in (("validation", cross_validated), ("test", model)):
        outputs[split], regions[split] = _predicted(own, getattr(prepared, split))

    plain_model, plain = _assembled(job, trained.predictor, trained.plain_scores)
    baseline = {
        split: predictor.outputs(getattr(plain, split).x)
        for split, predictor in trained.baseline.items()
    }
    references = None
    if params.evaluation.references and (job.with_baseline or job.references):
        references = (job.references or fit_references)(plain, params.seed, params.predictor.refit)
    nuisances, compared = prepared.nuisances, None
    if trained.uncorrected:
        nuisances, compared = _compared(job, plain_model, plain, trained, outputs)

    metrics = evaluate(model, prepared, outputs, regions, baseline, references, nuisances)
    metrics["data"]["set_aside"] = prepared.summary.set_aside
    metrics["data"]["test_has_returning"] = prepared.summary.test_has_returning
    if (rows := prepared.returning) is not None:
        (output, region), target = _predicted(model, rows), prepared.preprocessing.target
        predictions = Predictions.of(rows, output, target, model.threshold, region)
        metrics["returning"] = split_scores(rows, predictions)
    if compared:
        metrics["nuisances"] = {
            nuisance.name: nuisance_summary(nuisance, model, prepared.training, compared)
            for nuisance in nuisances
        }
        for split in filter(metrics.get, SPLITS):
            metrics[split] |= worst_group(metrics["nuisances"], split)
    return metrics, outputs, references


def _compared(
    job: Job, plain_model: Model, plain: Prepared, trained: Predictors, outputs: Outputs
) -> tuple[list[Nuisance], dict[str, Compared]]:
    """List all the nuisances, and pair the model's outputs with those of the uncorrected fit.

    The held-out training rows count as validation rows here, since the worst group is small.
    """
    latents, pairs, predictor = [job.latents()], {}, trained.uncorrected
    assert predictor is not None
    for split in SPLITS:
        rows = getattr(plain, split)
        z = plain_model.encode(rows.x, job.params.device)
        if len(rows):
            latents.append(rows.with_x(z))
        output = predictor.outputs(z[:, predictor.blanket])
        pairs[split] = Compared(rows.with_x(output), rows.with_x(outputs[split]))
    before, after = trained.before_and_after
    before = before.take(torch.isin(before.origin, after.origin))
    after = after.take(positions(after.origin, before.origin))
    validation = pairs["validation"]
    pairs["validation"] = Compared(validation.before.joined(before), validation.after.joined(after))
    return nuisances_of(job, latents)[0], pairs


def _predicted(model: Model, rows: Rows) -> tuple[Tensor, Array | None]:
    """Compute the rows' outputs, and their prediction intervals or sets."""
    z = model.all_latents(rows.x, model.params.device)
    if model.predictor.ensemble.reads_batch and len(rows):
        output = domain_by_domain(model.outputs_of_latents, z, rows.u)
    else:
        output = model.outputs_of_latents(z)
    return output, model.regions(z, output, LEVEL)
