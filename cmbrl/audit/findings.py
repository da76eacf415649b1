"""Audit new rows: compare them with training, without labels.

A finding is severe if it goes well beyond the differences between the training domains, and moves
the predictions of the rows that have it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from cmbrl.audit import faults
from cmbrl.audit.expectations import ALL_INPUTS, Expectations
from cmbrl.audit.faults import Fault
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.utils.outputs import blanking_effects, expected
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import one_thread

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

MIN_IMPACT = 0.01
"""The mean squared change in the affected rows' predictions, over the variance of predictions."""
MIN_SHORTCUT_ROWS, MAX_PREDICTED_ROWS = 100, 1_000
"""The fewest rows in which shortcuts are checked, and the most that any check predicts."""
TRAIN_AGAIN = (
    "This model comes from cmbrl 0.1.0, which stored no summaries of its training rows. "
    "Train it again to {}."
)


@dataclass(frozen=True)
class AuditFinding:
    """A fault in a column, and how much it matters to the model."""

    column: str
    fault: Fault
    severe: bool
    rows: int
    impact: float = 0.0
    field: Field | None = None

    def __str__(self) -> str:
        return f"{self.column!r}, {self.fault.problem}: {self.fault.evidence}"


def as_frame(findings: list[AuditFinding]) -> pd.DataFrame:
    rows = [
        (f.column, f.fault.problem, "high" if f.severe else "low", f.rows, f.fault.evidence)
        for f in findings
    ]
    columns = ["column", "problem", "severity", "rows", "evidence"]
    return pd.DataFrame(rows, columns=columns).astype({"rows": int})


@one_thread()
def audit(model: "Model", new: NewRows, severe_only: bool = False) -> list[AuditFinding]:
    """List what is wrong with the rows, the severe findings first and then by their impact."""
    expectations = model.expectations
    if expectations is None:
        raise InputError(TRAIN_AGAIN.format("audit new rows"))
    if not len(new.rows):
        return []
    found = [
        *empty_rows(model, new, expectations.empty_rows),
        *_of_columns(model, expectations, new, severe_only),
        *_of_novelty(expectations, new),
        *_of_shortcuts(model, expectations, new, severe_only),
    ]
    found = [finding for finding in found if finding.severe or not severe_only]
    return sorted(found, key=lambda finding: (not finding.severe, -finding.impact))


def empty_rows(model: "Model", new: NewRows, usual: float = 0.0) -> list[AuditFinding]:
    """Find the rows in which the model can read nothing. More than the usual share are severe."""
    if not model.preprocessing.reader.fields:
        values, rows = new.reading.values, new.readable
        rows = rows[np.isnan(values[rows, :1]).any(1)]  # The first column rules out most rows.
        rows = rows[np.isnan(values[rows]).all(1)]
    elif fields := model.needed_fields():
        rows = new.rows_without(fields)
    else:
        return []
    if not len(rows):
        return []
    evidence = (
        f"{len(rows):,} of {len(new.x):,} rows have no value that the model uses, so their "
        f"prediction says nothing about them. The first, counting from 0: {_first(rows)}."
    )
    share = len(rows) / len(new.x)
    fault = Fault(faults.EMPTY_ROW, share, share > usual, evidence)
    return [AuditFinding(ALL_INPUTS, fault, fault.extreme, len(rows), 1.0)]


def _first(rows: Array) -> str:
    return ", ".join(map(str, rows[:3]))


def _of_columns(
    model: "Model", expectations: Expectations, new: NewRows, needed_only: bool
) -> Iterator[AuditFinding]:
    needed = {field.name: field for field in model.needed_fields()}
    for field in needed.values():
        if not new.has(field.columns):
            fault = Fault(faults.ABSENT, 1.0, True, "The table lacks it, and the model needs it.")
            yield AuditFinding(field.name, fault, True, len(new.x), 1.0, field)
    profiles = {
        profile.field.name: profile
        for profile in expectations.columns
        if new.has(profile.field.columns) and (profile.field.name in needed or not needed_only)
    }
    if needed_only and len(new.rows) < MIN_PEOPLE:  # Only their own cells can speak against so few.
        profiles = {name: own for name, own in profiles.items() if faults.has_odd_cell(own, new)}
    found = {
        name: faults.column_faults(profile, new, expectations.design_effect(name, new))
        for name, profile in profiles.items()
    }
    faulty = {name for name in found if found[name]}
    for name, other in faults.swapped(list(profiles.values()), faulty, new).items():
        # `predict` reads only the columns that it needs, and must come to the same verdict.
        extreme = other in needed or any(fault.extreme for fault in found[name])
        evidence = f"Its values are those that {other!r} had in training, and the reverse."
        found[name] = [Fault(faults.SWAPPED, 1.0, extreme, evidence, np.ones(len(new.rows), bool))]
    for name, profile in profiles.items():
        for fault in found[name]:
            finding = _judged(model, expectations, new, profile.field, fault, name in needed)
            is_vague = fault.problem in (faults.SHIFT, faults.RANGE) and not finding.fault.extreme
            if not is_vague or finding.impact * fault.share >= MIN_IMPACT:
                yield finding


def _judged(
    model: "Model", expectations: Expectations, new: NewRows, field: Field, fault: Fault, used: bool
) -> AuditFinding:
    """Decide whether a column's fault is severe."""
    if fault.extreme and expectations.is_confirmed(field, fault.problem, new.sample):
        evidence = f"{fault.evidence} Labels showed such values to be real."
        fault = replace(fault, extreme=False, evidence=evidence)
    # The impact is what the rows lose without the column, or how far the cells move them if more.
    impact = expectations.reliance.get(field.name, 0.0) if used else 0.0
    if used and fault.extreme and fault.cells is not None:
        x = _thinned(new.sample[torch.from_numpy(fault.cells)])
        moved = blanking_effects(
            lambda x: expected(model.outputs(x, new.device)), x, [field.columns]
        )
        impact = max(impact, float(moved.square().sum(2).mean()) / expectations.variance)
        if (model.repaired(x) != x)[:, field.columns[0]].all():
            impact = 0.0
    if not impact:
        fault = replace(fault, evidence=f"{fault.evidence} It does not affect this model.")
    # One value in every row moves all the predictions the same way, so less of it matters.
    is_constant = fault.problem == faults.CODE and fault.share == 1
    severe = fault.extreme and impact >= (MIN_IMPACT / 10 if is_constant else MIN_IMPACT)
    return AuditFinding(field.name, fault, severe, round(fault.share * len(new.x)), impact, field)


def _thinned(x: torch.Tensor) -> torch.Tensor:
    return x[:: len(x) // MAX_PREDICTED_ROWS + 1]


def _of_novelty(expectations: Expectations, new: NewRows) -> Iterator[AuditFinding]:
    for block in expectations.blocks:
        if block.columns is None or new.has(block.columns):
            fault = block.compare(new.sample.numpy(), expectations.design_effect(block.name, new))
            examples = new.rows[list(fault.examples)]
            evidence = f"{fault.evidence} The most unusual, counting from 0: {_first(examples)}."
            fault = replace(fault, evidence=evidence, examples=examples.tolist())
            impact = expectations.reliance.get(block.name, float(block.columns is None))
            severe = fault.extreme and impact >= MIN_IMPACT
            yield AuditFinding(block.name, fault, severe, round(fault.share * len(new.x)), impact)


def _of_shortcuts(
    model: "Model", expectations: Expectations, new: NewRows, used_only: bool
) -> Iterator[AuditFinding]:
    """Check each suspect's correlation against training or, if it was relearnt, that domain."""
    if len(new.rows) < MIN_SHORTCUT_ROWS:
        return
    x = _thinned(new.sample)
    rows = min(len(x), len(new.rows) / expectations.design_effect(ALL_INPUTS, new))
    for shortcut in model.shortcut_models():
        findings = [model.predictor.findings[suspect.finding] for suspect in shortcut.suspects]
        if used_only and all(map(model.ignores, findings)):
            continue
        correlations = shortcut.correlations(model.predicted_rows(model.all_latents(x, new.device)))
        for suspect, finding, now in zip(shortcut.suspects, findings, correlations, strict=True):
            is_read = not model.representation.keeps_columns or new.has(finding.latents)
            if not (is_read and suspect.has_changed(now, rows)):
                continue
            name, used = model.name_of(finding), not model.ignores(finding)
            ends = (f"{end(suspect.correlations):.2f}" for end in (min, max))
            evidence = (
                f"Its correlation with the rest of the prediction was "
                f"{' to '.join(dict.fromkeys(ends))}, and is {now:.2f}. The model "
                f"{'uses' if used else 'ignores'} it. Adapting may learn what it means here."
            )
            fault = Fault(faults.SHORTCUT, 1.0, suspect.remaining(now) < 1 / 4, evidence)
            impact = expectations.reliance.get(name, 1.0) if used else 0.0
            severe = fault.extreme and impact >= MIN_IMPACT
            yield AuditFinding(name, fault, severe, len(new.x), impact)
