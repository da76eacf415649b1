"""Score a model's outputs on some rows, with intervals, and compare two models on the same rows."""

from functools import cached_property

import numpy as np
from torch import Tensor

from cmbrl.evaluation.intervals import Estimate
from cmbrl.evaluation.metrics import Estimates, class_estimates, number_estimates
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import too_small
from cmbrl.utils.rows import Rows

NOT_COMPARED = ("calibration_slope", "mean_error", "prevalence")
"""None is better when it is larger, or smaller."""
NAMED_IN_POOL = 5


def estimates(
    output: Array,
    y: Array,
    unit: float,
    weight: Array | None = None,
    threshold: float | Array | None = None,
    fixed: bool = False,
) -> Estimates:
    """A `fixed` model gives the best single answer: the commonest class of these very rows."""
    weight = np.ones(len(y)) if weight is None else weight
    if y.dtype.kind == "f":
        return number_estimates(output, y, unit, weight)
    answers = output.argmax(1) if threshold is None else 1 * (expected(output)[:, 1] >= threshold)
    if fixed:
        answers = np.full(
            len(y), np.bincount(y, weight, output.shape[1])[: output.shape[1]].argmax()
        )
    return class_estimates(output, y, weight, answers)


def with_intervals(found: Estimates, group: Array, level: float = 0.05) -> Json:
    """List the values, the numbers of rows and groups, and the intervals, as metrics.json does."""
    people, group = np.unique(group, return_inverse=True)
    values: Json = {name: estimate and estimate.value for name, estimate in found.items()}
    intervals = {name: own and own.interval(group, level) for name, own in found.items()}
    return {**values, "rows": len(group), "groups": len(people), "intervals": intervals}


class Scorer:
    """Scores outputs for some rows. `regions` are their prediction intervals or sets."""

    def __init__(
        self,
        rows: Rows,
        target: Target,
        threshold: float | Array | None = None,
        fixed: bool = False,
    ) -> None:
        self.fixed = fixed
        self.rows, self.unit, self.y = rows, target.std, as_array(rows.y)
        self.weight = np.ones(len(rows)) if rows.weight is None else as_array(rows.weight)
        self.threshold = None if threshold is None else np.broadcast_to(threshold, len(rows))

    @cached_property
    def group(self) -> Array:
        return np.unique(self.rows.group.numpy(), return_inverse=True)[1]

    def domains(self) -> dict[str, Array]:
        """List the rows of each domain that has any."""
        u = self.rows.u.numpy()
        return {self.rows.domains[number]: (u == number).nonzero()[0] for number in np.unique(u)}

    def shareable_domains(self) -> dict[str, Array]:
        """Pool the domains of so few people that their scores would give them away."""
        domains = self.domains()
        if not (small := too_small(domains, self.group)):
            return domains
        rest = len(small) - NAMED_IN_POOL
        name = " + ".join(small[:NAMED_IN_POOL] + [f"{rest:,} more"] * (rest > 0))
        pooled = np.sort(np.concatenate([domains.pop(own) for own in small]))
        return domains | {name: pooled}

    def estimates(
        self, output: Array, rows: Array | slice = slice(None), regions: Array | None = None
    ) -> Estimates:
        y, weight = self.y[rows], self.weight[rows]
        threshold = None if self.threshold is None else self.threshold[rows]
        found = estimates(output[rows], y, self.unit, weight, threshold, self.fixed)
        if regions is None:
            return found
        own = regions[rows]
        if self.rows.classes is None:
            covered = (own[:, 0] <= y) & (y <= own[:, 1])
            name, size = "interval_width", (own[:, 1] - own[:, 0]) * self.unit
        else:
            covered = (own & (np.arange(own.shape[1]) == y[:, None])).any(1)
            name, size = "set_size", own.sum(1)
        found["coverage"] = Estimate.mean(covered.astype(float), "share", weight=weight)
        return found | {name: Estimate.mean(size, "positive", weight=weight)}

    def part(self, output: Array, rows: Array, regions: Array | None = None) -> Json:
        """Score the rows at those positions."""
        return with_intervals(self.estimates(output, rows, regions), self.group[rows])

    def scores(self, output: Tensor, regions: Array | None = None) -> Json | None:
        """Score all the rows, and those of each domain. None if there are no rows."""
        if not len(self.y):
            return None
        values, domains = as_array(output), self.shareable_domains()
        whole = self.part(values, np.arange(len(self.y)), regions)
        each = {
            name: whole if len(domains) == 1 else self.part(values, rows, regions)
            for name, rows in domains.items()
        }
        return {**whole, "per_domain": each}

    def differences(self, output: Tensor, other: Tensor, by: "Scorer | None" = None) -> Json | None:
        """Subtract the other model's metrics, and give each difference its paired interval.

        `by` scores the other model, if it has a threshold of its own.
        """
        if not len(self.y):
            return None
        own, theirs = self.estimates(as_array(output)), (by or self).estimates(as_array(other))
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
