"""Measure how far a prediction follows a nuisance among rows with the same label.

    prediction = a(label) + b(nuisance) + noise,    share = Var b / Var prediction.

This is a fixed-effects analysis of variance. It knows nothing of how the nuisance was removed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.nn.cells import weights_of
from cmbrl.shortcuts.probe import PRIOR_ROWS, label_columns, within_label
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

TOLERANCE = 0.03
"""Where the label is predicted with an accuracy of 80%, this share costs a group about 6 points."""
MAX_ROWS, DRAWS = 10_000, 100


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
        self.columns, self.width = torch.cat([rows.x, given], 1).double(), rows.x.shape[1]
        self.weight, self.variance = weights_of(rows), variance
        centred = self.columns[:, self.width :] - self.weight @ given.double()
        self.ridge = (centred.T * self.weight) @ centred * PRIOR_ROWS / max(len(rows), 1)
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
        if not len(self.value):
            return 0.0
        w = (self.weight if weight is None else weight)[:, None]
        totals = _sums(w, self.value)
        within = self.columns - (_sums(w * self.columns, self.value) / totals)[self.value]
        products = (w * within[:, self.width :]).T @ within
        slopes = (
            torch.linalg.pinv(products[:, self.width :] + self.ridge, rtol=1e-9)
            @ products[:, : self.width]
        )
        residual = self.columns[:, : self.width] - self.columns[:, self.width :] @ slopes
        residual -= (w * residual).sum(0) / w.sum()
        by_person = _sums(w * pad(residual, (1, 0), value=1), self.pair)
        same_person = _sums(by_person.square(), self.value_of_pair)
        across = ((_sums(by_person, self.value_of_pair).square() - same_person) / totals).sum(0)
        return float((across[1:].sum() / (across[0] * self.variance).clamp(min=1e-12)).clamp(0, 1))

    def interval(self) -> list[float]:
        """Give a 95% interval of the share, by the Bayesian bootstrap over people."""
        draws = torch.empty(DRAWS, self.people.count)
        draws.exponential_(generator=torch_generator(0, "bootstrap"))
        shares = torch.tensor([self.share(self.weight * own[self.people.index]) for own in draws])
        return shares.quantile(torch.tensor([0.025, 0.975])).tolist()


def variance_of(values: Tensor, rows: Rows) -> float:
    """Add up the columns' variances, under the rows' weights."""
    weight, values = weights_of(rows), values.double()
    return float(weight @ (values - weight @ values).square().sum(1))


def _sums(values: Tensor, index: Tensor) -> Tensor:
    return values.new_zeros(int(index.max()) + 1, values.shape[1]).index_add_(0, index, values)
