"""Prepare the steps of adaptation in training, and validate them on left-out training domains.

A model keeps no rows, so this runs during `fit`. A step's gain is the share by which it lowered the
squared error or Brier score, on people whose labels it did not see.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch

from cmbrl.adaptation.label_shift import LabelShift
from cmbrl.adaptation.recalibration import Recalibration
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.step import MIN_ROWS, PredictedRows, Step, try_step
from cmbrl.inputs import profile
from cmbrl.inputs.dataset import Array
from cmbrl.predictor.held_out import HeldOut
from cmbrl.predictor.phase import Fitted
from cmbrl.predictor.predictor import Predictor
from cmbrl.utils.design import Design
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


@dataclass(frozen=True)
class AdaptationValidation:
    """The steps that `adapt` may take, in order, with their gains on the training domains."""

    steps: list[ValidatedStep]

    @classmethod
    def without_training(cls) -> Self:
        """Give the steps that need nothing from training."""
        return cls([ValidatedStep(Recalibration(), []), ValidatedStep(Refinement(), [])])

    @property
    def recalibration(self) -> Recalibration:
        return next(own.step for own in self.steps if isinstance(own.step, Recalibration))

    @property
    def shortcuts(self) -> list[ShortcutModel]:
        return [own.step.shortcut for own in self.steps if isinstance(own.step, Relearning)]


def validate_adaptation(fitted: Fitted, seed: int) -> AdaptationValidation:
    """Prepare the steps on out-of-fold rows, and try them on the domains that were left out."""
    predictor, within, across = fitted.predictor, fitted.within, fitted.across
    rng, person = numpy_generator(seed, "adaptation"), within.rows.group.numpy()
    classes = within.rows.classes or 1
    suspects = _suspects(predictor) if classes <= MAX_CLASSES_TO_RELEARN else []
    # The shortcuts' features are learnt from a third of the people, who take no other part.
    reserved = rng.permutation(np.unique(person))[::3] if suspects else person[:0]
    drawn, tried = _drawn_by_weight(within.rows, rng), _drawn_by_weight(across.rows, rng)
    is_reserved = np.isin(person[drawn], reserved)
    for_features, others = drawn[is_reserved][:MAX_ROWS], drawn[~is_reserved][:MAX_ROWS]
    tried = tried[~np.isin(across.rows.group.numpy()[tried], reserved)]
    domains = _largest_domains(predictor, across, tried, MAX_DOMAINS)
    if not domains or len(np.unique(person[others])) < MIN_PEOPLE or classes > MAX_CLASSES:
        return AdaptationValidation.without_training()

    pooled = _predicted(predictor, within, others)
    label_shift = LabelShift.from_training(pooled)
    steps: list[Step] = [label_shift] if label_shift else []
    for findings in suspects:
        rows = replace(within.rows.take(torch.from_numpy(for_features)), weight=None)
        if shortcut := ShortcutModel.fit(predictor, findings, rows, pooled, seed):
            unweighted = numpy_generator(seed, "audited").permutation(len(person))
            audited = _largest_domains(predictor, within, unweighted, profile.MAX_DOMAINS)
            steps.append(Relearning(shortcut.measured_in(audited or [pooled])))
    recalibration = Recalibration.from_training(domains, across.by_domain)
    steps += [recalibration, Refinement()]

    gains = [_gains(steps, recalibration, domain, _labelled_rows(domain)) for domain in domains]
    return AdaptationValidation(
        [ValidatedStep(step, [own[i] for own in gains if i in own]) for i, step in enumerate(steps)]
    )


def _suspects(predictor: Predictor) -> list[list[int]]:
    """List the positions of the findings that were kept, and apart those that were removed.

    A marker of the domain says nothing within a domain, so it is in neither list.
    """
    found = {i: own.removed for i, own in enumerate(predictor.findings) if own.kind != "marker"}
    kept, removed = [i for i in found if not found[i]], [i for i in found if found[i]]
    return [positions for positions in (kept, removed) if positions]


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
    return PredictedRows(as_array(z), as_array(inputs), as_array(output), as_array(y), None, design)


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


def _labelled_rows(domain: PredictedRows) -> int:
    """Count the rows of the first people, whose labels the steps get: half of them at most."""
    people = min(MIN_ROWS, domain.design.people // 2)
    return int((pd.factorize(domain.design.person)[0] < people).sum())


def _gains(
    steps: list[Step], recalibration: Recalibration, domain: PredictedRows, labels: int
) -> dict[int, float]:
    """Adapt to a domain with its first labels, and score each proposal on the other rows."""

    def error(rows: PredictedRows) -> float:
        return float(row_errors(rows.output[labels:], domain.y[labels:]).mean()) + 1e-9

    rows, gains = replace(domain, y=domain.y[:labels]), {}
    for position, step in enumerate(steps):
        outcome = try_step(step, rows, True, recalibration)
        if outcome.proposal:
            adapted = outcome.proposal.step(rows)
            gains[position] = 1 - error(adapted) / error(rows)
            if outcome.taken:
                rows = adapted
    return gains
