"""Adapt a model to the rows of a new domain. This sees that domain, and `fit` does not."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.step import MIN_LABELS, PredictedRows, is_taken, log_likelihood_ratio
from cmbrl.adaptation.storage import Adaptation, Repair, StepDecision
from cmbrl.adaptation.threshold import MIN_THRESHOLD_PEOPLE, Goal, choose_threshold, describe_yields
from cmbrl.adaptation.validation import WITHOUT_TRAINING, ValidatedStep
from cmbrl.audit.faults import ABSENT, CODE, EMPTY
from cmbrl.audit.findings import TRAIN_AGAIN, AuditFinding, audit
from cmbrl.audit.new_rows import MAX_ROWS, NewRows
from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.model.trained import Model
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import expected, normal_scores
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import numpy_generator, one_thread

UNTRUSTED = "It did not reliably help on the training domains."
UNDECIDED = (
    "Without labels a real difference cannot be told from a fault, so it is read as it is. If it "
    "is a fault, mend the column or empty it. Labels would decide it too."
)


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
    y = np.full(len(new.x), np.nan) if y is None else y
    weight = np.ones(len(y)) if weight is None else weight
    kept = np.intersect1d(weight.nonzero()[0], new.readable)
    if not len(kept):
        raise InputError("No row that can be read has a weight above zero.")
    adapter = _Adapter(model, new if len(kept) == len(y) else new.take(kept), y[kept], weight[kept])
    if not hidden_at_random:
        _refuse_unmarked_class(model, adapter.rows)
    sets_threshold = goal is not None and goal.name == "threshold"
    if model.adaptation_validation is None and not len(adapter.rows.y) and not sets_threshold:
        raise InputError(TRAIN_AGAIN.format("adapt it without labels"))

    for finding in audit(model, adapter.new, severe_only=True) if model.expectations else []:
        if finding.field and (len(kept) >= MIN_LABELS or finding.fault.problem == ABSENT):
            adapter.try_repair(finding, finding.field)
    for validated in model.adaptation_validation or WITHOUT_TRAINING:
        adapter.try_step(validated)
    model = adapter.calibrated(goal)
    if absent := [field.name for field in model.needed_fields() if not new.has(field.columns)]:
        raise InputError(f"The model needs the column {absent[0]!r}, which the table lacks.")
    return model


def unchanged(model: Model) -> str:
    """Say that no step was taken."""
    if model.conformal and model.conformal.labels:
        return "Nothing was changed, but the labels calibrated the intervals or sets."
    return "Nothing was changed."


def warnings_about(model: Model) -> list[str]:
    """Say why an adapted model has not changed, or which of its columns may still be broken."""
    decisions = model.adaptation.decisions if model.adaptation else []
    if any(decision.taken for decision in decisions):
        return [own.reason for own in decisions if own.reason.endswith(UNDECIDED)]
    reasons = " ".join(f"{own.step.capitalize()}: {own.reason}" for own in decisions)
    return [f"{unchanged(model)} {reasons}"]


class _Adapter:
    """Tries steps in turn on the labelled rows and a sample of the others."""

    def __init__(self, model: Model, new: NewRows, y: Array, weight: Array) -> None:
        self.model, self.new = model, new
        known, target = np.flatnonzero(~np.isnan(y)), model.preprocessing.target
        self.adaptation = Adaptation(len(y), len(known), decisions=[], repairs=[], steps=[])
        labelled = numpy_generator(0, "labels").permutation(known)[:MAX_ROWS]
        order = np.concatenate([labelled, new.rows[np.isnan(y[new.rows])]])
        self.labels = target.clipped(y[labelled]).astype(int if target.classes else float)
        self.x, self.design = new.x[order], Design.of(len(y), new.person, weight)[order]
        # `rows` gets cross-validated outputs, and `final` those that the adapted model will give.
        self.rows = self.final = self._predicted(self.x)

    def _predicted(self, x: Tensor) -> PredictedRows:
        rows = self.model.predicted_rows(self.model.all_latents(x, self.new.device))
        return replace(rows, y=self.labels, design=self.design)

    def try_repair(self, finding: AuditFinding, field: Field) -> None:
        """Do without a column that has a severe finding, or without its cells that hold a code.

        There is no doubt about a column that the user left out or emptied, or about a code like
        -999. Anything else may be a real difference.
        """
        fault, new, code, doubt = finding.fault, self.new, None, UNDECIDED
        record = partial(self._record, "broken column", None, f"{field.name!r}, {fault.problem}. ")
        if fault.problem in (ABSENT, EMPTY) and fault.share == 1:
            doubt = ""
        elif fault.cells is None:
            record(False, "Those cells are read as missing, as before.")
            return
        elif fault.problem == CODE and new.design[fault.cells].people >= MIN_PEOPLE:
            code = float(new.sample[int(fault.cells.argmax()), field.columns[0]])
            doubt = "" if fault.sentinel else UNDECIDED
        repair = Repair(field.columns, code)
        after = self._predicted(repair(self.x))
        evidence = log_likelihood_ratio(after, self.rows)
        effect = "It is no longer read." if code is None else "Those cells are no longer read."
        record(*self._decide(evidence, doubt, effect))
        if is_taken(evidence, doubt):
            self.adaptation.repairs.append(repair)
            self.x, self.rows, self.final = repair(self.x), after, after
        elif self.model.expectations and not is_taken(evidence, doubt=""):  # It is a real change.
            confirmed = self.model.expectations.confirming(field, fault.problem, new.sample)
            self.model = replace(self.model, expectations=confirmed)

    def try_step(self, validated: ValidatedStep) -> None:
        model, step, subject, obstacle = self.model, validated.step, "", ""
        if isinstance(step, Relearning):
            findings = [own for own in model.predictor.findings if step.shortcut.covers(own)]
            subject = ", ".join(repr(model.name_of(finding)) for finding in findings) + ". "
            if model.representation.keeps_columns and not self.new.has(step.shortcut.latents):
                obstacle = "The table lacks columns that it needs. Add them to relearn it."
            step = replace(step, kept=not all(finding.removed for finding in findings))
        record = partial(self._record, step.name, validated.gain, subject)
        if isinstance(proposal := obstacle or step.fit(self.rows), str):
            record(False, proposal)
            return
        doubt = proposal.doubt or ("" if validated.trusted else UNTRUSTED)
        record(*self._decide(proposal.evidence, doubt, step.effect))
        if is_taken(proposal.evidence, doubt):
            self.adaptation.steps.append(proposal.step)
            self.rows, self.final = proposal.rows, proposal.step(self.final)

    def _decide(self, evidence: float, doubt: str, effect: str) -> tuple[bool, str]:
        if is_taken(evidence, doubt):
            return True, f"{effect} The labels support that." if doubt else effect
        if self.rows.too_few_labels():
            return False, doubt
        return False, f"The {len(self.rows.y):,} labels do not call for a change."

    def _record(self, step: str, gain: float | None, subject: str, taken: bool, why: str) -> None:
        self.adaptation.decisions.append(StepDecision(step, taken, gain, subject + why))

    def calibrated(self, goal: Goal | None) -> Model:
        """Give the adapted model, with its intervals or sets and its threshold set again."""
        model, rows, held_out = self.model, self.final, self.rows.labelled.output
        target, yields = model.preprocessing.target, None
        if model.conformal and not rows.too_few_labels():
            model = replace(model, conformal=model.conformal.recalibrated(rows.labelled, held_out))
        if goal is None and rows.design.people >= MIN_THRESHOLD_PEOPLE:
            goal = Goal.in_params(model.params.evaluation, target)
        if goal is not None:
            given = expected(rows.output)[:, 1], expected(held_out)[:, 1], rows.y, rows.design
            threshold, basis = choose_threshold(goal, *given)
            yields, description = describe_yields(threshold, *given)
            reason = (
                f"The positive class is {str(target.label_array()[1])!r}, and the threshold is "
                f"{threshold:.3g}, {basis}. {description}"
            )
            self.adaptation.decisions.append(StepDecision("threshold", True, None, reason))
            model = model.with_threshold(threshold, goal)
        return replace(model, adaptation=replace(self.adaptation, yields=yields))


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
