"""Measure how far a prediction follows a nuisance among rows with the same label.

    prediction = a(label) + b(nuisance) + noise,    share = Var b / Var prediction.

This is a fixed-effects analysis of variance. It knows nothing of how the nuisance was removed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cmbrl.utils.adjustment import label_columns, variance_of, weights_of, within_label
from cmbrl.utils.groups import MIN_GROUPS, Groups, sums_by
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

TOLERANCE = 0.03
"""Where the label is predicted with an accuracy of 80%, this share costs a group about 6 points."""
MAX_ROWS = 10_000
PRIOR_ROWS = 50
"""The ridge penalty, as a number of rows."""


@dataclass(frozen=True)
class Reliance:
    """The share of the held-out prediction's variance that a nuisance explains."""

    before: float
    """Of a quick model that may lean on it."""
    after: float
    interval: list[float]
    """Of `after`, at 95%."""

    @property
    def is_left(self) -> bool:
        return self.after > TOLERANCE and self.interval[0] > 0


class ValueEffects:
    """Estimates Var b in `rows.x = a(given) + b(value) + noise`, as a share of some variance.

    It averages the products of two people's residuals at the same value. So neither many values nor
    one person's many rows inflate it. A ridge penalty keeps `a` steady where few rows are known, so
    take out of `rows.x` first what `given` explains in all rows.
    """

    def __init__(self, rows: Rows, given: Tensor, value: Tensor, variance: float) -> None:
        self.x, self.given = rows.x.double(), given.double()
        self.weight, self.variance = weights_of(rows), variance
        centred = self.given - self.weight @ self.given
        self.penalty = (centred.T * self.weight) @ centred * PRIOR_ROWS / max(len(rows), 1)
        distinct, self.value = value.unique(return_inverse=True)
        # Where each value is one group's, such as a site's, only rows can be compared.
        are_shared = len(torch.stack([value, rows.group]).T.unique(dim=0)) > len(distinct)
        self.people = Groups.at_least(MIN_GROUPS if are_shared else len(rows), rows.group)
        pairs = self.value * self.people.count + self.people.index
        pairs, self.pair = pairs.unique(return_inverse=True)
        self.value_of_pair = pairs // self.people.count

    @classmethod
    def on_prediction(cls, rows: Rows, value: Tensor) -> "ValueEffects":
        """`rows.x` holds outputs, and `value` numbers the nuisance's values, with -1 for unknown.

        A prediction that hardly varies is measured against a share of the label's variance.
        """
        rows = rows.to(CPU).with_x(expected(rows.x.cpu()))
        label = observed(rows.y, rows.classes or 1)
        variance = max(variance_of(rows.x, rows), TOLERANCE * variance_of(label, rows))
        known = (value >= 0).nonzero()[:, 0]
        known = known[torch.randperm(len(known), generator=torch_generator(0, "known"))[:MAX_ROWS]]
        rows = rows.with_x(within_label(rows.x, rows))
        return cls(rows.take(known), label_columns(rows)[known], value[known], variance)

    def share(self, weight: Tensor | None = None) -> float:
        """Estimate the share, under the rows' own weights or under others."""
        if not len(self.value):
            return 0.0
        weight = (self.weight if weight is None else weight)[:, None]
        totals = sums_by(self.value, weight)
        within = self.given - (sums_by(self.value, weight * self.given) / totals)[self.value]
        inverse = torch.linalg.pinv((weight * within).T @ within + self.penalty, rtol=1e-9)
        residual = self.x - self.given @ (inverse @ ((weight * within).T @ self.x))
        residual -= (weight * residual).sum(0) / weight.sum()

        def products_across_people(values: Tensor) -> Tensor:
            by_person = sums_by(self.pair, values)
            everyone = sums_by(self.value_of_pair, by_person).square()
            return ((everyone - sums_by(self.value_of_pair, by_person.square())) / totals).sum()

        scale = (products_across_people(weight) * self.variance).clamp(min=1e-12)
        return float((products_across_people(weight * residual) / scale).clamp(0, 1))

    def interval(self) -> list[float]:
        """Give a 95% interval of the share, by the Bayesian bootstrap over people."""
        draws = torch.empty(100, self.people.count)
        draws.exponential_(generator=torch_generator(0, "bootstrap"))
        shares = torch.tensor([self.share(self.weight * own[self.people.index]) for own in draws])
        return shares.quantile(torch.tensor([0.025, 0.975])).tolist()

    def exceeds(self, share: float) -> bool:
        """Whether the estimate is over that share, and significantly over zero."""
        return self.share() > share and self.interval()[0] > 0


def measure_reliance(nuisance: Nuisance, before: Rows, after: Rows) -> Reliance:
    """Measure two models' reliance on a nuisance. The rows' x holds their held-out outputs."""
    plain = ValueEffects.on_prediction(before, nuisance.distinct(before.origin))
    final = ValueEffects.on_prediction(after, nuisance.distinct(after.origin))
    return Reliance(plain.share(), final.share(), final.interval())
