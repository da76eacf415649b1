"""The reader of sparse matrices that are too large to make dense."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.arrays.npz import read_new_rows
from cmbrl.inputs.arrays.reader import checked_array, wrong_width
from cmbrl.inputs.dataset import Inputs
from cmbrl.inputs.projection import Projection, common_columns, fit_components, fit_scores
from cmbrl.inputs.reader import Reader, Reading, Setup, Wanted
from cmbrl.storage.records import Json, Trust, read_record, under_prefix, with_prefix, write_record
from cmbrl.utils import limits
from cmbrl.utils.rows import Rows

MAX_DENSE_VALUES = 2**28


def fits_densely(x: csr_array) -> bool:
    return bool(x.shape[1] <= limits.TESTED_LATENTS and x.shape[0] * x.shape[1] <= MAX_DENSE_VALUES)


@dataclass(frozen=True)
class SparseReader(Reader):
    """Gives a linear score for the label, and the matrix's main directions."""

    kind: ClassVar = "sparse"
    given: int
    """The number of columns."""
    columns: Tensor
    """Those that are read."""
    factor: Tensor
    """One over the largest size of each."""
    projections: dict[str, Projection]

    @classmethod
    def start(cls, x: csr_array, setup: Setup) -> Self:
        cure = "Use fewer features or hash buckets."
        limits.refuse_above(limits.SPARSE_COLUMNS, x.shape[1], "columns in the sparse matrix", cure)
        return cls(x.shape[1], torch.empty(0), torch.empty(0), {})

    def fit(self, x: csr_array, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        columns = common_columns(x)[0]
        if not len(columns):
            raise InputError("No column of the sparse matrix is used by two rows or more.")
        largest = abs(_filled(x[:, columns])).max(axis=0).toarray().ravel().clip(1e-12)
        reader = replace(self, columns=torch.tensor(columns), factor=torch.tensor(1 / largest))
        matrix, seed = reader.scaled(x), setup.params.seed
        (score, scores), components = fit_scores(matrix, labels, seed), fit_components(matrix, seed)
        reader = replace(reader, projections={"score": score, "direction": components})
        return reader, Reading(np.hstack([scores, components(matrix)]))

    def scaled(self, x: Any) -> csr_array:
        return csr_array(_filled(csr_array(x)[:, self.columns.numpy()]) * self.factor.numpy())

    def accept(self, x: Any) -> Inputs:
        return checked_array(x)

    def open(self, path: Path, wanted: Wanted = None, notes: list[str] | None = None) -> Inputs:
        return read_new_rows(path)

    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        if x.shape[1:] != (self.given,):
            raise wrong_width(x.shape[1], self.given)
        matrix = self.scaled(x)
        return Reading(np.hstack([project(matrix) for project in self.projections.values()]))

    @property
    def names(self) -> list[str]:
        return [name for stem, found in self.projections.items() for name in found.names(stem)]

    @property
    def width(self) -> int:
        return self.given

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        return {"inputs": {"shape": [self.given], "dtype": "float64"}, "outputs": outputs}

    def save(self, folder: Path) -> Json:
        tensors = {"columns": self.columns, "factor": self.factor}
        for stem, projection in self.projections.items():
            tensors |= with_prefix(stem, vars(projection))
        write_record(folder, "sparse", {}, tensors)
        return {"given": self.given, "projections": list(self.projections)}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        tensors = read_record(folder, "sparse")[1]
        stems = fields["projections"]
        projections = {stem: Projection.from_tensors(under_prefix(stem, tensors)) for stem in stems}
        return cls(fields["given"], tensors["columns"], tensors["factor"], projections)


def _filled(matrix: csr_array) -> csr_array:
    """Count a missing value as zero."""
    matrix = matrix.astype(float)
    matrix.data = np.nan_to_num(matrix.data)
    return matrix
