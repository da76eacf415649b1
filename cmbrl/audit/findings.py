"""Compare new rows with training, without labels. This sees the new domain, and `fit` does not.

A finding is severe if it goes well beyond what the training domains show among themselves, and
moves the predictions of the rows that have it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.audit import faults
from cmbrl.audit.batch import Predicts, TargetBatch
from cmbrl.audit.expectations import ALL_INPUTS, Expectations
from cmbrl.audit.faults import Fault
from cmbrl.audit.relations import Relation
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.utils.outputs import blanked, expected
from cmbrl.utils.runtime import one_thread

FIELDS = ("column", "problem", "severity", "rows", "evidence")
NO_VALUE = "empty row"
MIN_IMPACT = 0.01
"""The mean squared change in the affected rows' predictions, over the variance of predictions."""
IMPACT_ROWS = 300
TRAIN_AGAIN = (
    "This model comes from cmbrl 0.1.0, which stored no summaries of its training rows. "
    "Train it again to {}."
)


class Audited(Predicts, Protocol):
    @property
    def expectations(self) -> Expectations | None: ...

    def repaired(self, x: Tensor) -> Tensor: ...

    def relations(self, new: TargetBatch, used_only: bool) -> Iterable[tuple[str, bool, Relation]]:
        """Give each suspect's name, whether the model uses it, and its relation in these rows."""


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
def audit(model: Audited, new: TargetBatch, severe_only: bool = False) -> list[Problem]:
    """List what is wrong with the rows, the severe findings first and then by their effect."""
    if (expectations := model.expectations) is None:
        raise InputError(TRAIN_AGAIN.format("audit new rows"))
    if not len(new.rows):
        return []
    found = [
        *empty_rows(model, new, expectations.empty_rows),
        *_of_columns(model, expectations, new, severe_only),
        *_of_blocks(expectations, new),
    ]
    independent = len(new.rows) / expectations.design_effect(ALL_INPUTS, new)
    for name, used, measured in model.relations(new, severe_only):
        relation = measured._replace(rows=min(measured.rows, independent))
        if relation.changed:
            fault, impact = relation.fault(used), expectations.reliance.get(name, 1.0) * used
            severe = fault.extreme and impact >= MIN_IMPACT
            found.append(Problem(name, fault, severe, len(new.x), impact))
    found = [problem for problem in found if problem.severe or not severe_only]
    return sorted(found, key=lambda problem: (not problem.severe, -problem.impact))


def empty_rows(model: Predicts, new: TargetBatch, usual: float = 0.0) -> list[Problem]:
    """Find the rows in which the model can read nothing. More than the usual share are severe."""
    fields = model.needed_fields()
    rows: Array = np.empty(0, dtype=int)
    if not model.preprocessing.reader.fields:
        blank = np.isnan(new.reading.values[:, :1]).nonzero()[0]
        blank = blank[np.isnan(new.reading.values[blank]).all(1)]
        rows = np.setdiff1d(blank, list(new.reading.problems)).astype(int)
    elif fields:
        rows = new.rows_without(fields)
    if not len(rows):
        return []
    evidence = (
        f"{len(rows):,} of {len(new.x):,} rows have no value that the model uses, so their "
        f"prediction says nothing about them. The first, counting from 0: {_first(rows)}."
    )
    fault = Fault(NO_VALUE, len(rows) / len(new.x), len(rows) > usual * len(new.x), evidence)
    return [Problem(ALL_INPUTS, fault, fault.extreme, len(rows), 1.0)]


def _first(rows: Iterable[int]) -> str:
    return ", ".join(map(str, list(rows)[:3]))


def _of_columns(
    model: Audited, expectations: Expectations, new: TargetBatch, severe_only: bool
) -> Iterator[Problem]:
    x, needed = new.sample.numpy(), {field.name: field for field in model.needed_fields()}
    for field in needed.values():
        if not new.has(field.columns):
            fault = Fault(faults.ABSENT, 1.0, True, "The table lacks it, and the model needs it.")
            yield Problem(field.name, fault, True, len(new.x), 1.0, field)
    profiles = [
        profile
        for profile in expectations.columns
        if new.has(profile.field.columns) and (profile.field.name in needed or not severe_only)
    ]
    found = {
        own.field.name: faults.column_faults(
            own, new.reading, new.rows, x, expectations.design_effect(own.field.name, new)
        )
        for own in profiles
    }
    suspects = [name for name, own in found.items() if own]
    for name, other in faults.swapped(profiles, suspects, new.reading, new.rows).items():
        # `predict` reads only the columns that it needs, and must come to the same verdict.
        extreme = other in needed or any(fault.extreme for fault in found[name])
        evidence = f"Its values are those that {other!r} had in training, and the reverse."
        found[name] = [Fault(faults.SWAPPED, 1.0, extreme, evidence, np.ones(len(x), dtype=bool))]
    for field in (profile.field for profile in profiles):
        for fault in found[field.name]:
            if fault.extreme and expectations.is_confirmed(field, fault.problem, x):
                evidence = f"{fault.evidence} Labels showed such values to be real."
                fault = replace(fault, extreme=False, evidence=evidence)
            impact = _impact(model, expectations, new, field, fault) if field.name in needed else 0
            # One value in every row moves all the predictions the same way, so less of it matters.
            constant = fault.problem == faults.CODE and fault.share == 1
            severe = fault.extreme and impact >= MIN_IMPACT / (10 if constant else 1)
            vague = fault.problem in (faults.SHIFT, faults.RANGE) and not fault.extreme
            if vague and impact * fault.share < MIN_IMPACT / 3:
                continue
            if not impact:
                fault = replace(fault, evidence=f"{fault.evidence} It does not affect this model.")
            yield Problem(field.name, fault, severe, round(fault.share * len(new.x)), impact, field)


def _impact(
    model: Audited, expectations: Expectations, new: TargetBatch, field: Field, fault: Fault
) -> float:
    """Measure what those rows lose with the cells, or how far the cells move them if more."""
    lost = expectations.reliance.get(field.name, 0.0)
    if fault.cells is None or not fault.extreme:
        return lost
    x = new.sample[torch.from_numpy(fault.cells)]
    x = x[:: len(x) // IMPACT_ROWS + 1]
    if (model.repaired(x) != x)[:, field.columns[0]].all():
        return 0.0
    both = model.outputs(torch.cat([x, blanked(x, field.columns)]), new.device)
    given, without = expected(both).split(len(x))
    return max(lost, float((given - without).square().sum(1).mean()) / expectations.variance)


def _of_blocks(expectations: Expectations, new: TargetBatch) -> Iterator[Problem]:
    for block in expectations.blocks:
        if block.columns is None or new.has(block.columns):
            fault = block.compare(new.sample.numpy(), expectations.design_effect(block.name, new))
            examples = new.rows[fault.examples].tolist()
            evidence = f"{fault.evidence} The most unusual, counting from 0: {_first(examples)}."
            impact = expectations.reliance.get(block.name, float(block.columns is None))
            fault = replace(fault, evidence=evidence, examples=examples)
            severe = fault.extreme and impact >= MIN_IMPACT
            yield Problem(block.name, fault, severe, round(fault.share * len(new.x)), impact)
