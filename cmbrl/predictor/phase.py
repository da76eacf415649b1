"""Phase III as a whole: fit, check, and take out a shortcut if that cures the difference."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cmbrl.learners.protocol import Learner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.held_out import HeldOut
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.correction import correct_by_offset, intercept_after_offset
from cmbrl.shortcuts.findings import Finding, spelt_cost
from cmbrl.shortcuts.removal import remove_shortcuts
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

SEARCH_ROWS = 30_000
"""A table's columns are searched on this many rows. The final fit then has them all."""
READS_BATCH = (
    "This method reads the unseen domain's inputs: each prediction depends on the other rows that "
    "are predicted with it. Predict one domain at a time, with many rows."
)


class Fitted(NamedTuple):
    predictor: Predictor
    within: HeldOut
    across: HeldOut
    """By domain if the learner left training domains out, and otherwise the same as `within`."""


def fit_predictor(
    rows: Rows,
    learner: Learner,
    params: PredictorParams,
    seed: int,
    selections: list[list[int]] | None = None,
) -> Fitted:
    """Learn on the device of the rows, from one of the `selections` of latents or from all."""
    selections = selections or [list(range(rows.x.shape[1]))]

    def fitter_of(part: Rows) -> Fitter:
        return Fitter(part, learner, selections, Folds(part, params.folds, seed), seed)

    by_column = params.correction and rows.hints.removable and len(rows.domains) > 1
    sample = rows.sample(SEARCH_ROWS, torch_generator(seed, "search rows")) if by_column else rows
    fitter = fitter_of(sample)
    plain = fitter.attempt([])
    before, result = plain.outcome.check, plain
    verdict: dict[str, Any] = {}
    if before is not None:
        p_value, after, findings = before.p_value, None, []
        if by_column:
            removal = remove_shortcuts(plain, fitter, params)
            result, findings = removal.result, removal.findings
            p_value = min(p_value, removal.p_value)
            after = removal.refused if result is plain else result
        status = "invariant" if p_value >= params.check_level else "differs"
        verdict = {
            "status": status if result is plain else "corrected",
            "p_value": p_value,
            "before": before,
            "after": after and after.outcome.check,
            "findings": findings,
            "untested": [name for name in rows.domains if name not in before.slopes],
        }
    curves = {"plain": plain.fit.curve} | (
        {} if result is plain else {"corrected": result.fit.curve}
    )
    if sample is not rows:
        fitter = fitter_of(rows)
        result = fitter.attempt(result.dropped, result.projection)
    predictor = replace(_predictor(result), curves=curves, **verdict)
    if learner.needs_domains and len(rows.domains) < 2:
        note = "This method compares domains, and there is only one, so it is ordinary training."
        predictor = replace(predictor, notes=[note])
    if predictor.ensemble.reads_batch:
        predictor = replace(predictor, notes=[*predictor.notes, READS_BATCH])
    if params.correction and not by_column and predictor.status == "differs":
        predictor = _with_offset(predictor, plain, fitter, params)
    within = HeldOut.within_domains(predictor, rows, fitter.folds)
    same_fit = predictor.ensemble is result.fit.ensemble
    across = HeldOut.across_domains(predictor, rows, result.fit) if same_fit else None
    return Fitted(predictor, within, across or within)


def _predictor(attempt: Attempt) -> Predictor:
    """Number the latents by their positions among those that the attempt has to do with."""
    projection = attempt.projection
    blanket = sorted(
        {*attempt.reads, *attempt.dropped, *(projection.columns if projection else [])}
    )
    reads, left_out = (
        [blanket.index(i) for i in part] for part in (attempt.reads, attempt.dropped)
    )
    return Predictor(
        attempt.fit.ensemble,
        reads,
        projection.axes[blanket] if projection else torch.eye(len(blanket))[:, left_out],
        torch.zeros(1),
        {},
        left_out=left_out,
        blanket=blanket,
        moves=projection.moves[:, blanket] if projection else None,
    )


def _with_offset(
    predictor: Predictor, plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Predictor:
    """Try the correction by an offset, and keep it if it is a cure."""
    correction = correct_by_offset(plain, fitter, params)
    if not correction.axes.shape[1]:
        return predictor
    evidence = "The label moves the latents along it by more in some domains than in others."
    kept = Finding("direction", plain.reads, predictor.p_value, False, evidence)
    predictor, tried = replace(predictor, axes=correction.axes[plain.reads]), correction.attempt
    if tried is None:
        note = (
            "Something shifts between the domains that no column can be removed for. Correcting "
            f"it needs an offset, which the learner {fitter.learner.name} cannot take. "
            "The built-in learners can."
        )
        return replace(
            predictor,
            notes=[note],
            findings=[
                replace(
                    kept, evidence=f"{evidence} It was kept, since the learner takes no offset."
                )
            ],
        )
    curves = {**predictor.curves, "corrected": tried.fit.curve}
    predictor = replace(predictor, curves=curves, after=tried.outcome.check)
    if not correction.cures:
        evidence += " It was kept, since ignoring it was not shown to make the domains agree."
        return replace(predictor, findings=[replace(kept, evidence=evidence)])
    cost = tried.outcome.error / max(plain.outcome.error, 1e-12) - 1
    evidence += f" With it ignored, the domains agree, and {spelt_cost(cost)}."
    return replace(
        predictor,
        ensemble=tried.fit.ensemble,
        blanket=tried.reads,
        reads=list(range(len(tried.reads))),
        axes=correction.axes[tried.reads],
        intercept=intercept_after_offset(fitter.rows),
        status="corrected",
        findings=[replace(kept, latents=tried.reads, removed=True, evidence=evidence, cost=cost)],
    )
