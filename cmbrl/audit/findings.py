"""Compare new rows with training, without labels. This sees the new domain, and `fit` does not.

A finding is severe if it goes well beyond what the training domains show among themselves, and
moves the predictions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cmbrl.adaptation.adaptation import Repair
from cmbrl.audit import faults
from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.expectations import Expectations
from cmbrl.audit.faults import Fault
from cmbrl.errors import InputError
from cmbrl.inputs.profile import Span
from cmbrl.inputs.reader import Field
from cmbrl.utils.outputs import as_array, blanked, expected
from cmbrl.utils.runtime import one_thread

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

FIELDS = ("column", "problem", "severity", "rows", "evidence")
CHANGED = "shortcut changed"
MATTERS, WORTH_LISTING = 0.01, 0.003
"""Shares of the prediction's variance."""
MISLEADS = 5
"""A column that the model hardly relies on must mislead it this many times as much to matter."""
IMPACT_ROWS, RELATION_ROWS, FEWEST_FOR_RELATIONS = 300, 3_000, 100
LEAST_CHANGE = 0.1
NAMED_EXAMPLES = 3
TRAIN_AGAIN = (
    "This model comes from cmbrl 0.1.0, which stored no summaries of its training rows. "
    "Train it again to {}."
)


@dataclass(frozen=True)
class Problem:
    column: str
    fault: Fault
    severe: bool
    rows: int
    impact: float = 0.0
    field: Field | None = None

    def __str__(self) -> str:
        return f"{self.column!r}, {self.fault.problem}: {self.fault.evidence}"


def as_frame(problems: list[Problem]) -> pd.DataFrame:
    rows = [
        (p.column, p.fault.problem, "high" if p.severe else "low", p.rows, p.fault.evidence)
        for p in problems
    ]
    return pd.DataFrame(rows, columns=list(FIELDS)).astype({"rows": int})


@one_thread()
def audit(model: "Model", new: TargetBatch, severe_only: bool = False) -> list[Problem]:
    """List what is wrong with the rows, the severe findings first and then by their effect."""
    if (expectations := model.expectations) is None:
        raise InputError(TRAIN_AGAIN.format("audit new rows"))
    if not len(new.rows):
        return []
    found = [
        *_of_columns(model, expectations, new, severe_only),
        *_of_blocks(expectations, new),
        *_of_shortcuts(model, new, severe_only),
    ]
    found = [problem for problem in found if problem.severe or not severe_only]
    return sorted(found, key=lambda problem: (not problem.severe, -problem.impact))


def _of_columns(
    model: "Model", expectations: Expectations, new: TargetBatch, severe_only: bool
) -> Iterator[Problem]:
    x, needed = new.sample.numpy(), {field.name: field for field in model.needed_fields()}
    repairs = model.adaptation.repairs if model.adaptation else []
    for field in needed.values():
        if not new.has(field.columns):
            fault = Fault(faults.ABSENT, 1.0, True, "The table lacks it, and the model needs it.")
            yield Problem(field.name, fault, True, len(new.x), 1.0, field)
    for profile in expectations.columns:
        field = profile.field
        if not new.has(field.columns) or (severe_only and field.name not in needed):
            continue
        for fault in faults.column_faults(profile, new.reading, new.rows, x):
            if severe_only and not fault.extreme:
                continue
            impact = 0.0
            if field.name in needed and not any(_mends(r, field, fault, model) for r in repairs):
                impact = _impact(model, expectations, new, field, fault)
            mild = fault.problem in (faults.SHIFT, faults.RANGE) and not fault.extreme
            if mild and impact < WORTH_LISTING:
                continue
            if not impact:
                fault = replace(fault, evidence=f"{fault.evidence} It does not affect this model.")
            severe, rows = fault.extreme and impact >= MATTERS, round(fault.share * len(new.x))
            yield Problem(field.name, fault, severe, rows, impact, field)


def scaled_code(model: "Model", field: Field, fault: Fault) -> float:
    """Give the scaled value of the cells that have the fault. An unread cell has 0."""
    values = np.full((1, len(model.preprocessing.scaler.centre)), np.nan)
    values[0, field.columns[0]] = np.nan if fault.code is None else fault.code
    return float(model.preprocessing.scaler(values)[0, field.columns[0]])


def _mends(repair: Repair, field: Field, fault: Fault, model: "Model") -> bool:
    same_column = fault.by_cell and repair.name == field.name
    return same_column and repair.code == scaled_code(model, field, fault)


def _impact(
    model: "Model", expectations: Expectations, new: TargetBatch, field: Field, fault: Fault
) -> float:
    """Measure what the model loses with the cells, or how far they mislead it if that is more."""
    lost = expectations.reliance.get(field.name, 0.0) * fault.share
    if fault.problem in (faults.EMPTY, faults.UNKNOWN) or not fault.extreme:
        return lost
    x = new.sample
    count = min(max(round(fault.share * len(x)), 1), len(x))
    if fault.problem == faults.CODE:
        x = x[x[:, field.columns[0]] == scaled_code(model, field, fault)]
    else:
        x = x[x[:, field.columns[0]].abs().topk(count).indices]
    x = x[:: len(x) // IMPACT_ROWS + 1]
    given, without = (
        expected(as_array(model.outputs(part, new.device)))
        for part in (x, blanked(x, field.columns))
    )
    misled = np.square(given - without).sum(1).mean() * fault.share / expectations.variance
    return max(lost, float(misled) / MISLEADS)


def _of_blocks(expectations: Expectations, new: TargetBatch) -> Iterator[Problem]:
    for block in expectations.blocks:
        if block.columns is None or new.has(block.columns):
            fault = block.compare(new.sample.numpy())
            examples = new.rows[fault.examples].tolist()
            named = ", ".join(map(str, examples[:NAMED_EXAMPLES]))
            evidence = f"{fault.evidence} The most unusual, counting from 0: {named}."
            impact = expectations.reliance.get(block.name, float(block.columns is None))
            fault = replace(fault, evidence=evidence, examples=examples)
            severe = fault.extreme and impact >= MATTERS
            yield Problem(block.name, fault, severe, round(fault.share * len(new.x)), impact)


def _of_shortcuts(model: "Model", new: TargetBatch, severe_only: bool) -> Iterator[Problem]:
    """Find the suspects whose correlation with the rest of the prediction has changed."""
    shortcut = model.shortcut
    if not shortcut or len(new.rows) < FEWEST_FOR_RELATIONS:
        return
    findings = [model.predictor.findings[suspect.finding] for suspect in shortcut.suspects]
    relearnt = model.adaptation.relations if model.adaptation else []
    if severe_only and not relearnt and all(finding.removed for finding in findings):
        return
    x = new.sample[:: len(new.rows) // RELATION_ROWS + 1]
    z = model.all_latents(x, new.device)
    output = model.predictor.outputs(z[:, model.blanket.selected])
    relations = shortcut.relations(shortcut.values(as_array(z)), as_array(output))
    for i, (suspect, finding) in enumerate(zip(shortcut.suspects, findings, strict=True)):
        if model.representation.vae is None and not new.has(finding.latents):
            continue
        before, now = [relearnt[i]] if relearnt else suspect.relations, relations[i]
        change = Span(0, min(before), max(before)).beyond(now) - 4 / len(x) ** 0.5
        if change > LEAST_CHANGE:
            used, usual = bool(relearnt) or not finding.removed, float(np.mean(before))
            turned = abs(usual) > LEAST_CHANGE and now * np.sign(usual) < -LEAST_CHANGE / 2
            gone = abs(usual) > 2 * LEAST_CHANGE and abs(now) < abs(usual) / 4
            span = " to ".join(dict.fromkeys(f"{end:.2f}" for end in (min(before), max(before))))
            evidence = (
                f"Its correlation with the rest of the prediction was {span}, and is {now:.2f}. "
                + ("The model uses it." if used else "The model ignores it.")
                + " Adapting may learn what it means here."
            )
            fault = Fault(CHANGED, 1.0, turned or gone, evidence)
            name = model.name_of(finding)
            reliance = model.expectations.reliance.get(name, 1.0) if model.expectations else 1.0
            severe = used and fault.extreme and reliance >= MATTERS
            yield Problem(name, fault, severe, len(new.x), change * used)
