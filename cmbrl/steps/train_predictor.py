"""Phase III: fit, check and correct the predictor, and rehearse adapting it. ERM trains too."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cmbrl.adaptation.rehearsal import Rehearsal, rehearse
from cmbrl.adaptation.storage import load_deployment, save_deployment
from cmbrl.learners.choice import choose_learner
from cmbrl.learners.network import NetworkLearner
from cmbrl.predictor.phase import fit_predictor
from cmbrl.predictor.predictor import Predictor
from cmbrl.steps.job import Job
from cmbrl.storage.records import OWN_FILES
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread, resolve_device


class Predictors(NamedTuple):
    predictor: Predictor
    baseline: Predictor | None
    """The network on the inputs themselves. It equals the method `erm`."""
    rehearsal: Rehearsal | None = None
    held_out: Rows | None = None
    """Training rows with their held-out outputs as x. Release 0.1.0 stored neither of these."""
    by_domain: bool = False
    """Whether those outputs come from models that had not seen the row's domain."""


@one_thread()
def run(job: Job) -> Predictors:
    params, seed, device = job.params.predictor, job.params.seed, resolve_device(job.params.device)
    latents = job.latents().to(device)
    task = "regression" if latents.classes is None else "classification"
    learner = choose_learner(params, task, job.learner)

    def fit_baseline() -> Predictor | None:
        if not job.with_baseline:
            return None
        plain = replace(params, correction=False)
        return fit_predictor(job.training().to(device), NetworkLearner(plain), plain, seed)[0]

    blanket = job.product("verify")
    selections = blanket.widenings() if job.params.blanket.lenient else [blanket.selected]
    with run_in_background(fit_baseline) as baseline:
        fitted = fit_predictor(latents, learner, params, seed, selections)
        rehearsal = None if job.scores_only else rehearse(fitted, seed)
        held_out, by_domain = (
            fitted.across.rows.with_x(fitted.across.outputs),
            fitted.across.by_domain,
        )
        return Predictors(fitted.predictor, baseline.result(), rehearsal, held_out, by_domain)


def save(predictors: Predictors, folder: Path) -> None:
    predictors.predictor.save(folder)
    save_deployment(folder, rehearsal=predictors.rehearsal, by_domain=predictors.by_domain)
    if predictors.held_out is not None:
        predictors.held_out.save(folder, "held_out")
    if predictors.baseline is not None:
        predictors.baseline.save(folder, "baseline")


def load(folder: Path) -> Predictors:
    has_baseline = (folder / "baseline.json").exists()
    baseline = Predictor.load(folder, OWN_FILES, "baseline") if has_baseline else None
    if parts := load_deployment(folder):
        parts["held_out"] = Rows.load(folder, "held_out")
    return Predictors(Predictor.load(folder, OWN_FILES), baseline, **parts)
