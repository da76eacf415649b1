"""The interface of a reader, which turns one kind of input into columns of numbers.

Only a reader knows what kind of input it reads. All other code goes through these methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import nn

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Dataset, Inputs
from cmbrl.inputs.wide import LinearMap, WideFeatures
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json, Trust
from cmbrl.utils.rows import Hints, Rows

GROUP_ADVICE = (
    "Unless such rows stay together, the scores and p-values are too good. "
    "Name their subject with --group, or pass groups to fit."
)
EXCERPT_LENGTH = 200
Wanted = Collection[int] | None
"""The columns of the values that a model reads. None stands for all of them."""


@dataclass(frozen=True)
class Setup:
    """What the user asked for."""

    params: Params
    backbone: nn.Module | None = None
    """A network that takes the place of the one that the parameters name."""
    ignored: tuple[str, ...] = ()


@dataclass(frozen=True)
class Field:
    """One of the user's columns."""

    name: str
    kind: str
    """number, category, date, duration or text."""
    columns: list[int]
    """Its columns among the values."""
    missing: int | None = None
    """The one of them that marks an empty cell, if any does."""


@dataclass(frozen=True)
class Unknown:
    """The filled cells of a column that are read as missing, such as a new category."""

    mask: Array
    examples: str
    """Some of them, quoted for a warning. They must not be stored."""


@dataclass(frozen=True)
class Reading:
    values: Array
    """(rows, columns), with NaN where a value is unknown."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why each unreadable row is so."""
    notes: dict[str, str] = field(default_factory=dict)
    """What the user should know, by topic. They may be stored, so they quote nobody's own cell."""
    unknown: dict[str, Unknown] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    """The cells that a note is about, by its topic."""
    wide: list[WideFeatures] = field(default_factory=list)
    """The features of a text or a sparse matrix, of which the values hold only a summary."""

    @property
    def warnings(self) -> list[str]:
        """The notes with their examples, for whoever holds these rows."""
        quoted = {topic: f" Found: {cells}." for topic, cells in self.examples.items()}
        return [note + quoted.get(topic, "") for topic, note in self.notes.items()]

    def gaps(self, column: Field, rows: Array | slice) -> tuple[Array, Array]:
        """Mark which of those rows have an empty cell, and which have one that cannot be read."""
        empty = np.isnan(self.values[rows, column.columns[0]].astype(float))
        if column.missing is not None:
            empty |= self.values[rows, column.missing] == 1
        cells = self.unknown.get(column.name)
        unknown = np.zeros_like(empty) if cells is None else cells.mask[rows]
        return empty & ~unknown, unknown

    def take(self, rows: Array) -> "Reading":
        """Keep the values of those rows, without the notes and examples."""
        unknown = {name: Unknown(u.mask[rows], "") for name, u in self.unknown.items()}
        return Reading(self.values[rows], unknown=unknown)


class Reader(ABC):
    kind: ClassVar[str]
    """Names the class in a stored model."""
    fine_tuned = False
    """Whether `fit` trains a backbone on the labels, so that no training row is truly held out."""

    @classmethod
    @abstractmethod
    def start(cls, x: Any, setup: Setup) -> Self:
        """Make the reader as it is before it has learnt anything from a row."""

    def usable(self, dataset: Dataset, device: str) -> Dataset:
        """Skip the rows that cannot be read at all."""
        return dataset

    @abstractmethod
    def fit(self, x: Any, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        """Learn from the training rows, and return their values too."""

    @property
    def linear_maps(self) -> list[LinearMap]:
        """The maps of `Reading.wide` that give the last columns of the values."""
        return []

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        """Append the columns of the label scores that Phase III learnt from `Reading.wide`."""
        return self

    @abstractmethod
    def accept(self, x: Any) -> Inputs:
        """Check and convert new inputs."""

    def read_file(
        self, path: Path, wanted: Wanted, others: Sequence[str], notes: list[str] | None
    ) -> pd.DataFrame:
        """Read a table of new inputs for `accept`. The columns `others` stay as written.

        With `notes`, empty rows, totals and footnotes are passed over, and noted there.
        """
        raise InputError("This model was trained on an array. Give it an .npz with x.")

    @abstractmethod
    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        """Compute the values of what `accept` gave. Unwanted ones may be left unknown."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """A name for each column of the values."""

    @property
    def sources(self) -> list[int] | None:
        """For each column of the values, the position of the user's column that it came from."""
        return None

    @property
    def fields(self) -> list[Field]:
        """The user's columns. Pixels and a backbone's features mean nothing alone, and are none."""
        names = [] if self.sources is None else self.names
        return [Field(name, "number", [i]) for i, name in enumerate(names)]

    def present(self, x: Any) -> Wanted:
        """List the columns of the values that these inputs have the cells for."""
        return None

    @property
    def width(self) -> int | None:
        """scikit-learn's `n_features_in_`."""
        return None

    @property
    def given_names(self) -> list[str] | None:
        """scikit-learn's `feature_names_in_`."""
        return None

    @property
    def image_shape(self) -> list[int] | None:
        """(channels, height, width) if the values can be drawn as a picture."""
        return None

    @property
    def user_module(self) -> nn.Module | None:
        """The backbone, if it is a module of the user's own, which no name could build again."""
        return None

    def hints(self, values: Array, setup: Setup) -> Hints:
        """Advise the phases on how to treat the training values."""
        shape = self.image_shape
        return Hints(channels=shape[0], width=shape[2]) if shape else Hints()

    def pictures(self, x: Any) -> list[str] | None:
        """List an image file for each row, if there are such, for the report's examples."""
        return None

    def texts(self, x: Any) -> dict[str, list[str]]:
        """Give each row's text, for each column of text that the inputs have."""
        return {}

    def excerpts(self, x: Any) -> dict[str, list[str]]:
        """Give the beginnings of those texts."""
        return {name: list(map(excerpt, texts)) for name, texts in self.texts(x).items()}

    def annotate(self, predictions: pd.DataFrame, x: Any, reading: Reading) -> pd.DataFrame:
        """Add columns that say which input a prediction is for, and why one is missing."""
        return predictions

    @abstractmethod
    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        """Describe the `inputs` of a served model, and its `outputs` as names and types.

        The inputs have a `shape` and a `dtype`, or `columns`, each a name and whether it is needed.
        """

    def save(self, folder: Path) -> Json:
        """Write any files of its own, and return the fields that `load` takes."""
        return vars(self)

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        return cls(**fields)


def excerpt(text: str) -> str:
    return text if len(text) <= EXCERPT_LENGTH else f"{text[:EXCERPT_LENGTH]}…"
