"""What every learner can do: fit on folds, give out-of-fold outputs, and be saved and loaded.

An output is a row of logits for classes, and one standardised number for regression.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from torch import Tensor

from cmbrl.nn.crossfit import Curve
from cmbrl.nn.folds import Folds
from cmbrl.rows import Rows
from cmbrl.storage import Json, Trust


class Ensemble(ABC):
    """The fitted models of all the folds, which predict together."""

    kind: ClassVar[str]
    """Names the class in a stored model."""

    @abstractmethod
    def outputs(self, z: Tensor) -> Tensor:
        """Predict for (rows, latents), on the CPU."""

    @abstractmethod
    def save(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        """Write any files whose names start with `stem`, and return what `load` takes."""

    @classmethod
    @abstractmethod
    def load(
        cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust
    ) -> Self: ...


@dataclass(frozen=True)
class Fit:
    ensemble: Ensemble
    out_of_fold: Tensor
    """Each training row's output from the model that did not see it."""
    curve: Curve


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

    def for_a_selection_of(self, rows: Rows, folds: Folds, seed: int) -> "Learner":
        """Adjust to latents that will be selected, partly by luck, from the many in `rows`."""
        return self


def base_rate(rows: Rows) -> Tensor:
    """Compute the best constant output: the log class frequencies, or the mean."""
    if rows.classes is None:
        return rows.y.mean()[None]
    return (rows.y.bincount(minlength=rows.classes).clamp(min=1) / len(rows)).log()
