"""What every learner can do: fit on folds, give out-of-fold outputs, and be saved and loaded.

An output is a row of logits for classes, and one standardised number for regression.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.nn.crossfit import Curve
from cmbrl.storage.records import Json, Trust
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows


class Ensemble(ABC):
    """The fitted models of all the folds, which predict together."""

    kind: ClassVar[str]
    """Names the class in a stored model."""
    reads_batch: ClassVar[bool] = False
    """Whether a row's output depends on the other rows, which it takes to be of one domain."""

    @abstractmethod
    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Predict for (rows, latents), on the CPU. With `fold`, its model predicts alone."""

    @abstractmethod
    def save(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        """Write any files whose names start with `stem`, and return what `load` takes."""

    @classmethod
    @abstractmethod
    def load(
        cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust
    ) -> Self: ...


@dataclass(frozen=True)
class Trial:
    """Models that were each trained without some of the training domains."""

    origin: Tensor
    """Of the rows that took part."""
    fold: Tensor
    """For each of those rows, the model that did not see its domain."""
    predict: Callable[[Tensor, int], Tensor]
    """Computes one model's outputs, from the inputs of the final ensemble."""
    error: float
    """The `squared_error` on the domains that were left out."""


@dataclass(frozen=True)
class Fit:
    ensemble: Ensemble
    out_of_fold: Tensor
    """Each training row's output from the model that did not see it."""
    curve: Curve
    trial: Trial | None = None

    @property
    def left_out_error(self) -> float | None:
        return None if self.trial is None else self.trial.error


class Learner(ABC):
    name: str
    needs_domains = False
    """Whether it does no more than ordinary training when there is one domain."""

    @abstractmethod
    def fit(self, rows: Rows, folds: Folds, seed: int, offset: Tensor | None = None) -> Fit:
        """Fit a model on each fold's training rows.

        `offset` is another model's output for each row: logits, or a Gaussian's mean and
        log-variance. The learner then learns only what that leaves unexplained (a product of
        experts). Its outputs do not include the offset.
        """

    def takes_offset(self, rows: Rows) -> bool:
        return True

    def fit_selection(
        self, rows: Rows, selections: list[list[int]], folds: Folds, seed: int
    ) -> tuple[list[int], Fit]:
        """Fit on one of several sets of columns, and say which.

        Each set holds the one before it. The first is the blanket, which is the usual choice.
        """
        return selections[0], self.fit(rows.with_columns(selections[0]), folds, seed)


def domain_by_domain(outputs: Callable[[Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
    """Compute the outputs for each domain's rows apart, for an ensemble that reads its batch."""
    order = u.argsort(stable=True)
    parts = x[order].split(u.unique(return_counts=True)[1].tolist())
    return torch.cat([outputs(part) for part in parts])[order.argsort()]


def expected(output: Tensor, classes: int | None) -> Tensor:
    """Turn outputs into the expected number, or the probability of each class."""
    return output if classes is None else output.softmax(-1)


def truth(rows: Rows) -> Tensor:
    """Give y as a column, or as an indicator for each class."""
    return rows.y[:, None] if rows.classes is None else one_hot(rows.y, rows.classes).float()


def squared_error(output: Tensor, rows: Rows) -> float:
    """Compute the mean squared error, or for classes the Brier score."""
    return float((expected(output, rows.classes) - truth(rows)).square().sum(1).mean())


def base_rate(rows: Rows) -> Tensor:
    """Compute the best constant output: the log class frequencies, or the mean."""
    if rows.classes is None:
        return rows.y.mean()[None]
    return (rows.y.bincount(minlength=rows.classes).clamp(min=1) / len(rows)).log()
