"""Phase III as a whole, in the five steps of `fit_predictor`.

Only the training rows choose anything. The validation rows join the last step alone.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from cmbrl.learners.base import (
    CrossValidated,
    Learner,
    cross_validate,
    out_of_fold,
    refit,
    squared_error,
)
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.blend import BlendLearner
from cmbrl.predictor.predictor import Predictor, Status
from cmbrl.predictor.scores import NAMES, LabelScorer, LabelScores
from cmbrl.predictor.tuning import Stacking, prune, trial_sample
from cmbrl.shortcuts.reliance import fit_erasure, measure_reliance
from cmbrl.shortcuts.remedy import Fitter, Remedy, restoring
from cmbrl.shortcuts.search import Removal, remove_shortcuts
from cmbrl.shortcuts.slopes import compare_slopes
from cmbrl.utils.folds import DomainFolds, Folds, domain_folds
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

SEARCH_ROWS, CROSS_VALIDATION_ROWS = 30_000, 100_000
"""The most rows for steps 1 and 4."""
NAMES_TOLERANCE = 0.1
"""The classes' names alone may leave this much more of the label's variance than all latents."""
ONE_DOMAIN = "This method compares domains, and there is only one, so it is ordinary training."
READS_BATCH = (
    "This method reads the unseen domain's inputs: each prediction depends on the other rows that "
    "are predicted with it. Predict one domain at a time, with many rows."
)


@dataclass(frozen=True)
class HeldOut:
    """Training rows, each with the outputs of a model that did not train on it."""

    rows: Rows
    """With their own weights, and all the latents as x."""
    outputs: Tensor
    by_domain: bool
    """Whether a row's model saw nothing of its domain. Otherwise it saw the domain's other rows."""

    def predictions(self) -> Rows:
        """Give the rows with their outputs as x."""
        return self.rows.with_x(self.outputs)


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
    selections = [_whole_columns({*own, *scorer.useful}, rows) for own in selections]
    if isinstance(learner, NetworkLearner):
        learner = _limited_by_all_latents(learner, rows, selections[0], seed)
    # The blend's ordinary folds choose nothing, so before a refit two will do.
    count = 2 if isinstance(learner, Stacking) and params.refit else params.folds

    # 1. Find the remedy for the nuisances and shortcuts, with quick fits.
    removal = None
    if nuisances or (params.correction and len(rows.domains) > 1):
        fitter = _fitter(learner, scorer, selections[-1], count, seed)
        removal = remove_shortcuts(fitter, nuisances, params)
    remedy = removal.remedy if removal else Remedy()
    selections = [sorted({*own} - {*remedy.dropped}) for own in selections]

    # 2. Learn the label scores under the remedy's weights.
    scores = scorer.fit(remedy(rows))
    cleaned = remedy(rows, scores.added_to)

    # 3. Tune the learner and prune its latents, on left-out domains if possible.
    domains, final_rows = None, len(rows) + len(validation or ())
    if isinstance(learner, Stacking) or rows.hints.time_ordered:
        domains = leave_domains_out(trial_sample(rows, seed), remedy, scorer, params.folds, seed)
    if not isinstance(learner, Stacking):
        searched = removal.result if removal else None
        tuned = prune(learner, cleaned, selections, searched, params.folds, seed)
    elif domains is None or _is_alike_everywhere(removal, rows):
        tuned = learner.tune(cleaned, None, selections, final_rows, seed)
    else:
        tuned = learner.tune(domains.rows, domains.folds, selections, final_rows, seed)
    reads, learner, tried, left_out = tuned
    names = [reads.index(column) for column in scorer.of_names if column in reads]
    if names and isinstance(learner, BlendLearner) and _suffice(names, cleaned, reads, seed):
        learner, tried, left_out = learner.averaged_with_linear(NAMES, names), None, None

    # 4. Cross-validate it, which gives the validation scores and the verdict.
    scored, intercept = scores.added_to(rows), restoring(rows, cleaned)
    if tried is None or len(tried.out_of_fold) < len(rows):
        limit = CROSS_VALIDATION_ROWS if params.refit else len(rows)
        scored = scored.sample(limit, torch_generator(seed, "scored"))
        seen = cleaned.sample(limit, torch_generator(seed, "scored")).with_columns(reads)
        tried = cross_validate(learner, seen, Folds(scored, count, seed), seed)
    within = across = HeldOut(scored.to(CPU), tried.out_of_fold + intercept, by_domain=False)
    if domains and reads:  # For the prediction intervals and the forecast.
        if left_out is None:
            seen = domains.rows.with_columns(reads)
            ensemble = learner.fit(seen, domains.folds, seed).ensemble
            left_out = out_of_fold(ensemble, seen, domains.folds)
        across = HeldOut(domains.scored.to(CPU), left_out + intercept, by_domain=True)

    predictor = Predictor.of(tried, reads, remedy, intercept)
    if learner.needs_domains and len(rows.domains) < 2:
        predictor.notes.append(ONE_DOMAIN)
    if tried.ensemble.reads_batch:
        predictor.notes.append(READS_BATCH)
    predictor = _with_verdict(predictor, removal, tried, scored, params.check_level)
    held_out = within.predictions()
    if removal is not None:
        predictor = _with_findings(predictor, removal, nuisances, held_out)
    if remedy.reweights:
        erasure = fit_erasure(remedy, nuisances, held_out, cleaned, predictor.blanket, seed)
        predictor = replace(predictor, erasure=erasure)

    # 5. Fit the final model.
    final = predictor
    if params.refit:
        labelled = rows.joined(scorer.fit(rows).added_to(validation)) if validation else rows
        seen = remedy(labelled, scores.added_to).with_columns(reads)
        final = replace(predictor, ensemble=refit(learner, tried, seen, seed))
    return Fitted(final, predictor, scores, within, across, removal)


def _whole_columns(latents: set[int], rows: Rows) -> list[int]:
    """Add the rest of each of the user's columns, so that no two of its categories look alike."""
    return sorted(i for source in rows.by_source() if latents.intersection(source) for i in source)


def _suffice(names: list[int], rows: Rows, reads: list[int], seed: int) -> bool:
    """Whether the scores of the classes' names alone predict nearly as well as all that is read.

    They then get half of the blend, as in WiSE-FT (Wortsman et al. 2022). The names were not learnt
    from these rows and hold none of their shortcuts, which no held-out error could reward.
    """
    rows = trial_sample(rows, seed).with_columns(reads)
    folds = Folds(rows, 2, seed)
    of_names, of_all, of_none = (
        squared_error(cross_validate(LinearLearner(), own, folds, seed).out_of_fold, rows.to(CPU))
        for own in (rows.with_columns(names), rows, rows.with_columns([]))
    )
    return of_names - of_all <= NAMES_TOLERANCE * of_none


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
    learner: Learner | Stacking, scorer: LabelScorer, reads: list[int], count: int, seed: int
) -> Fitter:
    """Set up the quick fits of the search, on every latent that the model may read."""
    rows = scorer.rows.sample(SEARCH_ROWS, torch_generator(seed, "search rows"))
    fit = learner.quick_fit if isinstance(learner, Stacking) else partial(cross_validate, learner)
    return Fitter(rows, fit, reads, Folds(rows, count, seed), seed, scorer.with_scores)


class LeftOutDomains(NamedTuple):
    """Folds of whole domains. Each has label scores that were learnt without its domains."""

    rows: Rows
    """As a learner must see them."""
    folds: DomainFolds
    scored: Rows
    """The rows that a fold leaves out, with their own weights and without a projection."""


def leave_domains_out(
    rows: Rows, remedy: Remedy, scorer: LabelScorer, count: int, seed: int
) -> LeftOutDomains | None:
    """Make at most `count` folds. None if no domain can be left out."""
    if (folds := domain_folds(rows, count, seed)) is None:
        return None
    seen, folds = scorer.in_folds(replace(rows, weight=remedy(rows).weight), folds)
    scored = rows.take(folds.scored).with_x(seen.x[folds.scored])
    return LeftOutDomains(remedy.projected(seen), folds, scored)


def _is_alike_everywhere(removal: Removal | None, rows: Rows) -> bool:
    """Whether a removal has left the domains so alike that tuning on them would only waste rows.

    Weights leave some domains few rows, and a marker shows that their base rates differ.
    """
    if removal is None or rows.hints.time_ordered:
        return False
    has_marker = any(finding.removed and finding.kind == "marker" for finding in removal.findings)
    return removal.remedy.reweights or has_marker


def _with_verdict(
    predictor: Predictor, removal: Removal | None, tried: CrossValidated, rows: Rows, level: float
) -> Predictor:
    """Add what the check and the search found. `tried` holds the held-out outputs of `rows`."""
    p_value, after = 1.0, None
    if removal and removal.p_value is not None:  # The check is then of the search's first fit.
        tried, rows, p_value = removal.start.fit, removal.start.rows, removal.p_value
    if (before := compare_slopes(tried.out_of_fold, rows)) is None:
        return predictor
    p_value = min(before.p_value, p_value)
    status: Status = "invariant" if p_value >= level else "differs"
    if removal and removal.result is not removal.start:
        status = "corrected"
        after = compare_slopes(removal.result.fit.out_of_fold, removal.result.rows)
    untested = [name for name in rows.domains if name not in before.slopes]
    return replace(
        predictor, status=status, p_value=p_value, before=before, after=after, untested=untested
    )


def _with_findings(
    predictor: Predictor, removal: Removal, nuisances: list[Nuisance], held_out: Rows
) -> Predictor:
    """Add the findings, except kept suspects that the model does not read, and both curves.

    `held_out` has the held-out outputs as x, which show what is left of each nuisance.
    """
    plain, named = removal.plain, {nuisance.name: nuisance for nuisance in nuisances}
    reads, findings, reliance = {predictor.blanket[i] for i in predictor.reads}, [], {}
    for finding in removal.findings:
        if name := finding.name:
            before = plain.rows.with_x(plain.outputs)
            finding, reliance[name] = measure_reliance(finding, named[name], before, held_out)
        if finding.removed or name or reads.intersection(finding.latents):
            findings.append(finding)
    curves = predictor.curves
    if removal.result is not plain:
        curves = {"plain": plain.fit.curve, "corrected": curves["plain"]}
    return replace(predictor, findings=findings, reliance=reliance, curves=curves)
