"""Data as it arrives, in the user's own labels and units."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class ImageFiles:
    paths: Array
    column: str | None = None
    """The table's column that the paths came from."""

    def __len__(self) -> int:
        return len(self.paths)


Inputs: TypeAlias = Array | pd.DataFrame | ImageFiles


def take(x: Inputs, rows: Array) -> Inputs:
    if isinstance(x, ImageFiles):
        return replace(x, paths=x.paths[rows])
    return x.iloc[rows] if isinstance(x, pd.DataFrame) else x[rows]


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

    def skipping(self, unusable: Array, reason: str) -> Self:
        """Without the rows that are true in `unusable`, which are counted and explained."""
        count = int(unusable.sum())
        if not count:
            return self
        kept = (~unusable).nonzero()[0]
        return replace(
            self,
            x=take(self.x, kept),
            y=self.y[kept],
            domain=None if self.domain is None else self.domain[kept],
            group=None if self.group is None else self.group[kept],
            truth=None if self.truth is None else self.truth[kept],
            skipped=self.skipped + count,
            notes=[*self.notes, f"Skipped {count:,} row{'s' * (count > 1)} {reason}."],
        )
