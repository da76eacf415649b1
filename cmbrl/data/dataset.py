"""Data as it arrives, in the user's own labels and units."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Dataset:
    x: Array
    y: Array
    domain: Array | None = None
    group: Array | None = None
    """Rows with the same value, such as one patient's, are never split between folds."""
    test_domain: str | None = None
    """The domain that a benchmark leaves unseen."""
