"""Phase III: fit the label scores and the predictor. ERM is trained beside it, for comparison."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from cmbrl.adaptation.storage import STORED_CLASSES as ADAPTATION_CLASSES
from cmbrl.adaptation.validation import AdaptationValidation, validate_adaptation
from cmbrl.inputs.wide import LinearMap, WideFeatures
from cmbrl.learners.network import NetworkLearner
from cmbrl.predictor.phase import fit_predictor
from cmbrl.predictor.predictor import PREDICTOR, Predictor
from cmbrl.predictor.scores import NAMES, LabelScorer, LabelScores
from cmbrl.predictor.tuning import choose_learner
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.steps.job import Job
from cmbrl.steps.latent_nuisances import nuisances_of
from cmbrl.storage.parts import Record
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Hints, Rows
from cmbrl.utils.runtime import CPU, one_thread, resolve_device


@dataclass(frozen=True)
class Predictors:
    """The product of Phase III."""

    by_split: dict[str, Predictor]
    """`test` is the final predictor, and `validation` the one that has not seen those rows."""
    baseline: dict[str, Predictor]
    """The same for a network on the inputs themselves, which equals the method `erm`."""
    scores: LabelScores = field(default_factory=LabelScores)
    plain_scores: LabelScores = field(default_factory=LabelScores)
    """Learnt without the remedy's weights, for the models that it is compared with."""
    held_out: Rows | None = None
    """Training rows with their held-out outputs as x."""
    by_domain: bool = False
    """Whether those outputs come from models that had not seen the row's domain."""
    adaptation_validation: AdaptationValidation | None = None
    uncorrected: Predictor | None = None
    """A quick fit that may lean on the nuisances, with which the model is compared."""
    before_and_after: list[Rows] = field(default_factory=list)
    """Training rows with that fit's held-out outputs as x, and with the model's."""
    within: Rows | None = None
    """Training rows with their outputs from ordinary folds as x, under the remedy's weights."""
    removed: Rows | None = None
    """Training rows with what the search for shortcuts took out of their outputs as x."""

    @property
    def predictor(self) -> Predictor:
        return self.by_split["test"]


_CLASSES = (Predictor, LabelScores, LinearMap, Rows, Hints)
RECORD = Record("train_predictor", Predictors, (*_CLASSES, *PREDICTOR.classes, *ADAPTATION_CLASSES))


@one_thread()
def run(job: Job) -> Predictors:
    params, seed = job.params.predictor, job.params.seed
    device = resolve_device(job.params.device)
    latents = job.latents().to(device)
    task = "regression" if latents.classes is None else "classification"
    learner = choose_learner(params, task, job.learner)
    labelled, validation = [latents], None
    if params.refit and len(rows := job.rows("validation").clipped()):
        validation = job.product("train_vae").representation.training_latents(rows, device)
        validation = validation.to(device)
        labelled.append(validation)
    nuisances, notes = nuisances_of(job, labelled)
    scorer = _scorer(job, latents)
    plain_scores = scorer.fit(latents)
    blanket = job.product("verify")
    may_widen = job.params.blanket.lenient and job.params.method != "cmbrl-paper"
    selections = blanket.widenings() if may_widen else [blanket.selected]

    with run_in_background(lambda: _baseline(job, plain_scores.of_reader())) as baseline:
        fitted = fit_predictor(
            latents, learner, params, seed, selections, validation, nuisances, scorer
        )
        fitted.predictor.notes.extend(notes)
        trained = Predictors(
            by_split={"validation": fitted.cross_validated, "test": fitted.predictor},
            adaptation_validation=None if job.scores_only else validate_adaptation(fitted, seed),
            baseline=baseline.result(),
            scores=fitted.scores,
            plain_scores=plain_scores,
            held_out=fitted.across.predictions(),
            by_domain=fitted.across.by_domain,
        )
    removal, within = fitted.removal, fitted.within
    weight = removal.remedy(within.rows).weight if removal else within.rows.weight
    trained = replace(trained, within=replace(within.predictions(), weight=weight))
    if removal and removal.result is not removal.start:
        difference = removal.start.fit.out_of_fold - removal.result.fit.out_of_fold
        trained = replace(trained, removed=removal.start.rows.to(CPU).with_x(difference.cpu()))
    if not (nuisances and removal):
        return trained
    plain = removal.plain
    uncorrected = Predictor.of(plain.fit, plain.reads, Remedy(), torch.zeros(1))
    held_out = [plain.rows.with_x(plain.fit.out_of_fold), fitted.within.predictions()]
    return replace(trained, uncorrected=uncorrected, before_and_after=held_out)


def _scorer(job: Job, latents: Rows) -> LabelScorer:
    """Gather the labelled rows' wide features: the reader's, Phase I's and the classes' names."""
    phase_1, parts = job.product("train_vae"), [job.rows("training"), job.rows("validation")]
    origin = torch.cat([part.origin for part in parts])
    features = [wide.take(np.arange(len(origin))) for wide in job.prepared("wide")]
    features += phase_1.residual_features(parts)
    directions, has_vae = job.prepared("class_directions"), not phase_1.representation.keeps_columns
    if directions is not None and has_vae and job.params.method == "cmbrl":
        matrix = torch.cat([part.x for part in parts]).numpy() @ directions
        features.append(WideFeatures(NAMES, None, matrix, basis=directions))
    return LabelScorer(features, origin, latents, job.params.seed)


def _baseline(job: Job, scores: LabelScores) -> dict[str, Predictor]:
    if not job.with_baseline:
        return {}
    device = resolve_device(job.params.device)
    # Its final fit would serve only to score the unseen domain.
    refit = job.params.predictor.refit and bool(job.rows("test"))
    params = replace(job.params.predictor, correction=False, refit=refit)
    training = scores.added_to(job.rows("training")).to(device)
    validation = scores.added_to(job.rows("validation")).clipped().to(device)
    learner, seed = NetworkLearner(params), job.params.seed
    fitted = fit_predictor(training, learner, params, seed, validation=validation)
    return {"validation": fitted.cross_validated, "test": fitted.predictor}
