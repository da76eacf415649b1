"""Prepare the steps of adaptation in training, and validate them on left-out training domains.

A model keeps no rows, so this runs during `fit`. A step's gain is the share by which it lowered the
squared error or Brier score, on people whose labels it did not see.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from cmbrl.adaptation.label_shift import LabelShift
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.relearning import Relearning, ShortcutModel
from cmbrl.adaptation.step import MIN_ROWS, PredictedRows, Recalibration, Step, is_taken
from cmbrl.inputs import profile
from cmbrl.inputs.dataset import Array
from cmbrl.predictor.phase import Fitted, HeldOut
from cmbrl.predictor.predictor import Predictor
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array, row_errors
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

MAX_ROWS, MAX_DOMAIN_ROWS, MAX_DOMAINS = 6_000, 1_000, 8
MAX_CLASSES, MAX_CLASSES_TO_RELEARN = 50, 20
MIN_GAIN, MAX_HARM = 0.005, 0.05


@dataclass(frozen=True)
class ValidatedStep:
    step: Step
    gains: list[float]
    """One for each domain in which the step proposed a change."""

    @property
    def gain(self) -> float | None:
        return float(np.mean(self.gains)) if self.gains else None

    @property
    def trusted(self) -> bool:
        """Whether it gained on average, and did no domain much harm.

        Training domains seldom differ in their class rates alone. Label shift has a strict test of
        its own, so it is trusted if it was never proposed.
        """
        gain = self.gain
        if gain is None:
            return isinstance(self.step, LabelShift)
        return gain > MIN_GAIN and min(self.gains) > -max(MAX_HARM, gain)


AdaptationValidation = list[ValidatedStep]
"""The steps that `adapt` may take, in order, with their gains on the training domains."""
WITHOUT_TRAINING = [ValidatedStep(Recalibration(), []), ValidatedStep(Refinement(), [])]


def validate_adaptation(fitted: Fitted, seed: int) -> AdaptationValidation:
    """Prepare the steps on out-of-fold rows, and try them on the domains that were left out."""
    predictor, within, across = fitted.predictor, fitted.within, fitted.across
    rng, person = numpy_generator(seed, "adaptation"), within.rows.group.numpy()
    classes = within.rows.classes or 1
    # A marker of the domain says nothing within a domain, so it is not relearnt.
    found = {i: own.removed for i, own in enumerate(predictor.findings) if own.kind != "marker"}
    found = found if classes <= MAX_CLASSES_TO_RELEARN else {}
    # The shortcuts' features are learnt from a third of the people, who take no other part.
    reserved = rng.permutation(np.unique(person))[::3] if found else person[:0]
    drawn, tried = _drawn_by_weight(within.rows, rng), _drawn_by_weight(across.rows, rng)
    is_reserved = np.isin(person[drawn], reserved)
    for_features, others = drawn[is_reserved][:MAX_ROWS], drawn[~is_reserved][:MAX_ROWS]
    tried = tried[~np.isin(across.rows.group.numpy()[tried], reserved)]
    domains = _largest_domains(predictor, across, tried, MAX_DOMAINS)
    if not domains or len(np.unique(person[others])) < MIN_PEOPLE or classes > MAX_CLASSES:
        return WITHOUT_TRAINING

    pooled = _predicted(predictor, within, others)
    label_shift = LabelShift.from_training(pooled)
    steps: list[Step] = [label_shift] if label_shift else []
    for removed in sorted(set(found.values())):
        findings = [i for i in found if found[i] == removed]
        rows = replace(within.rows.take(torch.from_numpy(for_features)), weight=None)
        if shortcut := ShortcutModel.fit(predictor, findings, rows, pooled, seed):
            unweighted = rng.permutation(len(person))
            audited = _largest_domains(predictor, within, unweighted, profile.MAX_DOMAINS)
            steps.append(Relearning(shortcut.measured_in(audited or [pooled])))
    validated = [ValidatedStep(step, []) for step in [*steps, Recalibration(), Refinement()]]
    for domain in domains:
        _record_gains(validated, domain)
    return validated


def _drawn_by_weight(rows: Rows, rng: np.random.Generator) -> Array:
    """Shuffle the rows, and thin them into a sample of the population that their weights stand for.

    The rows with the heaviest tenth of all weight are kept, so that one cannot thin out the rest.
    """
    order = rng.permutation(len(rows))
    if rows.weight is None:
        return order
    weight = as_array(rows.weight)[order]
    cap = np.quantile(weight, 0.9, weights=weight, method="inverted_cdf")
    return order if cap == weight.min() else order[rng.random(len(order)) * cap < weight]


def _predicted(predictor: Predictor, held: HeldOut, index: Array) -> PredictedRows:
    rows = torch.from_numpy(index)
    z = held.rows.x[rows]
    inputs = predictor.inputs(z[:, predictor.blanket])
    output, y = held.outputs[rows], held.rows.y[rows]
    person = held.rows.group.numpy()[index]
    # A domain of one person is adapted to for that person's later rows, so its rows count.
    design = Design.of(len(index), person if np.ptp(person) else None)
    return PredictedRows(as_array(z), as_array(inputs), as_array(output), as_array(y), design)


def _largest_domains(
    predictor: Predictor, held: HeldOut, index: Array, count: int
) -> list[PredictedRows]:
    """Split those rows by domain, and list each domain's person by person."""
    u, person = held.rows.u.numpy()[index], held.rows.group.numpy()
    domains = []
    for number in np.argsort(-np.bincount(u), kind="stable")[:count]:
        rows = index[u == number][:MAX_DOMAIN_ROWS]
        if len(rows) >= MIN_ROWS:
            by_person = pd.factorize(person[rows])[0].argsort(kind="stable")
            domains.append(_predicted(predictor, held, rows[by_person]))
    return domains


def _record_gains(steps: list[ValidatedStep], domain: PredictedRows) -> None:
    """Adapt to a domain with the labels of its first people, and score each step on the others."""
    people = min(MIN_ROWS, domain.design.people // 2)
    labels = np.count_nonzero(pd.factorize(domain.design.person)[0] < people)

    def error(rows: PredictedRows) -> float:
        return float(row_errors(rows.output[labels:], domain.y[labels:]).mean()) + 1e-9

    rows = replace(domain, y=domain.y[:labels])
    for validated in steps:
        proposal = validated.step.fit(rows)
        if not isinstance(proposal, str):
            validated.gains.append(1 - error(proposal.rows) / error(rows))
            if is_taken(proposal.evidence, proposal.doubt):
                rows = proposal.rows
