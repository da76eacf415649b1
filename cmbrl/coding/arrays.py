"""Arrays and tensors: rows of features, or small images."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from cmbrl import limits
from cmbrl.coding.reader import Reading
from cmbrl.data.dataset import Array, ImageFiles, Inputs
from cmbrl.errors import InputError
from cmbrl.storage import Json

MAX_CHANNELS = 16


@dataclass(frozen=True)
class ArrayReader:
    kind: ClassVar = "array"
    shape: list[int]
    """Of one row."""

    @classmethod
    def fit(cls, x: Array) -> Self:
        cure = "Pass photographs as files, so that a backbone reads them."
        limits.refuse_above(limits.COLUMNS, math.prod(x.shape[1:]), "values in a row", cure)
        return cls(list(x.shape[1:]))

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] < self.shape[0]

    @property
    def image_shape(self) -> list[int] | None:
        if len(self.shape) < 2:
            return None
        shape = [self.shape[2], *self.shape[:2]] if self.channels_last else self.shape
        if len(shape) == 3 and shape[0] <= MAX_CHANNELS:
            return shape
        return [1, math.prod(shape[:-1]), shape[-1]]

    @property
    def names(self) -> list[str]:
        return [f"x{i}" for i in range(math.prod(self.shape))]

    def read(self, x: Inputs, device: str) -> Reading:
        if isinstance(x, ImageFiles):
            raise InputError("This model was trained on an array, and cannot read image files.")
        values = x.to_numpy() if isinstance(x, pd.DataFrame) else x
        if list(values.shape[1:]) not in (self.shape, [math.prod(self.shape)]):
            raise InputError(
                f"A row has the shape {values.shape[1:]}, and the model needs {tuple(self.shape)}."
            )
        if values.dtype.kind not in "biuf":
            try:
                values = values.astype(float)
            except (TypeError, ValueError) as error:
                raise InputError(f"The inputs must be numbers ({error}).") from None
        values = values.reshape(len(values), *self.shape)
        if len(infinite := np.argwhere(np.isinf(values))):
            raise InputError(f"The input at {infinite[0].tolist()} is infinite. Correct it.")
        if self.channels_last:
            values = np.moveaxis(values, -1, 1)
        return Reading(values.reshape(len(values), math.prod(self.shape)), {})

    def save(self, folder: Path) -> Json:
        return asdict(self)

    @classmethod
    def load(cls, folder: Path, fields: Json) -> Self:
        return cls(**fields)
