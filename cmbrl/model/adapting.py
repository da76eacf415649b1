"""Adapt a model to the rows of a new domain. This sees that domain, and `fit` does not."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.repairs import Repair
from cmbrl.adaptation.step import MIN_LABELS, Outcome, PredictedRows, Step, try_step
from cmbrl.adaptation.storage import Adaptation, StepDecision
from cmbrl.adaptation.threshold import MIN_THRESHOLD_PEOPLE, Goal
from cmbrl.adaptation.validation import AdaptationValidation
from cmbrl.audit.faults import ABSENT
from cmbrl.audit.findings import TRAIN_AGAIN, AuditFinding, audit
from cmbrl.audit.new_rows import MAX_ROWS, NewRows
from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.model.calibrating import with_new_threshold
from cmbrl.model.trained import Model
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected, normal_scores
from cmbrl.utils.runtime import numpy_generator, one_thread


class _PlannedStep(NamedTuple):
    name: str
    step: Step | str
    """The step, or why it cannot be tried."""
    subject: str = ""
    """The columns that it is about, with which its reason begins."""
    gain: float | None = None
    trusted: bool = True
    finding: AuditFinding | None = None
    """The one that it would repair."""


@one_thread()
def adapt(
    model: Model,
    new: NewRows,
    y: Array | None = None,
    goal: Goal | None = None,
    *,
    weight: Array | None = None,
    hidden_at_random: bool = False,
) -> Model:
    """Return an adapted copy. `y` is encoded, with NaN where a row has no label.

    `hidden_at_random` says that those blanks are known to stand for no class. Without a `goal`, the
    threshold is set again for the one that training had. A row of `weight` zero is left out.
    """
    if model.adaptation and any(decision.taken for decision in model.adaptation.decisions):
        raise InputError(
            "This model is adapted already, and its steps rest on the rows that it saw then. "
            "Adapt the model that it came from, with all the rows and labels together."
        )
    for note in new.reading.warnings:
        warnings.warn(note, stacklevel=2)
    new, y, design = _usable_rows(new, y, weight)
    rows = _predicted(model, new, model.preprocessing.target.clipped(y), design)
    if not hidden_at_random:
        _refuse_unmarked_class(model, rows)
    sets_threshold = goal is not None and goal.name == "threshold"
    if model.adaptation_validation is None and not len(rows.y) and not sets_threshold:
        raise InputError(TRAIN_AGAIN.format("adapt it without labels"))

    validation = model.adaptation_validation or AdaptationValidation.without_training()
    decisions, taken, held_out = [], [], rows.labelled.output
    for planned in [*_planned_repairs(model, new), *_planned_steps(model, validation, new)]:
        if isinstance(planned.step, str):
            outcome = Outcome(None, False, planned.step)
        else:
            outcome = try_step(planned.step, rows, planned.trusted, validation.recalibration)
        reason = planned.subject + outcome.reason
        decisions.append(StepDecision(planned.name, outcome.taken, planned.gain, reason))
        if outcome.proposal and outcome.taken:
            step, _, _, cross_validated = outcome.proposal
            taken.append(step)
            rows = step(rows)
            held_out = rows.labelled.output if cross_validated is None else cross_validated
        if outcome.refuted and planned.finding:
            model = _with_confirmed(model, planned.finding, new)

    if model.conformal and rows.labelled_people >= MIN_LABELS:
        model = replace(model, conformal=model.conformal.recalibrated(rows.labelled, held_out))
    if goal is None and rows.design.people >= MIN_THRESHOLD_PEOPLE:
        goal = Goal.in_params(model.params.evaluation, model.preprocessing.target)
    yields = None
    if goal is not None:
        model, reason, yields = with_new_threshold(model, goal, rows, held_out)
        decisions.append(StepDecision("threshold", True, None, reason))

    repairs = [step for step in taken if isinstance(step, Repair)]
    steps = [step for step in taken if not isinstance(step, Repair)]
    labels = int((~np.isnan(y)).sum())
    model = replace(model, adaptation=Adaptation(len(y), labels, decisions, repairs, steps, yields))
    if absent := [field.name for field in model.needed_fields() if not new.has(field.columns)]:
        raise InputError(f"The model needs the column {absent[0]!r}, which the table lacks.")
    return model


def unchanged(model: Model) -> str:
    """Say that no step was taken."""
    if model.conformal and model.conformal.labels:
        return "Nothing was changed, but the labels calibrated the intervals or sets."
    return "Nothing was changed."


def _usable_rows(
    new: NewRows, y: Array | None, weight: Array | None
) -> tuple[NewRows, Array, Design]:
    """Leave out the rows that could not be read, and those of weight zero."""
    y = np.full(len(new.x), np.nan) if y is None else y
    weight = np.ones(len(y)) if weight is None else weight
    kept = np.intersect1d(weight.nonzero()[0], new.readable)
    if not len(kept):
        raise InputError("No row that can be read has a weight above zero.")
    if len(kept) < len(y):
        new = new.take(kept)
    return new, y[kept], Design.of(len(kept), new.person, weight[kept])


def _predicted(model: Model, new: NewRows, y: Array, design: Design) -> PredictedRows:
    """Predict the labelled rows, and after them a sample of the unlabelled ones."""
    labelled = numpy_generator(0, "labels").permutation(np.flatnonzero(~np.isnan(y)))[:MAX_ROWS]
    order = np.concatenate([labelled, new.rows[np.isnan(y[new.rows])]])
    labels = y[labelled].astype(float if model.preprocessing.target.classes is None else int)
    return replace(model.predicted_rows(new.x[order], new.device), y=labels, sampling=design[order])


def _refuse_unmarked_class(model: Model, rows: PredictedRows) -> None:
    """Refuse labels whose blanks seem to stand for a class, as in a column of "yes" and blanks.

    That is so if all labels are the same, or if a class that no row is labelled with is far more
    likely among the blanks.
    """
    target, count = model.preprocessing.target, len(rows.y)
    if count in (0, len(rows.z)):
        return
    advice = "If so, fill it in. If they are unknown, adapt to the labelled rows alone."
    if not np.ptp(rows.y):
        raise InputError(
            f"All {count:,} labels are the same and the other rows are blank, so a blank may "
            f"stand for another value. {advice}"
        )
    absent = np.setdiff1d(np.arange(target.classes or 0), rows.y)
    if not len(absent):
        return
    scores = normal_scores(expected(rows.output)[:, absent].sum(1))
    means, variance = [], 0.0
    for part in (slice(count), slice(count, None)):
        counts = rows.design[part].counts(scores[part, None])
        means.append(np.average(scores[part], weights=counts))
        variance += 1 / counts.sum()
    if means[1] - means[0] > 4 * variance**0.5:
        raise InputError(
            f"No row is labelled {listing(target.label_array()[absent])}, and the blank rows "
            f"look like that, so a blank may stand for it. {advice}"
        )


def _planned_repairs(model: Model, new: NewRows) -> Iterator[_PlannedStep]:
    if model.expectations is None:
        return
    for finding in audit(model, new, severe_only=True):
        if finding.field and (len(new.rows) >= MIN_LABELS or finding.fault.problem == ABSENT):
            repair = Repair.of(finding, new) or "Those cells are read as missing, as before."
            subject = f"{finding.column!r}, {finding.fault.problem}. "
            yield _PlannedStep(Repair.name, repair, subject, finding=finding)


def _planned_steps(
    model: Model, validation: AdaptationValidation, new: NewRows
) -> Iterator[_PlannedStep]:
    for validated in validation.steps:
        step = validated.step
        planned = _PlannedStep(step.name, step, "", validated.gain, validated.trusted)
        if not isinstance(step, Relearning):
            yield planned
            continue
        findings = [own for own in model.predictor.findings if step.shortcut.covers(own)]
        names = ", ".join(repr(model.name_of(finding)) for finding in findings)
        if model.representation.keeps_columns and not new.has(step.shortcut.latents):
            reason = f"The table lacks columns that it needs. Add them to relearn {names}."
            yield planned._replace(step=reason)
        else:
            kept = not all(finding.removed for finding in findings)
            yield planned._replace(step=replace(step, kept=kept), subject=f"{names}. ")


def _with_confirmed(model: Model, finding: AuditFinding, new: NewRows) -> Model:
    """Stop warning of a finding that the labels showed to be a real difference."""
    assert model.expectations is not None
    assert finding.field is not None
    confirmed = model.expectations.confirming(finding.field, finding.fault.problem, new.sample)
    return replace(model, expectations=confirmed)
