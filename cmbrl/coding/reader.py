"""What the readers of arrays, tables and images have in common."""

from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from cmbrl.data.dataset import Array, Inputs
from cmbrl.storage import Json


class Reading(NamedTuple):
    values: Array
    """(rows, columns), with NaN where a value is unknown."""
    problems: dict[int, str]
    """Why each unreadable row is so."""


class Reader(Protocol):
    kind: ClassVar[str]

    @property
    def names(self) -> list[str]:
        """One for each column of the values."""

    @property
    def image_shape(self) -> list[int] | None:
        """(channels, height, width) if the values are pixels."""

    def read(self, x: Inputs, device: str) -> Reading: ...

    def save(self, folder: Path) -> Json:
        """Write any files of its own, and return the fields that `load` takes."""
