"""Phase III: fit, check and correct the predictor, and rehearse adapting it. ERM trains too."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cmbrl.adaptation.rehearsal import Rehearsal, rehearse
from cmbrl.adaptation.storage import load_deployment, save_deployment
from cmbrl.latent.representation import Representation
from cmbrl.learners.network import NetworkLearner
from cmbrl.predictor.choice import choose_learner
from cmbrl.predictor.phase import Context, Fitted, fit_predictor
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.remedy import Rescoring
from cmbrl.steps.job import Job
from cmbrl.steps.striking import nuisances_of, untagged_notes
from cmbrl.storage.records import OWN_FILES
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread, resolve_device

_COMPARED = ("outputs_before", "outputs_after")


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
    representation: Representation | None = None
    """It takes the place of Phase I's, if a removal changed the latents that read the labels."""
    before: Predictor | None = None
    """A quick fit that leans on the nuisances. It reads Phase I's own latents."""
    compared: tuple[Rows, Rows] | None = None
    """Training rows with the held-out outputs of that fit as x, and with the model's."""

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
        return _by_split(
            fit_predictor(rows, NetworkLearner(plain), plain, seed, Context(None, more))
        )

    blanket, representation = job.product("verify"), job.product("train_vae").representation
    may_widen = job.params.blanket.lenient and job.params.method != "cmbrl-paper"
    selections = blanket.widenings() if may_widen else [blanket.selected]
    more = representation.training_latents(validation, device).to(device) if params.refit else None
    reread = [representation.training_latents(r, device).to(device) for r in job.without_domain()]
    inputs, labelled = job.rows("training").to(device), latents
    if more is not None and representation.rest is not None:
        inputs, labelled = inputs.joined(validation), latents.joined(more)
    rescore = representation.rest and partial(
        Rescoring.fit, representation, inputs, labelled, seed=seed
    )
    before = job.before("training") if representation.vae is None else None
    nuisances = nuisances_of(job, [latents, *filter(None, [more])])
    context = Context(selections, more, reread, nuisances, before and before.to(device), rescore)
    with run_in_background(fit_baseline) as baseline:
        fitted = fit_predictor(latents, learner, params, seed, context)
        fitted.predictor.notes.extend(untagged_notes(job))
        rehearsal = None if job.scores_only else rehearse(fitted, seed)
        held_out = fitted.across.rows.with_x(fitted.across.outputs)
        by_domain = fitted.across.by_domain and not latents.hints.fine_tuned
        found = Predictors(_by_split(fitted), baseline.result(), rehearsal, held_out, by_domain)
    if fitted.before is not None:
        after = fitted.within.rows.with_x(fitted.within.outputs)
        found = found._replace(before=fitted.before[0], compared=(fitted.before[1], after))
    return found._replace(representation=fitted.representation)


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
    if predictors.representation is not None:
        predictors.representation.save(folder)
    if predictors.before is not None and predictors.compared is not None:
        predictors.before.save(folder, "before")
        for name, rows in zip(_COMPARED, predictors.compared, strict=True):
            rows.save(folder, name)


def load(folder: Path) -> Predictors:
    def by_split(name: str) -> dict[str, Predictor]:
        names = [own for own in (f"{name}-folds", name) if (folder / f"{own}.json").exists()]
        found = [Predictor.load(folder, OWN_FILES, own) for own in names]
        return {"validation": found[0], "test": found[-1]} if found else {}

    if parts := load_deployment(folder):
        parts["held_out"] = Rows.load(folder, "held_out")
    if (folder / "representation.json").exists():
        parts["representation"] = Representation.load(folder)
    if before := by_split("before"):
        compared = tuple(Rows.load(folder, name) for name in _COMPARED)
        parts |= {"before": before["test"], "compared": compared}
    return Predictors(by_split("predictor"), by_split("baseline"), **parts)
