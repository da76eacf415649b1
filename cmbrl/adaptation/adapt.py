"""Adapt a model to the rows of a new domain. This sees that domain, and `fit` does not.

Each step is taken only if it helped in the rehearsal on the training domains. A step that uses
labels is also taken where those labels themselves leave little doubt.
"""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from cmbrl.adaptation import calibration, rehearsal
from cmbrl.adaptation.adaptation import Adaptation, Step
from cmbrl.adaptation.calibration import Line
from cmbrl.adaptation.rates import level_shift
from cmbrl.adaptation.refinement import fit_refinement
from cmbrl.adaptation.rehearsal import Gains, Rehearsal
from cmbrl.adaptation.repairs import plan_repairs
from cmbrl.adaptation.threshold import check_sensitivity, choose_threshold
from cmbrl.audit.batch import MOST_ROWS, TargetBatch
from cmbrl.audit.findings import CHANGED, TRAIN_AGAIN, audit
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.runtime import numpy_generator, one_thread

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

FEWEST_ROWS, FEWEST_LABELS, MOST_REFINED = 50, 10, 5_000
LITTLE_DOUBT = 0.95
LEAST_SHIFT = 0.02


@one_thread()
def adapt(
    model: "Model", new: TargetBatch, y: Array | None = None, sensitivity: float | None = None
) -> "Model":
    """Return an adapted copy. `y` is encoded, with NaN where a row has no label.

    An earlier adaptation is set aside, since the rehearsal was of the model as it was trained.
    """
    check_sensitivity(sensitivity, model.preprocessing.target.classes)
    for note in new.reading.notes.values():
        warnings.warn(note, stacklevel=2)
    model = replace(model, adaptation=None)
    y = np.full(len(new.x), np.nan) if y is None else y.copy()
    y[list(new.reading.problems)] = np.nan
    labelled = numpy_generator(0, "labels").permutation((~np.isnan(y)).nonzero()[0])[:MOST_ROWS]
    if model.rehearsal is None and not len(labelled):
        raise InputError(TRAIN_AGAIN.format("adapt it without labels"))
    rows = np.concatenate([labelled, np.setdiff1d(new.rows, labelled)])
    kind = float if model.preprocessing.target.classes is None else int
    result = Adaptation(len(new.x) - len(new.reading.problems), int((~np.isnan(y)).sum()))
    audited = model.expectations is not None and len(rows) >= FEWEST_LABELS
    problems = audit(model, new, severe_only=True) if audited else []
    repairs, steps = plan_repairs(model, problems)
    result = replace(result, repairs=repairs, steps=steps)
    _refuse_absent_columns(replace(model, adaptation=result), new)
    z = model.all_latents(result.repaired(new.x[rows]), new.device)
    work = _Work(model, result, z, y[labelled].astype(kind))
    if model.rehearsal is None:
        work.note("without labels", False, Gains(), TRAIN_AGAIN.format("use rows without labels"))
    elif len(rows) < FEWEST_ROWS:
        reason = (
            f"{len(rows)} rows are too few to learn from without labels. It takes {FEWEST_ROWS}."
        )
        work.note("without labels", False, Gains(), reason)
    else:
        shift = work.allow_for_rate(model.rehearsal)
        changed = any(problem.fault.problem == CHANGED for problem in problems)
        work.relearn(model.rehearsal, new, shift, changed)
    held_out = work.use_labels()
    if sensitivity is not None:
        p = expected(work.outputs())[:, 1]
        threshold, reason = choose_threshold(sensitivity, p, expected(held_out)[:, 1], work.y)
        work.result = replace(work.result, threshold=threshold)
        work.note("threshold", threshold is not None, Gains(), reason)
    return replace(model, adaptation=work.result)


def _refuse_absent_columns(model: "Model", new: TargetBatch) -> None:
    if absent := [field.name for field in model.needed_fields() if not new.has(field.columns)]:
        raise InputError(f"The model needs the column {absent[0]!r}, which the table lacks.")


@dataclass
class _Work:
    model: "Model"
    result: Adaptation
    z: torch.Tensor
    """All the latents. The labelled rows come first."""
    y: Array

    def __post_init__(self) -> None:
        own = self.z[:, self.model.blanket.selected]
        self.inputs, self.plain = (
            self.model.predictor.inputs(own),
            self.model.predictor.outputs(own),
        )
        self.shortcut = self.model.shortcut

    def outputs(self, rows: slice = slice(None)) -> Array:
        parts = self.plain[rows], self.inputs[rows], self.z[rows]
        return as_array(self.result.outputs(*parts, self.shortcut))

    def note(self, step: str, taken: bool, gains: Gains, reason: str) -> None:
        steps = [*self.result.steps, Step(step, bool(taken), gains.mean, reason)]
        self.result = replace(self.result, steps=steps)

    def allow_for_rate(self, rehearsed: Rehearsal) -> Array:
        """Return the change that is added to the outputs."""
        output, usual, levels = as_array(self.plain), rehearsed.usual, rehearsed.calibration
        name, none = "class rate" if len(usual) > 1 else "level", np.zeros(len(usual))
        described, gains = rehearsed.classes, rehearsed.mixing
        if levels and described and gains.helped and described.new_mixture(as_array(self.inputs)):
            shift = level_shift(levels.updated(output, none), usual)
            line = Line(levels.intercept + shift, levels.slope - 1)
            reason = "The rows look like the training classes in another mixture."
        elif (gains := rehearsed.levelling).helped:
            shift = level_shift(output, usual)
            alike = int(np.linalg.norm(np.subtract(rehearsed.shifts, shift), axis=1).argmin())
            if gains.each[alike] < rehearsal.LEAST_GAIN:
                self.note(name, False, gains, "Following a change like this one did not help.")
                return none
            furthest = np.abs(rehearsed.shifts).max()
            shift *= rehearsed.strength * min(furthest / (np.abs(shift).max() + 1e-9), 1)
            line = Line(shift, 0.0)
            reason = f"Following {rehearsed.strength:.0%} of its apparent change had helped."
        else:
            reason = "The rows do not show a change of it alone, and guessing one"
            self.note(name, False, gains, f"{reason} {_outcome(gains)}.")
            return none
        if np.abs(shift).max() < LEAST_SHIFT:
            self.note(name, False, gains, "It seems to be as in training.")
            return none
        self.result = replace(self.result, lines=[line])
        self.note(name, True, gains, f"{reason} {self._moved(output, line(output))}")
        return shift

    def relearn(self, rehearsed: Rehearsal, new: TargetBatch, shift: Array, changed: bool) -> None:
        if (shortcut := self.shortcut) is None:
            return
        gains, identity = rehearsed.relearning, self.model.representation.vae is None
        names = ", ".join(
            self.model.name_of(finding)
            for finding in self.model.predictor.findings
            if finding.kind != "marker"
        )
        # Where the model uses a shortcut at about its right strength, there was little to gain.
        if changed and rehearsed.restoring.helped and (gains.mean or 0) > -rehearsal.MOST_HARM / 2:
            gains = gains if gains.helped else rehearsed.restoring
        if not gains.helped:
            return self.note("shortcut", False, gains, f"Relearning {names} {_outcome(gains)}.")
        if identity and not new.has(sorted(set(shortcut.latents) - self.result.ignored)):
            reason = f"The table lacks columns that it needs. Add them to relearn {names}."
            return self.note("shortcut", False, gains, reason)
        values, output = shortcut.values(as_array(self.z)), as_array(self.plain)
        features, levels = shortcut.features(values), shortcut.levels
        p = levels.probabilities(shortcut.stable(output, features) + shift)
        p[: len(self.y)] = levels.known(self.y)
        if (tilt := shortcut.relearn(values, features, p)) is None:
            reason = f"These rows show no link between the label and {names}."
            return self.note("shortcut", False, gains, reason)
        lines = [Line(shift, 0.0)] * len(self.result.lines)  # The tilt has its own calibration.
        relations = shortcut.relations(values, output)
        self.result = replace(self.result, tilt=tilt, relations=relations, lines=lines)
        reason = f"The model uses {names} by what these rows show it to mean here."
        self.note("shortcut", True, gains, reason)

    def use_labels(self) -> Array:
        """Return the outputs of the labelled rows, each as if its label had not been seen."""
        y, rehearsed = self.y, self.model.rehearsal
        output = self.outputs(slice(len(y)))
        if len(y) < FEWEST_LABELS:
            reason = f"{len(y)} labels are too few to learn from. It takes {FEWEST_LABELS}."
            if len(y):
                self.note("recalibration", False, Gains(), reason)
            return output
        spread = rehearsed.spread if rehearsed else calibration.USUAL_SPREAD
        centre = rehearsed.centre if rehearsed else output.mean(0)
        line, belief = calibration.recalibrate(output, y, spread, centre)
        gains = _nearest(rehearsed.recalibrating if rehearsed else [], len(y))
        if taken := gains.helped or belief > LITTLE_DOUBT or not gains.each:
            moved = self._moved(output, line(output))
            reason = f"{len(y):,} labels set a new intercept and slope. {moved}"
            self.result, output = (
                replace(self.result, lines=[*self.result.lines, line]),
                line(output),
            )
        else:
            reason = f"The labels agree with the model, and recalibrating {_outcome(gains)}."
        self.note("recalibration", taken, gains, reason)

        seen, first = as_array(self.inputs[: len(y)]), slice(MOST_REFINED)
        if self.result.tilt is not None and self.shortcut is not None:
            seen = np.hstack([seen, self.shortcut.values(as_array(self.z[: len(y)]))])
        rng = numpy_generator(self.model.params.seed, "refinement")
        found = fit_refinement(seen[first], output[first], y[first], rng)
        gains = _nearest(rehearsed.refining if rehearsed else [], len(y))
        if taken := found.belief > (0.5 if gains.helped else LITTLE_DOUBT):
            self.result = replace(self.result, refinement=found.refinement)
            output = output + found.refinement(seen)
            output[first] += found.held_out - found.refinement(seen[first])
        reason = "The inputs explain part of the remaining errors, so the model learnt that too."
        other = "The labels do not show that the inputs relate to them differently here."
        self.note("refinement", taken, gains, reason if taken else other)
        return output

    def _moved(self, before: Array, after: Array) -> str:
        target = self.model.preprocessing.target
        old, new = expected(before).mean(0), expected(after).mean(0)
        if target.labels is None:
            old, new = (mean[0] * target.std + target.mean for mean in (old, new))
            return f"The mean prediction moves from {old:.4g} to {new:.4g}."
        k = 1 if len(old) == 2 else np.abs(new - old).argmax()
        label = str(target.labels[k])
        return f"The mean probability of {label!r} moves from {old[k]:.1%} to {new[k]:.1%}."


def _nearest(gains: list[Gains], labels: int) -> Gains:
    """Take the rehearsal whose number of labels is nearest."""
    tried = [(size, own) for size, own in zip(rehearsal.LABELS, gains, strict=False) if own.each]
    return min(tried, key=lambda pair: abs(np.log(pair[0] / labels)), default=(0, Gains()))[1]


def _outcome(gains: Gains) -> str:
    return "did not reliably help in the rehearsal" if gains.each else "could not be rehearsed"
