"""A data set as it arrives, in the user's own labels and units, with its groups and weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Union

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmbrl.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Array = NDArray[Any]

DATA_URL = "data:image/"
"""An image may stand in place of its path, in base64, as a client of a served model needs."""


@dataclass(frozen=True)
class ImageFiles:
    """Inputs that are image files, one for each row."""

    paths: Array
    column: str | None = None
    """The table's column that the paths came from."""

    @classmethod
    def from_column(cls, cells: pd.Series, folder: Path) -> Self:
        """Relative paths start at `folder`, and may have been written on Windows."""
        paths = [
            cell if cell.startswith(DATA_URL) else str(folder / cell.replace("\\", "/"))
            for cell in cells.fillna("")
        ]
        return cls(np.array(paths, dtype=object), str(cells.name))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> tuple[int]:
        return (len(self.paths),)

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, paths=self.paths[rows])


Inputs: TypeAlias = Union[Array, "csr_array", pd.DataFrame, ImageFiles]


def take(x: Any, rows: Array) -> Any:
    """Select rows by their positions."""
    return getattr(x, "iloc", x)[rows]


@dataclass(frozen=True)
class Dataset:
    """The inputs and labels of all domains, and all else that is known of each row."""

    x: Inputs
    y: Array
    domain: Array | None = None
    group: Array | None = None
    """Rows with the same value, such as one patient's, are never split between folds."""
    test_domain: str | None = None
    """The domain that a benchmark leaves unseen."""
    skipped: int = 0
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the data was read."""
    truth: Array | None = None
    """What only a benchmark knows of each row, such as its true latents. No method reads it."""
    ignored: tuple[str, ...] = ()
    """Columns of x that the model must not read."""
    emptied: dict[str, str] = field(default_factory=dict)
    """The domains whose rows were all skipped, each with the reason."""
    weight: Array | None = None
    subgroups: pd.DataFrame | None = None
    """The columns that evaluation.by names, as categories of text. Only the scores read them."""
    true_blanket: tuple[int, ...] = ()
    """If `truth` holds the true latents, those that are in the label's blanket."""
    nuisance: pd.DataFrame | None = None
    """What the model must not lean on: floats or objects, with NaN where it is unknown."""
    positive: Any = None
    """The positive class, if the labels came with an order."""
    periods: tuple[str, ...] = ()
    """The domains from first to last, if their order is known."""
    position: Array | None = None
    """Each row's among those that the user gave, once some have been left out."""

    @property
    def positions(self) -> Array:
        return np.arange(len(self.y)) if self.position is None else self.position

    def subset(self, rows: Array) -> Self:
        """Keep the rows at those positions."""
        names = ("x", "y", "domain", "group", "truth", "weight", "subgroups", "nuisance")
        parts = {name: getattr(self, name) for name in names}
        kept = {name: take(part, rows) for name, part in parts.items() if part is not None}
        return replace(self, **kept, position=self.positions[rows])

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def skipping(self, unusable: Array, reason: str) -> Self:
        """Leave out the rows that are true in `unusable`, and note their number and the reason."""
        count = int(unusable.sum())
        if not count:
            return self
        gone = set()
        if self.domain is not None:
            gone = set(pd.Series(self.domain[unusable]).dropna()) - set(self.domain[~unusable])
        return replace(
            self.subset((~unusable).nonzero()[0]),
            skipped=self.skipped + count,
            notes=[*self.notes, f"Skipped {count:,} row{'s' * (count > 1)} {reason}."],
            emptied=self.emptied | dict.fromkeys(map(str, gone), reason),
        )


def group_numbers(group: Array | None, rows: int) -> Array:
    """Number the groups in order of appearance. A row without a group is a group of its own."""
    numbers = np.full(rows, -1) if group is None else pd.factorize(group)[0]
    alone = numbers < 0
    numbers[alone] = numbers.max(initial=-1) + 1 + np.arange(alone.sum())
    return numbers


def checked_weights(values: Array, name: str, index: pd.Index | None = None) -> Array:
    """Convert weights to floats, or refuse them. `index` names the rows, as a file's lines do."""
    index = pd.RangeIndex(len(values)) if index is None else index

    def refuse(bad: Array, problem: str) -> None:
        if bad.any():
            place = f"{index.name or 'row'} {index[bad.argmax()]}"
            raise InputError(
                f"{name} {problem} in {place}. A weight is a number from 0, and 0 leaves a row out."
            )

    refuse(pd.isna(values), "is missing")
    if values.dtype.kind not in "biuf":
        values = pd.to_numeric(values.astype(str), errors="coerce")
        refuse(pd.isna(values), "is not a number")
    weights = values.astype(float)
    refuse(np.isinf(weights), "is infinite")
    refuse(weights < 0, "is negative")
    if len(weights) and not weights.any():
        raise InputError(f"{name} is zero in every row. Some weight must be above zero.")
    return weights


def with_checked_weights(dataset: Dataset, name: str, index: pd.Index | None = None) -> Dataset:
    """Check a data set's weights, if it has any, and skip the rows of weight zero."""
    if dataset.weight is None:
        return dataset
    weights = checked_weights(dataset.weight, name, index)
    return replace(dataset, weight=weights).skipping(weights == 0, "of weight zero")


def normalised_weights(weights: Array | None) -> Tensor | None:
    """Scale positive weights to a mean of 1. Equal weights are the same as none."""
    if weights is None or not len(weights) or weights.min() == weights.max():
        return None
    weights = weights / weights.max()
    return torch.tensor(weights / weights.mean()).clamp(min=1e-12).float()  # Never 0 in float32.
