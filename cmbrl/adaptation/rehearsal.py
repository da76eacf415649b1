"""Rehearse each step of adaptation on the training domains, with their labels hidden.

The model keeps no rows, so this runs during `fit`, and its outcomes are stored. A gain is the
share by which a step lowered the squared error or Brier score, on rows that it did not learn from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from cmbrl.adaptation import calibration
from cmbrl.adaptation.levels import ClassLevels
from cmbrl.adaptation.rates import Classes, level_shift
from cmbrl.adaptation.refinement import fit_refinement
from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.inputs.dataset import Array
from cmbrl.predictor.held_out import HeldOut
from cmbrl.predictor.phase import Fitted
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array, observed, row_errors
from cmbrl.utils.runtime import numpy_generator, torch_generator

MOST_ROWS, DOMAIN_ROWS = 20_000, 3_000
MOST_DOMAINS, FEWEST_ROWS = 8, 40
MOST_CLASSES, MOST_COVARIANCE = 50, 1_024
LABELS, DRAWS = (25, 100), 8
STRENGTHS = (0.1, 0.25, 0.5)
LEAST_GAIN, MOST_HARM = 0.005, 0.05


@dataclass(frozen=True)
class Gains:
    """What a step gained in each rehearsal."""

    each: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.each)) if self.each else None

    @property
    def helped(self) -> bool:
        """Whether it gained on average, and did no rehearsal much harm."""
        mean = self.mean or 0
        return mean > LEAST_GAIN and min(self.each) > -max(MOST_HARM, mean)


@dataclass(frozen=True)
class Rehearsal:
    centre: Array
    """The mean output in training."""
    usual: Array
    """The mean predicted number, or the class rates."""
    spread: Array
    """Of the intercept and the slope that a new domain needs."""
    covariance: Array | None = None
    """Of the latents that the model reads, if they are the user's columns."""
    shortcut: ShortcutModel | None = None
    relearning: Gains = Gains()
    restoring: Gains = Gains()
    """Of relearning too, but over the model with the shortcuts taken out."""
    calibration: ClassLevels | None = None
    classes: Classes | None = None
    mixing: Gains = Gains()
    """Of the whole change of class rate, on rows that were drawn to have another."""
    strength: float = 0.0
    """The part of the estimated change of rate or level that did best on real domains."""
    shifts: list[Array] = field(default_factory=list)
    """The estimated change in each of those domains."""
    levelling: Gains = Gains()
    recalibrating: list[Gains] = field(default_factory=list)
    refining: list[Gains] = field(default_factory=list)
    """For each number of `LABELS`."""


class _Rows(NamedTuple):
    z: Array
    """The inputs of the ensemble."""
    output: Array
    y: Array

    def take(self, index: Array) -> "_Rows":
        return _Rows(*(part[index] for part in self))

    def gain(self, adapted: Array) -> float:
        errors = (row_errors(output, self.y).mean() + 1e-9 for output in (adapted, self.output))
        return float(1 - np.divide(*errors))


def rehearse(fitted: Fitted, seed: int) -> Rehearsal:
    predictor, rng = fitted.predictor, numpy_generator(seed, "rehearsal")
    within = _sample(fitted.within, seed)
    across = within if fitted.across is fitted.within else _sample(fitted.across, seed)

    def rows_of(held: HeldOut) -> _Rows:
        z = predictor.inputs(held.rows.x[:, predictor.blanket])
        return _Rows(as_array(z), as_array(held.outputs), as_array(held.rows.y))

    near, far, classes = rows_of(within), rows_of(across), within.rows.classes
    centre, parts = near.output.mean(0), _domains(across, rng)
    usual = (observed(near.y, len(centre)).sum(0) + 0.5) / (len(near.y) + len(centre) / 2)
    changes = [calibration.needed_change(far.output[i], far.y[i], centre) for i in parts]
    changes = changes if len(changes) > 1 else []
    least = calibration.USUAL_SPREAD / 2 * (not across.by_domain)
    found: Json = {"centre": centre, "usual": usual if classes else centre}
    found["spread"] = np.maximum(calibration.spread_of(changes), least)
    if within.rows.hints.removable and len(predictor.blanket or []) <= MOST_COVARIANCE:
        z = as_array(within.rows.x[:, predictor.blanket])
        found["covariance"] = (z.T @ z / len(z)).astype(np.float32)
    if not parts or (classes or 0) > MOST_CLASSES:
        return Rehearsal(**found)
    return Rehearsal(
        **found,
        **_relearning(fitted, within, near, _domains(within, rng), seed),
        **(_mixing(near, classes, rng) if classes and predictor.reads else {}),
        **_levelling(far, parts, across),
        **_with_labels(far, parts, changes, least, rng),
    )


def _sample(held: HeldOut, seed: int) -> HeldOut:
    order = torch.randperm(len(held.fold), generator=torch_generator(seed, "rehearsal rows"))
    return held.take(order[:MOST_ROWS].sort().values)


def _domains(held: HeldOut, rng: np.random.Generator) -> list[Array]:
    """List the shuffled rows of the largest domains."""
    u = held.rows.u.numpy()
    largest = np.argsort(-np.bincount(u), kind="stable")[:MOST_DOMAINS]
    parts = [rng.permutation((u == number).nonzero()[0])[:DOMAIN_ROWS] for number in largest]
    return [part for part in parts if len(part) >= FEWEST_ROWS]


def _relearning(fitted: Fitted, held: HeldOut, rows: _Rows, parts: list[Array], seed: int) -> Json:
    if not (found := ShortcutModel.fit(fitted.predictor, held.rows, rows.output, seed)):
        return {}
    (model, features), gains, restored = found, [], []
    values, stable = model.values(as_array(held.rows.x)), model.stable(rows.output, features)
    for part in parts:
        seen, scored = np.split(part, [2 * len(part) // 3])
        p = model.levels.probabilities(stable[seen])
        adapted = rows.output[scored]
        if tilt := model.relearn(values[seen], features[seen], p):
            evidence = tilt(np.hstack([features[scored], values[scored]]))
            adapted = model.levels.updated(stable[scored], evidence)
        gains.append(rows.take(scored).gain(adapted))
        without = model.levels.updated(stable[scored], np.zeros(model.levels.codes.shape[1]))
        restored.append(rows.take(scored)._replace(output=without).gain(adapted) if tilt else 0.0)
        relations = model.relations(values[part], rows.output[part])
        for suspect, relation in zip(model.suspects, relations, strict=True):
            suspect.relations.append(relation)
    return {"shortcut": model, "relearning": Gains(gains), "restoring": Gains(restored)}


def _mixing(rows: _Rows, classes: int, rng: np.random.Generator) -> Json:
    """Draw rows of which one class is four times as common, or as rare, and estimate that."""
    levels, gains = ClassLevels.fit(rows.output, rows.y), []
    usual = levels.probabilities(rows.output).mean(0)
    for favoured in np.argsort(-usual)[:2]:
        odds = np.where(rows.y == favoured, 4.0, 1.0)
        kept = rng.permutation((rng.random(len(odds)) < odds / 4).nonzero()[0])[:DOMAIN_ROWS]
        if len(kept) >= FEWEST_ROWS:
            seen, scored = (rows.take(half) for half in np.array_split(kept, 2))
            shift = level_shift(levels.updated(seen.output, np.zeros(classes)), usual)
            gains.append(scored.gain(levels.updated(scored.output, shift)))
    described = Classes.fit(rows.z, rows.y, classes)
    return {"calibration": levels, "classes": described, "mixing": Gains(gains)}


def _levelling(rows: _Rows, parts: list[Array], held: HeldOut) -> Json:
    """Try parts of the estimated change on domains that the model had not seen."""
    if not held.by_domain or len(parts) < 3:
        return {}
    fold, width, shifts = held.fold.numpy(), rows.output.shape[1], []
    for part in parts:
        usual = observed(rows.y[fold != fold[part[0]]], width).mean(0) + 1e-4
        shifts.append(level_shift(rows.output[part], usual))
    tried = {
        strength: Gains(
            [
                rows.take(part).gain(rows.output[part] + strength * shift)
                for part, shift in zip(parts, shifts, strict=True)
            ]
        )
        for strength in STRENGTHS
    }
    best = max(tried, key=lambda strength: (tried[strength].helped, tried[strength].mean))
    return {"strength": best, "levelling": tried[best], "shifts": shifts}


def _with_labels(
    rows: _Rows, parts: list[Array], changes: list[Array], least: Array, rng: np.random.Generator
) -> Json:
    """Reveal a few labels of one domain, under a prior that only the other domains have set."""
    centre = rows.output.mean(0)

    def gains(labels: int) -> Iterator[tuple[float, float]]:
        large = [number for number, part in enumerate(parts) if len(part) >= labels + 15]
        for number in np.resize(large, min(DRAWS, len(rows.y) // labels)) if large else []:
            seen, scored = map(rows.take, np.split(rng.permutation(parts[number])[:500], [labels]))
            spread = calibration.spread_of([c for i, c in enumerate(changes) if i != number])
            line, _ = calibration.recalibrate(
                seen.output, seen.y, np.maximum(spread, least), centre
            )
            scored, before = scored._replace(output=line(scored.output)), scored
            found = fit_refinement(seen.z, line(seen.output), seen.y, rng)
            change = found.refinement(scored.z) if found.belief > 0.5 else 0
            yield before.gain(scored.output), scored.gain(scored.output + change)

    pairs = [list(gains(labels)) for labels in LABELS]
    recalibrating, refining = ([Gains([p[i] for p in own]) for own in pairs] for i in (0, 1))
    return {"recalibrating": recalibrating, "refining": refining}
