"""What every learner does: fit a model on each of some sets of rows, which then predict together.

An output is a row of logits for classes, and one standardised number for regression.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from cmbrl.nn.crossfit import Curve
from cmbrl.utils.folds import Splits
from cmbrl.utils.outputs import observed, row_errors
from cmbrl.utils.rows import Rows


class Ensemble(ABC):
    """The fitted models, whose outputs are averaged."""

    reads_batch: ClassVar[bool] = False
    """Whether a row's output depends on the other rows, which it takes to be of one domain."""

    @abstractmethod
    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Predict for (rows, latents), on the CPU. With `fold`, that model predicts alone."""


class Fit(NamedTuple):
    ensemble: Ensemble
    curve: Curve
    """The held-out loss by step, round or penalty. Empty if no rows were held out."""


class Learner(ABC):
    name: str
    needs_domains = False
    """Whether it does no more than ordinary training when there is one domain."""
    needs_held_out = False
    """Whether its best step in one fit says nothing of the next, as in an adversarial game."""
    restarts = 1
    """How many models to average in a fit on all rows."""

    @abstractmethod
    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        """Fit a model for each split, by the rows' weights.

        Held-out rows, if there are any, stop the training at their lowest loss.
        """

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        """Return a learner that needs no held-out rows to be as complex as that fit.

        It is meant for `growth` times as many rows as each of those models had.
        """
        return self


def domain_by_domain(outputs: Callable[[Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
    """Compute the outputs for each domain's rows apart, for an ensemble that reads its batch."""
    order = u.argsort(stable=True)
    parts = x[order].split(u.unique(return_counts=True)[1].tolist())
    return torch.cat([outputs(part) for part in parts])[order.argsort()]


def squared_error(output: Tensor, rows: Rows) -> float:
    """Compute the mean squared error, or for classes the Brier score."""
    errors = row_errors(output, rows.y)
    return float(errors.mean() if rows.weight is None else errors @ rows.weight / rows.weight.sum())


def base_rate(rows: Rows) -> Tensor:
    """Compute the best constant output: the log class frequencies, or the mean."""
    weight = rows.x.new_ones(len(rows)) if rows.weight is None else rows.weight
    mean = weight @ observed(rows.y, rows.classes or 1) / weight.sum()
    return mean if rows.classes is None else mean.clamp(min=1 / len(rows)).log()
