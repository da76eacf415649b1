"""Adapt a model to the rows of a new domain. This sees that domain, and `fit` does not."""

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cmbrl.adaptation.adaptation import Adaptation, Decision
from cmbrl.adaptation.labels import refuse_unmarked_class
from cmbrl.adaptation.rehearsal import Rehearsal
from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.repairs import Repair
from cmbrl.adaptation.rule import run_steps
from cmbrl.adaptation.step import MIN_LABELS, Batch, Step
from cmbrl.adaptation.threshold import MIN_ROWS, Goal, choose_threshold, yields
from cmbrl.audit.batch import MAX_ROWS, TargetBatch
from cmbrl.audit.faults import ABSENT
from cmbrl.audit.findings import TRAIN_AGAIN, Problem, audit
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.model.trained import Model
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import numpy_generator, one_thread

YIELDS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
}


class Planned(NamedTuple):
    step: Step | None
    """None if it cannot be tried."""
    trusted: bool
    decision: Decision
    """The beginning of its account."""
    problem: Problem | None = None
    """The finding that it would repair."""


@one_thread()
def adapt(
    model: Model,
    new: TargetBatch,
    y: Array | None = None,
    goal: Goal | None = None,
    *,
    weight: Array | None = None,
    hidden_at_random: bool = False,
) -> Model:
    """Return an adapted copy. `y` is encoded, with NaN where a row has no label.

    `hidden_at_random` says that those are known to stand for no class. Without a `goal`, the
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
    kept = np.setdiff1d(weight.nonzero()[0], np.array(list(new.reading.problems), dtype=int))
    if not len(kept):
        raise InputError("No row that can be read has a weight above zero.")
    if len(kept) < len(y):
        new, y, weight = new.take(kept), y[kept], weight[kept]
    y = model.preprocessing.target.clipped(y)
    batch = _batch(model, new, y, Design.of(len(y), new.person, weight), not hidden_at_random)
    if model.rehearsal is None and not len(batch.y) and not (goal and goal.name == "threshold"):
        raise InputError(TRAIN_AGAIN.format("adapt it without labels"))

    plan = [*_repairs(model, new), *_rehearsed(model, new)]
    outcomes = run_steps([(own.step, own.trusted) for own in plan if own.step], batch)
    decisions, taken, held_out = [], [], batch.labelled.output
    for step, _, decision, problem in plan:
        if step:
            proposal, is_taken, reason, _, batch, refuted = next(outcomes)
            decision = replace(decision, taken=is_taken, reason=decision.reason + reason)
            if proposal and is_taken:
                taken.append(proposal.step)
                held_out = batch.labelled.output if proposal.held_out is None else proposal.held_out
            if refuted and problem and problem.field and (known := model.expectations):
                known = known.confirming(problem.field, problem.fault.problem, new.sample)
                model = replace(model, expectations=known)
        decisions.append(decision)
    if model.conformal and batch.labelled_people >= MIN_LABELS:
        model = replace(model, conformal=model.conformal.recalibrated(batch.labelled, held_out))
    if goal is None and batch.design.people >= MIN_ROWS:
        goal = Goal.in_params(model.params.evaluation, model.preprocessing.target)
    yielded = None
    if goal is not None:
        model, decision, yielded = _with_threshold(model, goal, batch, held_out)
        decisions.append(decision)

    repairs = [step for step in taken if isinstance(step, Repair)]
    steps = [step for step in taken if not isinstance(step, Repair)]
    rows, labels = len(y), int((~np.isnan(y)).sum())
    model = replace(model, adaptation=Adaptation(rows, labels, decisions, repairs, steps, yielded))
    if absent := [field.name for field in model.needed_fields() if not new.has(field.columns)]:
        raise InputError(f"The model needs the column {absent[0]!r}, which the table lacks.")
    return model


def unchanged(model: Model) -> str:
    """Say that no step was taken."""
    if model.conformal and model.conformal.labels:
        return "Nothing was changed, but the labels calibrated the intervals or sets."
    return "Nothing was changed."


def _with_threshold(
    model: Model, goal: Goal, batch: Batch, held_out: Array
) -> tuple[Model, Decision, dict[str, float | None]]:
    """Set the threshold, and measure its yield on the labels if each class has several."""
    p, labelled = expected(batch.output)[:, 1], expected(held_out)[:, 1]
    threshold, basis = choose_threshold(goal, p, labelled, batch.y, batch.design)
    weight, known = batch.design.weight, batch.labelled.design
    measured = min(known[batch.y == label].people for label in (0, 1)) >= MIN_PEOPLE
    found = yields(threshold, *((labelled, batch.y, known.weight) if measured else (p, p, weight)))
    figures = (f"{YIELDS[name]} {value:.0%}" for name, value in found.items() if value is not None)
    source = f"On the {len(batch.y):,} labels" if measured else "By the model's own probabilities"
    positive = str(model.preprocessing.target.label_array()[1])
    reason = (
        f"{positive!r} is predicted from a probability of {threshold:.3g}, {basis}. That is "
        f"{np.average(p >= threshold, weights=weight):.0%} of these rows. {source} it yields: "
        f"{', '.join(figures)}."
    )
    return model.with_threshold(threshold, goal), Decision("threshold", True, None, reason), found


def _batch(model: Model, new: TargetBatch, y: Array, design: Design, check: bool) -> Batch:
    """Predict the labelled rows, and after them a sample of the others."""
    target, labelled = model.preprocessing.target, (~np.isnan(y)).nonzero()[0]
    labelled = labelled[design[labelled].shuffled(numpy_generator(0, "labels"), MAX_ROWS)]
    rows = np.concatenate([labelled, np.setdiff1d(new.rows, labelled)])
    batch = model.batch(new.x[rows], new.device)
    if check:
        refuse_unmarked_class(y[rows], batch.output, target, design[rows])
    labels = y[labelled].astype(float if target.classes is None else int)
    return replace(batch, y=labels, sampling=design[rows])


def _repairs(model: Model, new: TargetBatch) -> list[Planned]:
    plan: list[Planned] = []
    for problem in audit(model, new, severe_only=True) if model.expectations else []:
        if problem.field and (len(new.rows) >= MIN_LABELS or problem.fault.problem == ABSENT):
            repair = Repair.of(problem, new)
            reason = f"{problem.column!r}, {problem.fault.problem}. "
            reason += "" if repair else "Those cells are read as missing, as before."
            plan.append(Planned(repair, True, Decision(Repair.name, False, None, reason), problem))
    return plan


def _rehearsed(model: Model, new: TargetBatch) -> list[Planned]:
    plan: list[Planned] = []
    for rehearsed in (model.rehearsal or Rehearsal.untried()).steps:
        step = rehearsed.step
        decision = partial(Decision, step.name, False, rehearsed.gain)
        if not isinstance(step, Relearning):
            plan.append(Planned(step, rehearsed.helped, decision("")))
            continue
        findings = [f for f in model.predictor.findings if step.shortcut.covers(f)]
        names = ", ".join(repr(model.name_of(finding)) for finding in findings)
        if model.representation.vae is None and not new.has(step.shortcut.latents):
            reason = f"The table lacks columns that it needs. Add them to relearn {names}."
            plan.append(Planned(None, False, decision(reason)))
        else:
            step = replace(step, kept=not all(finding.removed for finding in findings))
            plan.append(Planned(step, rehearsed.helped, decision(f"{names}. ")))
    return plan
