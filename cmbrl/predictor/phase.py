"""Phase III as a whole: search for shortcuts with quick fits, tune, and fit the final model once.

Only the training rows choose anything. The models of their folds give the validation scores, and
the validation rows then join the final fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from cmbrl.latent.representation import Representation
from cmbrl.learners.cross_validation import cross_validate, refit
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.protocol import Ensemble, Learner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.assembly import assembled, with_remains, with_verdict
from cmbrl.predictor.blend.trial import Stacking
from cmbrl.predictor.held_out import HeldOut, refitted_by_domain
from cmbrl.predictor.predictor import Predictor
from cmbrl.predictor.pruning import whole_columns
from cmbrl.predictor.tuning import tune
from cmbrl.shortcuts.attempts import Fitter, restoring
from cmbrl.shortcuts.remedy import Remedy, Rescore
from cmbrl.shortcuts.removal import Removal, remove_shortcuts
from cmbrl.utils.folds import Folds
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

SEARCH_ROWS, CROSS_VALIDATION_ROWS = 30_000, 100_000
"""Shortcuts are sought, and before a refit the learner is cross-validated, on so many rows."""
ONE_DOMAIN = "This method compares domains, and there is only one, so it is ordinary training."
READS_BATCH = (
    "This method reads the unseen domain's inputs: each prediction depends on the other rows that "
    "are predicted with it. Predict one domain at a time, with many rows."
)


@dataclass(frozen=True)
class Context:
    """What Phase III may be given beside the training rows."""

    selections: list[list[int]] | None = None
    """Sets of latents to choose from. The first is the blanket, and each holds the one before."""
    validation: Rows | None = None
    """They join the final fit. Without `params.refit` there must be none."""
    without_domain: Sequence[Rows] = ()
    """The rows as read without each of `domain_folds`, if that changes them."""
    nuisances: list[Nuisance] = field(default_factory=list)
    before: Rows | None = None
    """The rows as read with no regard to the nuisances, if that changes them."""
    rescore: Rescore | None = None


class Fitted(NamedTuple):
    predictor: Predictor
    within: HeldOut
    across: HeldOut
    """By domain if the learner left training domains out, and otherwise the same as `within`."""
    cross_validated: Predictor
    """The average of the folds' models, which has seen no validation row."""
    representation: Representation | None = None
    """It takes the place of Phase I's, if a removal changed the latents that read the labels."""
    before: tuple[Predictor, Rows] | None = None
    """A quick fit that leans on the nuisances, and the rows with its held-out outputs as x."""


def fit_predictor(
    rows: Rows,
    learner: Learner | Stacking,
    params: PredictorParams,
    seed: int,
    context: Context | None = None,
) -> Fitted:
    """Learn on the rows' device. Without `params.refit` the folds' models are the final one."""
    context = context or Context()
    given = context.selections or [[*range(rows.x.shape[1])]]
    selections = [whole_columns(own, rows) for own in given]
    # The blend's folds choose nothing, and before a refit they only score.
    count = 2 if isinstance(learner, Stacking) and params.refit else params.folds
    if isinstance(learner, NetworkLearner):
        learner = _limited_by_all_latents(learner, rows, selections[0], seed)

    removal = None
    if context.nuisances or (params.correction and len(rows.domains) > 1):
        fitter = _fitter(rows, learner, selections, count, seed, context.rescore)
        removal = remove_shortcuts(fitter, context.nuisances, params, context.before)
    remedy = removal.remedy if removal else Remedy()
    cleaned = remedy(rows)
    final_rows = len(rows) + len(context.validation or ())
    tuned = tune(cleaned, learner, selections, removal, final_rows, params.folds, seed)

    # Held-out rows are scored by their own weights, and the predictor does the projecting.
    training, rows = rows, remedy.rescoring(rows) if remedy.rescoring else rows
    tried, scored = tuned.tried, rows
    if tried is None:
        limit = CROSS_VALIDATION_ROWS if params.refit else len(rows)
        scored, seen = (r.sample(limit, torch_generator(seed, "scored")) for r in (rows, cleaned))
        seen = seen.with_columns(tuned.reads)
        tried = cross_validate(tuned.learner, seen, Folds(scored, count, seed), seed)

    predictor = assembled(tuned.reads, tried, remedy, restoring(rows, cleaned))
    notes = [ONE_DOMAIN] * (learner.needs_domains and len(rows.domains) < 2)
    notes += [READS_BATCH] * tried.ensemble.reads_batch
    predictor = with_verdict(predictor, removal, tried, scored, params.check_level)
    within = HeldOut.within_domains(predictor, scored, tried.folds.fold)
    if removal is not None:
        held_out = within.rows.with_x(within.outputs)
        predictor = with_remains(predictor, removal, context.nuisances, held_out, cleaned, seed)
    final = predictor = replace(predictor, notes=notes)

    def fit(own: Rows) -> Ensemble:
        return refit(tuned.learner, tried, remedy(own).with_columns(tuned.reads), seed)

    if params.refit:
        labelled = training.joined(context.validation) if context.validation else training
        final = replace(predictor, ensemble=fit(labelled))
    across = tuned.left_out and HeldOut.across_domains(predictor, rows, tuned.left_out)
    if across and context.without_domain and not remedy.rescoring:
        reread = refitted_by_domain(fit, context.without_domain, seed)
        across = HeldOut.across_domains(predictor, *reread)
    representation = remedy.rescoring.representation if remedy.rescoring else None
    before = _before(removal) if removal and context.nuisances else None
    return Fitted(final, within, across or within, predictor, representation, before)


def _before(removal: Removal) -> tuple[Predictor, Rows]:
    plain = removal.plain
    return assembled(plain.reads, plain.fit, Remedy()), plain.rows.with_x(plain.fit.out_of_fold)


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
    selections: list[list[int]],
    count: int,
    seed: int,
    rescore: Rescore | None,
) -> Fitter:
    """Search on every latent that the model may read. A quicker blend stands in for the blend."""
    rows = rows.sample(SEARCH_ROWS, torch_generator(seed, "search rows"))
    fit = learner.quick_fit if isinstance(learner, Stacking) else partial(cross_validate, learner)
    reads, folds = selections[-1], Folds(rows, count, seed)
    return Fitter(rows, partial(fit, seed=seed), reads, reads, folds, seed, rescore)
