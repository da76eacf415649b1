"""Do without the columns, or the cells, that the audit finds broken."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cmbrl.adaptation.adaptation import Repair, Step
from cmbrl.audit import faults
from cmbrl.audit.findings import Problem, scaled_code
from cmbrl.inputs.dataset import Array

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

STEP = "broken column"
MOSTLY = 0.9


def plan_repairs(model: "Model", problems: list[Problem]) -> tuple[list[Repair], list[Step]]:
    repairs, steps = [], []
    for problem in problems:
        field, fault = problem.field, problem.fault
        if field is None or not problem.severe:
            continue
        if fault.problem == faults.RANGE and fault.share < 0.5:
            steps.append(Step(STEP, False, None, f"{problem} Most values are sound, so it stays."))
            continue
        whole = not fault.by_cell or fault.share > MOSTLY
        repairs.append(
            Repair(field.name, field.columns, None if whole else scaled_code(model, field, fault))
        )
        action = "It is no longer read" if whole else "Those cells are no longer read"
        advice = "Mending the data would be better."
        steps.append(Step(STEP, True, None, f"{problem} {action}. {advice}"))
    broken = {column for repair in repairs for column in repair.columns}
    return [replace(r, weights=_regression(model, r.columns, broken)) for r in repairs], steps


def _regression(model: "Model", columns: list[int], broken: set[int]) -> Array | None:
    """Regress those columns on the sound ones that the model uses, from their covariance."""
    covariance = model.rehearsal.covariance if model.rehearsal else None
    if covariance is None or model.representation.vae is not None:
        return None
    position = {column: i for i, column in enumerate(model.blanket.selected)}
    sound = [column for column in model.used if column not in broken]
    rows = [position[column] for column in sound]
    # Columns relate less closely in a new domain, so the regression is shrunk firmly.
    gram = covariance[np.ix_(rows, rows)] + np.eye(len(rows))
    weights = np.zeros((model.blanket.latents, len(columns)), dtype=np.float32)
    for i, column in enumerate(columns):
        if column in position:
            weights[sound, i] = np.linalg.solve(gram, covariance[rows, position[column]])
    return weights
