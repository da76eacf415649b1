"""The interface of a learner, and cross-validation with one.

A learner fits a model on each of some sets of rows, and those models then predict as an ensemble.
An output is a row of logits for classes, and one standardised number for regression.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import CHUNK_ROWS, Curve
from cmbrl.utils.folds import Folds, Splits, in_latest_period
from cmbrl.utils.outputs import observed, row_errors
from cmbrl.utils.rows import Rows


class Ensemble(ABC):
    """The fitted models, whose outputs are averaged."""

    reads_batch: ClassVar[bool] = False
    """Whether a row's output depends on the other rows, which it takes to be of one domain."""

    @abstractmethod
    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Predict for (rows, latents), on the CPU. With `fold`, that model predicts alone."""


@dataclass(frozen=True)
class Networks(Ensemble):
    """Perceptrons of any depth, whose outputs are averaged. Linear models are stored so too."""

    network: MLP

    @classmethod
    def constant(cls, rows: Rows) -> Self:
        """Predict the base rate, whatever the latents."""
        bias = base_rate(rows)[None, None]
        return cls(MLP.of_layers([(bias.new_zeros(1, rows.x.shape[1], bias.shape[2]), bias)]))

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        network, parts = self.network.cpu(), z.split(CHUNK_ROWS)
        members = network.members
        if fold is not None:  # A constant has one member for all folds.
            return torch.cat([network(part, fold % members) for part in parts])
        return torch.cat([network(part.expand(members, -1, -1)).mean(0) for part in parts])


class Fit(NamedTuple):
    """What a learner returns."""

    ensemble: Ensemble
    curve: Curve
    """The held-out loss by step, round or penalty. Empty if no rows were held out."""


class Learner(ABC):
    """A way to fit models, with its options. It holds nothing that was learnt."""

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
        """Fix the number of steps, or the penalty, that the held-out rows chose in that fit.

        The result is meant for `growth` times as many rows as each of those models had.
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


class CrossValidated(NamedTuple):
    """A fit on folds, with each row's output from the model that did not see it."""

    ensemble: Ensemble
    curve: Curve
    out_of_fold: Tensor
    """On the CPU."""
    folds: Folds


def fit_or_constant(learner: Learner, rows: Rows, splits: Splits, seed: int) -> Fit:
    """Fit the learner, or predict the base rate if there is no column to learn from.

    Among periods only the latest one stops the training, since no model has seen a later one.
    """
    if not rows.x.shape[1]:
        return Fit(Networks.constant(rows), [])
    if rows.hints.time_ordered:
        latest = in_latest_period(rows.u)
        stopping = [part[latest[part]] for part in splits.held_out]
        splits = Splits(splits.training, stopping) if all(map(len, stopping)) else splits
    return learner.fit(rows, splits, seed)


def cross_validate(learner: Learner, rows: Rows, folds: Folds, seed: int) -> CrossValidated:
    """Fit a model for each fold, and predict the rows that it held out."""
    ensemble, curve = fit_or_constant(learner, rows, folds, seed)
    return CrossValidated(ensemble, curve, out_of_fold(ensemble, rows, folds), folds)


def out_of_fold(ensemble: Ensemble, rows: Rows, folds: Folds) -> Tensor:
    """Predict each row by the model that did not see it."""
    found = []
    for number, part in enumerate(folds.held_out):
        outputs = partial(ensemble.outputs, fold=number)
        x, u = rows.x[part.to(rows.x.device)].cpu(), rows.u.cpu()[part.cpu()]
        found.append(domain_by_domain(outputs, x, u) if ensemble.reads_batch else outputs(x))
    return folds.in_row_order(found).cpu()


def refit(learner: Learner, tried: CrossValidated, rows: Rows, seed: int) -> Ensemble:
    """Fit on all these rows, at the complexity that cross-validation chose.

    A learner that cannot do without held-out rows is fitted on folds of them, whose average has
    then learnt from every row too.
    """
    if learner.needs_held_out:
        return fit_or_constant(learner, rows, Folds(rows, tried.folds.count, seed), seed).ensemble
    growth = len(rows) * tried.folds.count / sum(map(len, tried.folds.training))
    fixed = learner.fixed_at(Fit(tried.ensemble, tried.curve), growth)
    return fit_or_constant(fixed, rows, Splits.whole(rows, fixed.restarts), seed).ensemble
