"""The rows of a new domain, as the audit and adaptation read them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Field, Reading, Wanted
from cmbrl.utils.groups import Design

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

MAX_ROWS = 20_000


@dataclass(frozen=True)
class NewRows:
    """New rows, both scaled (`x`) and as they were read (`reading`)."""

    x: Tensor
    reading: Reading
    read: set[int] | None = None
    """The columns of the values that were read. None stands for all."""
    device: str = "auto"
    empty_texts: dict[str, Array] = field(default_factory=dict)
    """For each column of text that was read, the rows that have none."""
    person: Array | None = None
    """The number of each row's group, if the groups are known."""

    @classmethod
    def of(cls, model: "Model", inputs: Inputs, device: str) -> Self:
        """Read what the inputs have. They may lack some of the model's columns, though not most."""
        present = model.preprocessing.reader.present(inputs)
        if present is not None:
            fields, present = model.needed_fields(), set(present)
            if 2 * sum(field.columns[0] in present for field in fields) < len(fields):
                present = model.wanted  # Reading fails, and names what is missing.
        new = cls.of_columns(model.preprocessing, inputs, device, present)
        if not len(new.rows):
            raise InputError("There is no row that can be read.")
        return new

    @classmethod
    def of_columns(
        cls, preprocessing: Preprocessing, inputs: Inputs, device: str, wanted: Wanted
    ) -> Self:
        """Read the user's columns that the wanted values come from. Each is read whole."""
        x, reading = preprocessing.inputs(inputs, device, wanted)
        fields, read = preprocessing.reader.fields, None
        if wanted is not None:
            read = set(wanted)
            fields = [field for field in fields if not read.isdisjoint(field.columns)]
            read.update(column for field in fields for column in field.columns)
        has_text = any(field.kind == "text" for field in fields)
        texts = preprocessing.reader.excerpts(inputs) if has_text else {}
        empty = {name: np.array([not text.strip() for text in own]) for name, own in texts.items()}
        return cls(x, reading, read, device, empty)

    @property
    def readable(self) -> Array:
        """The positions of the rows that could be read."""
        return np.delete(np.arange(len(self.x)), list(self.reading.problems))

    @cached_property
    def rows(self) -> Array:
        """The positions of the sample: the readable rows, or a fixed draw of them if many."""
        rows = self.readable
        if len(rows) > MAX_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False))
        return rows

    @cached_property
    def sample(self) -> Tensor:
        return self.x[torch.from_numpy(self.rows)]

    @cached_property
    def design(self) -> Design:
        """The people of the sample."""
        return Design.of(len(self.x), self.person)[self.rows]

    def take(self, rows: Array) -> Self:
        """Keep those rows, which must be readable."""
        texts = {name: empty[rows] for name, empty in self.empty_texts.items()}
        x = self.x[torch.from_numpy(rows)]
        person = None if self.person is None else self.person[rows]
        return type(self)(x, self.reading.take(rows), self.read, self.device, texts, person)

    def has(self, columns: list[int]) -> bool:
        return self.read is None or self.read.issuperset(columns)

    def values_of(self, column: Field) -> Array:
        """Give the sample's values of a numeric column, in its own unit."""
        return self.reading.values[self.rows, column.columns[0]].astype(float)

    def rows_without(self, fields: list[Field]) -> Array:
        """List the readable rows that have a value in none of those columns."""
        rows = self.readable
        for column in fields:
            if column.name in self.empty_texts:
                rows = rows[self.empty_texts[column.name][rows]]
            elif len(rows):
                rows = rows[np.logical_or(*self.reading.gaps(column, rows))]
        return rows
