"""Phase III as a whole.

1. Find the remedy for the nuisances and shortcuts, with quick fits.
2. Learn the label scores under the remedy's weights.
3. Tune the learner and prune its latents, on left-out domains if possible.
4. Cross-validate it, which gives the validation scores and the verdict.
5. Fit the final model.

Only the training rows choose anything. The validation rows join the last step alone.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

from cmbrl.learners.base import CrossValidated, Learner, cross_validate, refit
from cmbrl.learners.network import NetworkLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.assembly import assembled, with_remains, with_verdict
from cmbrl.predictor.blend.stacking import Stacking, Tuned
from cmbrl.predictor.held_out import HeldOut, LeftOutDomains
from cmbrl.predictor.predictor import Predictor
from cmbrl.predictor.pruning import smallest_harmless, whole_columns
from cmbrl.predictor.scores import LabelScorer, LabelScores
from cmbrl.shortcuts.attempts import Fitter, restoring
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.search import Removal, remove_shortcuts
from cmbrl.utils.folds import Folds
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

SEARCH_ROWS, TRIAL_ROWS, CROSS_VALIDATION_ROWS = 30_000, 50_000, 100_000
"""The most rows for steps 1, 3 and 4."""
ONE_DOMAIN = "This method compares domains, and there is only one, so it is ordinary training."
READS_BATCH = (
    "This method reads the unseen domain's inputs: each prediction depends on the other rows that "
    "are predicted with it. Predict one domain at a time, with many rows."
)


@dataclass(frozen=True)
class Fitted:
    predictor: Predictor
    cross_validated: Predictor
    """The average of the folds' models, which has seen no validation row."""
    scores: LabelScores
    """Both predictors read them."""
    within: HeldOut
    """From ordinary folds."""
    across: HeldOut
    """From folds of whole domains if there were any, and otherwise the same as `within`."""
    removal: Removal | None


def fit_predictor(
    latents: Rows,
    learner: Learner | Stacking,
    params: PredictorParams,
    seed: int,
    selections: list[list[int]] | None = None,
    validation: Rows | None = None,
    nuisances: list[Nuisance] | None = None,
    scorer: LabelScorer | None = None,
) -> Fitted:
    """Learn on the device of `latents`. Without `params.refit` the folds' models are the final one.

    `selections` are the sets of latents to choose from. The first is the blanket, and each holds
    the one before it.
    """
    scorer = scorer or LabelScorer([], latents.origin, latents, seed)
    rows, nuisances = scorer.rows, nuisances or []
    selections = selections or [list(range(latents.x.shape[1]))]
    selections = [whole_columns([*own, *scorer.useful], rows) for own in selections]
    if isinstance(learner, NetworkLearner):
        learner = _limited_by_all_latents(learner, rows, selections[0], seed)
    # The blend's ordinary folds choose nothing, so before a refit two will do.
    count = 2 if isinstance(learner, Stacking) and params.refit else params.folds

    removal = None
    if nuisances or (params.correction and len(rows.domains) > 1):
        fitter = _fitter(rows, learner, selections[-1], count, seed, scorer)
        removal = remove_shortcuts(fitter, nuisances, params)
    remedy = removal.remedy if removal else Remedy()

    scores = scorer.fit(remedy(rows))
    cleaned = remedy(rows, scores.added_to)

    domains = None
    if isinstance(learner, Stacking) or rows.hints.time_ordered:
        domains = LeftOutDomains.of(_trial_rows(rows, seed), remedy, scorer, params.folds, seed)
    selections = [sorted({*own} - {*remedy.dropped}) for own in selections]
    if isinstance(learner, Stacking):
        trial_domains = None if _is_alike_everywhere(removal, rows) else domains
        final_rows = len(rows) + len(validation or ())
        tuned = _tune_blend(learner, cleaned, trial_domains, selections, final_rows, seed)
    else:
        tuned = _prune(learner, cleaned, selections, removal, params.folds, seed)

    # Held-out rows keep their own weights, and the predictor does their projection.
    scored, tried = scores.added_to(rows), tuned.tried
    if tried is None or len(tried.out_of_fold) < len(rows):
        limit = CROSS_VALIDATION_ROWS if params.refit else len(rows)
        scored = scored.sample(limit, torch_generator(seed, "scored"))
        seen = cleaned.sample(limit, torch_generator(seed, "scored")).with_columns(tuned.reads)
        tried = cross_validate(tuned.learner, seen, Folds(scored, count, seed), seed)
    predictor = assembled(tuned.reads, tried, remedy, restoring(rows, cleaned))
    predictor = replace(predictor, notes=_notes(learner, tried, rows))
    predictor = with_verdict(predictor, removal, tried, scored, params.check_level)
    within = HeldOut.of(predictor, tried.ensemble.outputs, scored, tried.folds.fold, False)
    if removal is not None:
        predictor = with_remains(predictor, removal, nuisances, within.predictions(), cleaned, seed)
    across = _across_domains(predictor, tuned, domains, seed) if domains and tuned.reads else within

    final = predictor
    if params.refit:
        labelled = rows.joined(scorer.fit(rows).added_to(validation)) if validation else rows
        seen = remedy(labelled, scores.added_to).with_columns(tuned.reads)
        final = replace(predictor, ensemble=refit(tuned.learner, tried, seen, seed))
    return Fitted(final, predictor, scores, within, across, removal)


def _limited_by_all_latents(
    learner: NetworkLearner, rows: Rows, blanket: list[int], seed: int
) -> NetworkLearner:
    """Among many weak latents, allow no more steps than a network on all of them needs.

    The blanket was selected on the same rows, which makes its held-out loss optimistic.
    """
    if learner.objective or not rows.hints.many_weak_features or len(blanket) == rows.x.shape[1]:
        return learner
    return learner.fixed_at(learner.fit(rows, Folds(rows, learner.params.folds, seed), seed))


def _fitter(
    rows: Rows,
    learner: Learner | Stacking,
    reads: list[int],
    count: int,
    seed: int,
    scorer: LabelScorer,
) -> Fitter:
    """Set up the quick fits of the search, on every latent that the model may read."""
    rows = rows.sample(SEARCH_ROWS, torch_generator(seed, "search rows"))
    fit = learner.quick_fit if isinstance(learner, Stacking) else partial(cross_validate, learner)
    folds = Folds(rows, count, seed)
    return Fitter(rows, partial(fit, seed=seed), reads, folds, seed, scorer.with_scores)


def _trial_rows(rows: Rows, seed: int) -> Rows:
    return rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows"))


def _is_alike_everywhere(removal: Removal | None, rows: Rows) -> bool:
    """Whether a removal has left the domains so alike that tuning on them would only waste rows.

    Weights leave some domains few rows, and a marker shows that their base rates differ.
    """
    if removal is None or rows.hints.time_ordered:
        return False
    has_marker = any(finding.removed and finding.kind == "marker" for finding in removal.findings)
    return removal.remedy.reweights or has_marker


def _tune_blend(
    blend: Stacking,
    rows: Rows,
    domains: LeftOutDomains | None,
    selections: list[list[int]],
    final_rows: int,
    seed: int,
) -> Tuned:
    if domains is not None:
        return blend.tune(domains.rows, domains.folds, selections, final_rows, seed)
    rows = _trial_rows(rows, seed)
    folds = Folds(rows, 2 if len(rows) > TRIAL_ROWS / 2 else blend.params.folds, seed)
    return blend.tune(rows, folds, selections, final_rows, seed)


def _prune(
    learner: Learner,
    rows: Rows,
    selections: list[list[int]],
    removal: Removal | None,
    count: int,
    seed: int,
) -> Tuned:
    """Choose the smallest selection that costs the learner nothing, on `count` folds."""
    sample = _trial_rows(rows, seed)
    folds = Folds(sample, count, seed)

    @cache
    def fitted(*columns: int) -> CrossValidated:
        searched = removal.result if removal else None
        if searched and len(searched.rows) == len(rows) and searched.reads == list(columns):
            return searched.fit
        return cross_validate(learner, sample.with_columns(list(columns)), folds, seed)

    reads = smallest_harmless(selections, sample.to(CPU), lambda own: fitted(*own).out_of_fold)
    return Tuned(reads, learner, fitted(*reads) if len(sample) == len(rows) else None)


def _across_domains(
    predictor: Predictor, tuned: Tuned, domains: LeftOutDomains, seed: int
) -> HeldOut:
    """Predict the left-out domains, for the prediction intervals and the forecast."""
    models = tuned.left_out
    if models is None:
        rows = domains.rows.with_columns(tuned.reads)
        models = tuned.learner.fit(rows, domains.folds, seed).ensemble.outputs
    return domains.held_out(predictor, models)


def _notes(learner: Learner | Stacking, tried: CrossValidated, rows: Rows) -> list[str]:
    notes = []
    if learner.needs_domains and len(rows.domains) < 2:
        notes.append(ONE_DOMAIN)
    if tried.ensemble.reads_batch:
        notes.append(READS_BATCH)
    return notes
