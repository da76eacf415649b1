"""New rows as the audit and adaptation see them: every column that is there, read and scaled."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import Reading

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

MOST_ROWS = 20_000


@dataclass(frozen=True)
class TargetBatch:
    x: Tensor
    reading: Reading
    read: set[int] | None = None
    """The columns of the values that were read. None stands for all."""
    device: str = "auto"

    @classmethod
    def of(cls, model: "Model", inputs: Inputs, device: str) -> Self:
        """Read what the inputs have. They may lack some of the model's columns, though not most."""
        present = model.preprocessing.reader.present(inputs)
        if present is not None:
            fields, present = model.needed_fields(), set(present)
            if 2 * sum(field.columns[0] in present for field in fields) < len(fields):
                present = model.wanted  # Reading fails, and names what is missing.
        x, reading = model.preprocessing.inputs(inputs, device, present)
        if len(x) == len(reading.problems):
            raise InputError("There is no row that can be read.")
        return cls(x, reading, None if present is None else set(present), device)

    @cached_property
    def rows(self) -> Array:
        """The positions of the readable rows, or of a fixed sample of many."""
        rows = np.setdiff1d(np.arange(len(self.x)), list(self.reading.problems))
        if len(rows) > MOST_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(rows, MOST_ROWS, replace=False))
        return rows

    @cached_property
    def sample(self) -> Tensor:
        return self.x[torch.from_numpy(self.rows)]

    def has(self, columns: list[int]) -> bool:
        return self.read is None or self.read.issuperset(columns)
