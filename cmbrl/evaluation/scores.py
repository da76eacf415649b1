"""Score a model's outputs on some rows, with intervals, and compare two models on the same rows."""

from functools import cached_property

import numpy as np
from torch import Tensor

from cmbrl.evaluation.metrics import Estimates, class_estimates, number_estimates
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows

NOT_COMPARED = ("calibration_slope", "mean_error")
"""Neither is better when it is larger, or smaller."""


def estimates(output: Array, y: Array, unit: float) -> Estimates:
    return number_estimates(output, y, unit) if y.dtype.kind == "f" else class_estimates(output, y)


def with_intervals(found: Estimates, group: Array) -> Json:
    """List the estimates' values, the number of rows, and the intervals, as metrics.json does."""
    values: Json = {name: estimate and estimate.value for name, estimate in found.items()}
    intervals = {name: estimate and estimate.interval(group) for name, estimate in found.items()}
    return {**values, "rows": len(group), "intervals": intervals}


class Scorer:
    def __init__(self, rows: Rows, target: Target) -> None:
        self.rows, self.unit, self.y = rows, target.std, as_array(rows.y)

    @cached_property
    def group(self) -> Array:
        return np.unique(self.rows.group.numpy(), return_inverse=True)[1]

    def domains(self) -> dict[str, Array]:
        """List the rows of each domain that has any."""
        u = self.rows.u.numpy()
        return {self.rows.domains[number]: (u == number).nonzero()[0] for number in np.unique(u)}

    def scores(self, output: Tensor) -> Json | None:
        """Score all the rows, and those of each domain. None if there are no rows."""
        if not len(self.y):
            return None
        values, domains = as_array(output), self.domains()
        whole = self._scores(values, np.arange(len(self.y)))
        each = {
            name: whole if len(domains) == 1 else self._scores(values, rows)
            for name, rows in domains.items()
        }
        return {**whole, "per_domain": each}

    def _scores(self, output: Array, rows: Array) -> Json:
        return with_intervals(estimates(output[rows], self.y[rows], self.unit), self.group[rows])

    def differences(self, output: Tensor, other: Tensor) -> Json | None:
        """Subtract the other model's metrics, and give each difference its paired interval."""
        if not len(self.y):
            return None
        own, theirs = (estimates(as_array(part), self.y, self.unit) for part in (output, other))
        found = {
            name: first - second
            for name in own
            if name not in NOT_COMPARED and (first := own[name]) and (second := theirs[name])
        }
        intervals = {name: estimate.interval(self.group) for name, estimate in found.items()}
        return {name: estimate.value for name, estimate in found.items()} | {"intervals": intervals}


def scores(output: Tensor, rows: Rows, target: Target) -> Json | None:
    return Scorer(rows, target).scores(output)


def headline_metric(task: str) -> str:
    return "r2" if task == "regression" else "accuracy"
