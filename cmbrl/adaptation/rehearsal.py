"""Make the steps from the training rows, and rehearse them on the training domains.

The model keeps no rows, so this runs during `fit`. A gain is the share by which a step lowered the
squared error or Brier score, on people whose labels it did not see.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from cmbrl.adaptation.calibration import Recalibration
from cmbrl.adaptation.rates import ClassRate
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.rule import run_steps
from cmbrl.adaptation.shortcut import ShortcutModel, suspects_of
from cmbrl.adaptation.step import MIN_ROWS, Batch, Step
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

MAX_ROWS, DOMAIN_ROWS, MAX_DOMAINS = 6_000, 1_000, 8
MAX_CLASSES = 50
MIN_GAIN, MAX_HARM = 0.005, 0.05


@dataclass(frozen=True)
class Rehearsed:
    step: Step
    gains: list[float]
    """One for each domain in which the step proposed a change."""

    @property
    def gain(self) -> float | None:
        return float(np.mean(self.gains)) if self.gains else None

    @property
    def helped(self) -> bool:
        """Whether it gained on average, and did no domain much harm."""
        gain = self.gain or 0
        return gain > MIN_GAIN and min(self.gains) > -max(MAX_HARM, gain)


@dataclass(frozen=True)
class Rehearsal:
    steps: list[Rehearsed]
    """In the order in which they run."""

    @classmethod
    def untried(cls) -> "Rehearsal":
        """Give the steps that need nothing from training."""
        return cls([Rehearsed(Recalibration(), []), Rehearsed(Refinement(), [])])


def rehearse(fitted: Fitted, seed: int) -> Rehearsal:
    """Learn the steps within the training domains, and try them on domains that were left out."""
    predictor, within, across = fitted.predictor, fitted.within, fitted.across
    rng, person = numpy_generator(seed, "rehearsal"), within.rows.group.numpy()
    suspects = suspects_of(predictor, within.rows.classes)
    # The shortcuts' features learn from other people than those that the steps are tried on.
    apart = rng.permutation(np.unique(person))[::3] if suspects else person[:0]
    shuffled, tried = (_drawn_by_weight(held.rows, rng) for held in (within, across))
    is_apart = np.isin(person[shuffled], apart)
    spare, pooled = shuffled[is_apart][:MAX_ROWS], shuffled[~is_apart][:MAX_ROWS]
    tried = tried[~np.isin(across.rows.group.numpy()[tried], apart)]
    if len(np.unique(person[pooled])) < MIN_PEOPLE or (within.rows.classes or 0) > MAX_CLASSES:
        return Rehearsal.untried()
    if not (domains := _domains(predictor, across, tried, MAX_DOMAINS)):
        return Rehearsal.untried()

    rows = _batch(predictor, within, pooled)
    rate = ClassRate.from_training(rows)
    steps: list[Step] = [rate] if rate else []
    for findings in suspects:
        own = replace(within.rows.take(torch.from_numpy(spare)), weight=None)  # Drawn by weight.
        if shortcut := ShortcutModel.fit(predictor, findings, own, rows, seed):
            as_given = numpy_generator(seed, "audited").permutation(len(person))
            audited = _domains(predictor, within, as_given, profile.MAX_DOMAINS) or [rows]
            steps.append(Relearning(shortcut.expecting(audited)))
    steps += [Recalibration.from_training(domains, across.by_domain), Refinement()]

    found = [_gains(steps, domain, _labelled_rows(domain)) for domain in domains]
    if rate:  # The training domains seldom differ in their class rates alone, so some are drawn.
        found += [_gains([rate], drawn, 0) for drawn in _with_other_rates(rows, rng)]
    return Rehearsal(
        [Rehearsed(step, [own[i] for own in found if i in own]) for i, step in enumerate(steps)]
    )


def _drawn_by_weight(rows: Rows, rng: np.random.Generator) -> Array:
    """Shuffle the rows, and thin them into a sample of the population that their weights stand for.

    The rows with the heaviest tenth of all weight are kept, so that one cannot thin out the rest.
    """
    order = rng.permutation(len(rows))
    if rows.weight is None:
        return order
    weight = as_array(rows.weight)[order]
    ordered = np.sort(weight)
    cap = ordered[np.searchsorted(ordered.cumsum(), 0.9 * ordered.sum())]
    return order if cap == ordered[0] else order[rng.random(len(order)) * cap < weight]


def _batch(predictor: Predictor, held: HeldOut, index: Array) -> Batch:
    rows = torch.from_numpy(index)
    z, y, output = held.rows.x[rows], held.rows.y[rows], held.outputs[rows]
    inputs = predictor.inputs(z[:, predictor.blanket])
    person = held.rows.group.numpy()[index]
    # A domain of one person is adapted to for that person's later rows, so its rows count.
    design = Design.of(len(index), person if np.ptp(person) else None)
    return Batch(as_array(z), as_array(inputs), as_array(output), as_array(y), sampling=design)


def _domains(predictor: Predictor, held: HeldOut, index: Array, count: int) -> list[Batch]:
    """Split those rows by domain, list them person by person, and keep the largest domains."""
    u, person = held.rows.u.numpy()[index], held.rows.group.numpy()
    largest = np.argsort(-np.bincount(u), kind="stable")[:count]
    parts = (index[u == number][:DOMAIN_ROWS] for number in largest)
    parts = (part[pd.factorize(person[part])[0].argsort(kind="stable")] for part in parts)
    return [_batch(predictor, held, part) for part in parts if len(part) >= MIN_ROWS]


def _labelled_rows(domain: Batch) -> int:
    """Count the rows of the first people, whose labels the steps get: half of them at most."""
    people = min(MIN_ROWS, domain.design.people // 2)
    return int((pd.factorize(domain.design.person)[0] < people).sum())


def _gains(steps: list[Step], domain: Batch, labels: int) -> dict[int, float]:
    """Adapt to a domain with a few of its labels, and score each proposal on the other rows."""

    def error(batch: Batch) -> float:
        return float(row_errors(batch.output[labels:], domain.y[labels:]).mean()) + 1e-9

    outcomes = run_steps([(step, True) for step in steps], replace(domain, y=domain.y[:labels]))
    return {
        i: 1 - error(own.after if own.taken else own.proposal.step(own.before)) / error(own.before)
        for i, own in enumerate(outcomes)
        if own.proposal
    }


def _with_other_rates(rows: Batch, rng: np.random.Generator) -> list[Batch]:
    """Draw rows in which one of the two commonest classes has four times its odds."""
    drawn = []
    for favoured in np.argsort(-np.bincount(rows.y))[:2]:
        kept = (rows.y == favoured) | (rng.random(len(rows.y)) < 1 / 4)
        parts = (part[kept] for part in (rows.z, rows.inputs, rows.output, rows.y))
        drawn.append(replace(Batch(*parts), sampling=rows.design[kept]))
    return drawn
