"""Score a model's outputs on some rows, with intervals, and compare two models on the same rows."""

import numpy as np
from torch import Tensor

from cmbrl.evaluation.intervals import ALPHA, Estimate
from cmbrl.evaluation.metrics import Estimates, estimates
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.privacy import too_small
from cmbrl.utils.rows import Rows

NOT_COMPARED = ("calibration_slope", "mean_error", "prevalence")
"""Neither a higher nor a lower value of these is always better."""
NAMED_IN_POOL = 5


def with_intervals(found: Estimates, group: Array, alpha: float = ALPHA) -> Json:
    """List the values, the numbers of rows and groups, and the intervals, as metrics.json does."""
    people, group = np.unique(group, return_inverse=True)
    values: Json = {name: own.value if own else None for name, own in found.items()}
    intervals = {name: own.interval(group, alpha) if own else None for name, own in found.items()}
    return {**values, "rows": len(group), "groups": len(people), "intervals": intervals}


class Scorer:
    """Scores outputs for some rows. `regions` are the prediction intervals or sets of those rows.

    `threshold` and `fixed` say how outputs become answers, as in `estimates`.
    """

    def __init__(
        self,
        rows: Rows,
        target: Target,
        threshold: float | Array | None = None,
        fixed: bool = False,
    ) -> None:
        self.rows = rows
        self.y = as_array(rows.y)
        self.unit = target.std
        self.group = np.unique(rows.group.numpy(), return_inverse=True)[1]
        self.weight = np.ones(len(rows)) if rows.weight is None else as_array(rows.weight)
        self.threshold = None if threshold is None else np.broadcast_to(threshold, len(rows))
        self.fixed = fixed

    def domains(self) -> dict[str, Array]:
        """List the rows of each domain that has any."""
        u = self.rows.u.numpy()
        return {self.rows.domains[number]: (u == number).nonzero()[0] for number in np.unique(u)}

    def shareable_domains(self) -> dict[str, Array]:
        """Pool the domains of so few people that their scores would give them away."""
        domains = self.domains()
        if not (small := too_small(domains, self.group)):
            return domains
        name = " + ".join(small[:NAMED_IN_POOL])
        if len(small) > NAMED_IN_POOL:
            name += f" + {len(small) - NAMED_IN_POOL:,} more"
        pooled = np.sort(np.concatenate([domains.pop(own) for own in small]))
        return domains | {name: pooled}

    def estimates(
        self, output: Array, rows: Array | slice = slice(None), regions: Array | None = None
    ) -> Estimates:
        """Estimate the metrics of the rows at those positions, and the regions' coverage."""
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
        found: Estimates = {}
        for name, first in own.items():
            second = theirs[name]
            if name not in NOT_COMPARED and first and second:
                found[name] = first - second
        differences = with_intervals(found, self.group)
        return {name: differences[name] for name in [*found, "intervals"]}
