"""Phase III: fit, check and correct the predictor. ERM is trained beside it for comparison."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cmbrl.learners.choice import choose_learner
from cmbrl.learners.network import NetworkLearner
from cmbrl.progress import meanwhile
from cmbrl.runtime import one_thread, resolve_device
from cmbrl.shortcuts.phase import fit_predictor
from cmbrl.shortcuts.predictor import Predictor
from cmbrl.steps.job import Job
from cmbrl.storage import OWN_FILES


class Predictors(NamedTuple):
    predictor: Predictor
    baseline: Predictor | None
    """The network on the inputs themselves. It equals the method `erm`."""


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
        return fit_predictor(job.training().to(device), NetworkLearner(plain), plain, seed)

    blanket = job.product("verify")
    selections = blanket.widenings() if job.params.blanket.lenient else [blanket.selected]
    with meanwhile(fit_baseline) as baseline:
        predictor = fit_predictor(latents, learner, params, seed, selections)
        return Predictors(predictor, baseline.result())


def save(predictors: Predictors, folder: Path) -> None:
    predictors.predictor.save(folder)
    if predictors.baseline is not None:
        predictors.baseline.save(folder, "baseline")


def load(folder: Path) -> Predictors:
    has_baseline = (folder / "baseline.json").exists()
    baseline = Predictor.load(folder, OWN_FILES, "baseline") if has_baseline else None
    return Predictors(Predictor.load(folder, OWN_FILES), baseline)
