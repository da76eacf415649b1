"""Data as it arrives, in the user's own labels and units."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Union

import numpy as np
import pandas as pd
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Array = NDArray[Any]

DATA_URL = "data:image/"
"""An image may stand in place of its path, in base64, as a client of a served model needs."""


@dataclass(frozen=True)
class ImageFiles:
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


def take(x: Inputs, rows: Array) -> Inputs:
    """Select rows by their positions."""
    return getattr(x, "iloc", x)[rows]


@dataclass(frozen=True)
class Dataset:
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

    def subset(self, rows: Array) -> Self:
        """Keep the rows at those positions."""
        return replace(
            self,
            x=take(self.x, rows),
            y=self.y[rows],
            domain=None if self.domain is None else self.domain[rows],
            group=None if self.group is None else self.group[rows],
            truth=None if self.truth is None else self.truth[rows],
            weight=None if self.weight is None else self.weight[rows],
            subgroups=None if self.subgroups is None else self.subgroups.iloc[rows],
            nuisance=None if self.nuisance is None else self.nuisance.iloc[rows],
        )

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
