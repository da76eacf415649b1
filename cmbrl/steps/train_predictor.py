"""Phase III: fit, check and correct the predictor, and rehearse adapting it. ERM trains too."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cmbrl.adaptation.rehearsal import Rehearsal, rehearse
from cmbrl.adaptation.storage import load_deployment, save_deployment
from cmbrl.learners.network import NetworkLearner
from cmbrl.predictor.choice import choose_learner
from cmbrl.predictor.phase import Fitted, fit_predictor
from cmbrl.predictor.predictor import Predictor
from cmbrl.steps.job import Job
from cmbrl.storage.records import OWN_FILES
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread, resolve_device


class Predictors(NamedTuple):
    by_split: dict[str, Predictor]
    """`test` is the final predictor, and `validation` the one that has not seen those rows."""
    baseline: dict[str, Predictor]
    """The same for the network on the inputs themselves, which equals the method `erm`."""
    rehearsal: Rehearsal | None = None
    held_out: Rows | None = None
    """Training rows with their held-out outputs as x. Release 0.1.0 stored neither of these."""
    by_domain: bool = False
    """Whether those outputs come from models that had not seen the row's domain."""

    @property
    def predictor(self) -> Predictor:
        return self.by_split["test"]


@one_thread()
def run(job: Job) -> Predictors:
    params, seed, device = job.params.predictor, job.params.seed, resolve_device(job.params.device)
    latents = job.latents().to(device)
    task = "regression" if latents.classes is None else "classification"
    learner, validation = choose_learner(params, task, job.learner), job.rows("validation")
    validation = validation.to(device).clipped()

    def fit_baseline() -> dict[str, Predictor]:
        if not job.with_baseline:
            return {}
        # Its final fit would serve only to score the unseen domain.
        plain = replace(params, correction=False, refit=params.refit and bool(job.rows("test")))
        rows, more = job.rows("training").to(device), validation if plain.refit else None
        return _by_split(fit_predictor(rows, NetworkLearner(plain), plain, seed, None, more))

    blanket, representation = job.product("verify"), job.product("train_vae").representation
    selections = blanket.widenings() if job.params.blanket.lenient else [blanket.selected]
    more = representation.training_latents(validation, device).to(device) if params.refit else None
    reread = [representation.training_latents(r, device).to(device) for r in job.without_domain()]
    with run_in_background(fit_baseline) as baseline:
        fitted = fit_predictor(latents, learner, params, seed, selections, more, reread)
        rehearsal = None if job.scores_only else rehearse(fitted, seed)
        held_out = fitted.across.rows.with_x(fitted.across.outputs)
        by_domain = fitted.across.by_domain and not latents.hints.fine_tuned
        return Predictors(_by_split(fitted), baseline.result(), rehearsal, held_out, by_domain)


def _by_split(fitted: Fitted) -> dict[str, Predictor]:
    return {"validation": fitted.cross_validated, "test": fitted.predictor}


def save(predictors: Predictors, folder: Path) -> None:
    for name, own in (("predictor", predictors.by_split), ("baseline", predictors.baseline)):
        if own:
            own["test"].save(folder, name)
        if own and own["validation"] is not own["test"]:
            own["validation"].save(folder, f"{name}-folds")
    save_deployment(folder, rehearsal=predictors.rehearsal, by_domain=predictors.by_domain)
    if predictors.held_out is not None:
        predictors.held_out.save(folder, "held_out")


def load(folder: Path) -> Predictors:
    def by_split(name: str) -> dict[str, Predictor]:
        names = [own for own in (f"{name}-folds", name) if (folder / f"{own}.json").exists()]
        found = [Predictor.load(folder, OWN_FILES, own) for own in names]
        return {"validation": found[0], "test": found[-1]} if found else {}

    if parts := load_deployment(folder):
        parts["held_out"] = Rows.load(folder, "held_out")
    return Predictors(by_split("predictor"), by_split("baseline"), **parts)
