"""Phase III as a whole: search for shortcuts with quick fits, tune, and fit the final model once.

Only the training rows choose anything. The models of their folds give the validation scores, and
the validation rows then join the final fit.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from cmbrl.learners.cross_validation import CrossValidated, cross_validate, refit
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.protocol import Ensemble, Learner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.blend.trial import Stacking, Tuned
from cmbrl.predictor.held_out import HeldOut, refitted_by_domain
from cmbrl.predictor.predictor import Predictor
from cmbrl.predictor.pruning import whole_columns
from cmbrl.shortcuts.attempts import Fitter
from cmbrl.shortcuts.check import compare_slopes
from cmbrl.shortcuts.expert import intercept_after_offset
from cmbrl.shortcuts.search import NO_OFFSET, Search, search_shortcuts
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

SEARCH_ROWS, CROSS_VALIDATION_ROWS = 30_000, 100_000
"""A table is searched, and before a refit cross-validated, on this many rows at most."""
ONE_DOMAIN = "This method compares domains, and there is only one, so it is ordinary training."
READS_BATCH = (
    "This method reads the unseen domain's inputs: each prediction depends on the other rows that "
    "are predicted with it. Predict one domain at a time, with many rows."
)


class Fitted(NamedTuple):
    predictor: Predictor
    within: HeldOut
    across: HeldOut
    """By domain if the learner left training domains out, and otherwise the same as `within`."""
    cross_validated: Predictor
    """The average of the folds' models, which has seen no validation row."""


def fit_predictor(
    rows: Rows,
    learner: Learner | Stacking,
    params: PredictorParams,
    seed: int,
    selections: list[list[int]] | None = None,
    validation: Rows | None = None,
    without_domain: Sequence[Rows] = (),
) -> Fitted:
    """Learn on the device of the rows, from one of the `selections` of latents or from all.

    Each selection holds the one before it, and the first is the blanket. Without `params.refit`
    the folds' models are the final one, and there must be no `validation` rows.
    `without_domain` holds the rows as read without each of `domain_folds`, if that changes them.
    """
    selections = [whole_columns(own, rows) for own in selections or [[*range(rows.x.shape[1])]]]
    # The blend's folds choose nothing, and before a refit they only score.
    count = 2 if isinstance(learner, Stacking) and params.refit else params.folds
    if isinstance(learner, NetworkLearner):
        learner = _limited_by_all_latents(learner, rows, selections[0], seed)

    search = None
    if params.correction and len(rows.domains) > 1:
        search = search_shortcuts(_fitter(rows, learner, selections, count, seed), params)
        selections = [sorted({*own} - {*search.result.dropped}) for own in selections]
        selections = selections if search.expert is None else [search.result.reads]
    cleaned = _cleaned(rows, search)

    if isinstance(learner, Stacking):
        final_rows, steady = len(rows) + len(validation or ()), bool(search and search.expert)
        tuned = learner.tune(cleaned, selections, seed, final_rows, steady)
    else:
        is_same = search is not None and len(search.result.fit.out_of_fold) == len(rows)
        tuned = Tuned(selections[0], learner, search.result.fit if search and is_same else None)
    tried, scored = tuned.tried, rows
    if tried is None:
        limit = CROSS_VALIDATION_ROWS if params.refit else len(rows)
        scored, seen = (r.sample(limit, torch_generator(seed, "scored")) for r in (rows, cleaned))
        seen = seen.with_columns(tuned.reads)
        tried = cross_validate(tuned.learner, seen, Folds(scored, count, seed), seed)

    predictor = _predictor(tuned.reads, tried, search, rows)
    predictor = replace(predictor, **_verdict(search, tried, scored, params, tuned.reads))
    notes = [ONE_DOMAIN] * (learner.needs_domains and len(rows.domains) < 2)
    notes += [READS_BATCH] * tried.ensemble.reads_batch
    notes += [NO_OFFSET.format(learner.name)] * bool(search and search.needs_offset)
    final = predictor = replace(predictor, notes=notes)
    if params.refit:
        labelled = cleaned.with_columns(tuned.reads)
        if validation:
            labelled = labelled.joined(_cleaned(validation, search, True).with_columns(tuned.reads))
        final = replace(predictor, ensemble=refit(tuned.learner, tried, labelled, seed))
    within = HeldOut.within_domains(predictor, scored, tried.folds.fold)
    across = tuned.left_out and HeldOut.across_domains(predictor, rows, tuned.left_out)
    if across and without_domain:

        def fit(own: Rows) -> Ensemble:
            return refit(
                tuned.learner, tried, _cleaned(own, search).with_columns(tuned.reads), seed
            )

        across = HeldOut.across_domains(predictor, *refitted_by_domain(fit, without_domain, seed))
    return Fitted(final, within, across or within, predictor)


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
    rows: Rows, learner: Learner | Stacking, selections: list[list[int]], count: int, seed: int
) -> Fitter:
    """The blend is searched by a quicker one on every latent, and any other learner as it is."""
    if rows.hints.removable:
        rows = rows.sample(SEARCH_ROWS, torch_generator(seed, "search rows"))
    common = selections[-1], Folds(rows, count, seed), seed, learner.takes_offset
    if isinstance(learner, Stacking):
        return Fitter(rows, partial(learner.quick_fit, seed=seed), selections[-1], *common, True)
    return Fitter(rows, partial(cross_validate, learner, seed=seed), selections[0], *common, False)


def _cleaned(rows: Rows, search: Search | None, new: bool = False) -> Rows:
    """Take a direction out of the rows, or put them beside the model of the shortcut."""
    if search and search.result.projection:
        return rows.with_x(search.result.projection(rows.x))
    if search and search.expert:
        beside = search.expert.beside(rows.with_columns(search.result.reads), new=new)
        return replace(beside, x=rows.x, hints=rows.hints)
    return rows


def _predictor(
    reads: list[int], tried: CrossValidated, search: Search | None, rows: Rows
) -> Predictor:
    """Number the latents by their positions among those that are read or taken out."""
    dropped, projection = (
        (search.result.dropped, search.result.projection) if search else ([], None)
    )
    blanket = sorted({*reads, *dropped, *(projection.columns if projection else [])})
    position = {latent: i for i, latent in enumerate(blanket)}
    left_out, curves = [position[i] for i in dropped], {"plain": tried.curve}
    axes = torch.zeros(len(blanket), len(left_out))
    axes[left_out, range(len(left_out))] = 1
    if projection:
        axes = projection.axes[blanket]
    elif search and search.axes is not None:
        axes = search.axes[blanket]
    if search and search.result is not search.plain:
        curves = {"plain": search.plain.fit.curve, "corrected": tried.curve}
    return Predictor(
        tried.ensemble,
        [position[i] for i in reads],
        axes,
        intercept_after_offset(rows) if search and search.expert else torch.zeros(1),
        curves,
        left_out=left_out,
        blanket=blanket,
        moves=projection.moves[:, blanket].contiguous() if projection else None,
    )


def _verdict(
    search: Search | None,
    tried: CrossValidated,
    rows: Rows,
    params: PredictorParams,
    reads: list[int],
) -> dict[str, Any]:
    """Give the predictor's fields that say what the check and the search found."""
    before = search.plain.outcome.check if search else compare_slopes(tried.out_of_fold, rows)
    if before is None:
        return {}
    p_value = search.p_value if search and search.p_value is not None else before.p_value
    status = "invariant" if p_value >= params.check_level else "differs"
    findings = search.findings if search else []
    return {
        "status": "corrected" if search and search.result is not search.plain else status,
        "p_value": p_value,
        "before": before,
        "after": search and search.after,
        "findings": [found for found in findings if found.removed or {*found.latents} & {*reads}],
        "untested": [name for name in rows.domains if name not in before.slopes],
    }
