"""The reader of sparse matrices that are too large to make dense."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from cmbrl.errors import InputError
from cmbrl.inputs.arrays.reader import checked_array, wrong_width
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import Reader, Reading, Setup, Wanted
from cmbrl.inputs.wide import LinearMap, WideFeatures, common_columns, fit_topics, people_of
from cmbrl.io.arrays import read_new_rows
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Json, Trust
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows

MAX_DENSE_VALUES = 2**28


def fits_densely(x: csr_array) -> bool:
    return bool(x.shape[1] <= limits.TESTED_LATENTS and x.shape[0] * x.shape[1] <= MAX_DENSE_VALUES)


@dataclass(frozen=True)
class SparseReader(Reader):
    """Reads the matrix's main directions, and in a trained model its label scores too."""

    kind: ClassVar = "sparse"
    given: int
    """The number of columns."""
    columns: Array
    """Those that are read: `MIN_PEOPLE` people or more used each in training."""
    factor: Array
    """One over the root mean square of each one's values other than zero."""
    maps: list[LinearMap]

    @classmethod
    def start(cls, x: csr_array, setup: Setup) -> Self:
        cure = "Use fewer features or hash buckets."
        limits.refuse_above(limits.SPARSE_COLUMNS, x.shape[1], "columns in the sparse matrix", cure)
        return cls(x.shape[1], np.empty(0), np.empty(0), [])

    def fit(self, x: csr_array, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        x, seed = _filled(x), setup.params.seed
        person = people_of(x, labels)
        if not len(columns := common_columns(x, person)):
            raise InputError(
                f"No column of the sparse matrix is used by {MIN_PEOPLE} people or more (groups, "
                "or else different rows), and a model stores no rarer one. Give more rows."
            )
        used = x[:, columns]
        size = np.sqrt((used * used).sum(axis=0) / (used != 0).sum(axis=0))
        reader = replace(self, columns=columns, factor=1 / size.clip(1e-12))
        directions = fit_topics("direction", 0, reader.scaled(x), labels, person, seed)
        reader = replace(reader, maps=[directions])
        return reader, reader.read(x, setup.params.device)

    def scaled(self, x: Any) -> csr_array:
        return csr_array(_filled(csr_array(x)[:, self.columns]) * self.factor)

    def accept(self, x: Any) -> Inputs:
        return checked_array(x)

    def open(self, path: Path, wanted: Wanted = None, notes: list[str] | None = None) -> Inputs:
        return read_new_rows(path)

    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        if x.shape[1:] != (self.given,):
            raise wrong_width(x.shape[1], self.given)
        matrix = self.scaled(x)
        values = np.hstack([linear(matrix) for linear in self.maps])
        topics = list(range(-values.shape[1], 0))
        return Reading(
            values, wide=[WideFeatures("score", 0, matrix, topics, self.maps[0].weights)]
        )

    @property
    def linear_maps(self) -> list[LinearMap]:
        return self.maps

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, maps=[*self.maps, *maps])

    @property
    def names(self) -> list[str]:
        return [name for linear in self.maps for name in linear.names]

    @property
    def width(self) -> int:
        return self.given

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        return {"inputs": {"shape": [self.given], "dtype": "float64"}, "outputs": outputs}

    def save(self, folder: Path) -> Json:
        save_parts(folder, "sparse", **{k: v for k, v in vars(self).items() if k != "given"})
        return {"given": self.given}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        return cls(fields["given"], **load_parts(folder, "sparse", [LinearMap], required=True))


def _filled(matrix: csr_array) -> csr_array:
    """Count a missing value as zero."""
    matrix = matrix.astype(float)
    matrix.data = np.nan_to_num(matrix.data)
    return matrix
