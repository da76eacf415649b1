"""The readers of arrays and tensors: rows of features, small images, and sparse matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import Reader, Reading, Setup, Wanted
from cmbrl.inputs.wide import LinearMap, Matrix, WideFeatures, common_columns, fit_topics, people_of
from cmbrl.io.arrays import as_strings, from_other_libraries, is_sparse
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Json, Trust
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Hints, Rows

MAX_CHANNELS = 16
MIN_PIXELS = 129
MIN_SIDE = 6
MAX_NEIGHBOUR_RATIO = 0.9
"""The mean squared difference of neighbouring pixels, as a share of that of distant ones."""
SAMPLED_ROWS = 1_000


def checked_array(x: Any) -> Inputs:
    """Check numbers as scikit-learn does. Any sparse matrix becomes a CSR array."""
    from scipy import sparse
    from sklearn.utils.validation import check_array

    x = from_other_libraries(x)
    if isinstance(x, str | Path) or as_strings(x) is not None:
        raise InputError("This model was trained on an array, and cannot read paths or text.")
    x = check_array(x, "csr", allow_nd=True, ensure_all_finite="allow-nan", input_name="X")
    return sparse.csr_array(x) if is_sparse(x) else x


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Flattens each row of an array, with an image's channels first."""

    kind: ClassVar = "array"
    shape: list[int]
    """Of one row."""
    dtype: str = "float64"
    """Of the training rows. New rows may have any other."""

    @classmethod
    def start(cls, x: Array, setup: Setup) -> Self:
        cure = "Pass photographs as files, so that a backbone reads them."
        limits.refuse_above(limits.COLUMNS, math.prod(x.shape[1:]), "values in a row", cure)
        return cls(list(x.shape[1:]), x.dtype.name if x.dtype.kind in "biuf" else "float64")

    def fit(self, x: Array, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        return self, self.read(x, setup.params.device)

    def accept(self, x: Any) -> Inputs:
        return checked_array(x)

    def check_shape(self, x: Any) -> None:
        """Refuse rows of another shape, in the words that scikit-learn's checks expect."""
        if list(x.shape[1:]) not in (self.shape, [math.prod(self.shape)]):
            has, needs = (" x ".join(map(str, shape)) for shape in (x.shape[1:], self.shape))
            raise InputError(
                f"X has {has} features, but cmbrl is expecting {needs} features as input."
            )

    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        self.check_shape(x)
        values = x.toarray() if is_sparse(x) else x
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
        return Reading(values.reshape(len(values), math.prod(self.shape)))

    @property
    def names(self) -> list[str]:
        return [f"x{i}" for i in range(math.prod(self.shape))]

    @property
    def sources(self) -> list[int] | None:
        return list(range(self.shape[0])) if len(self.shape) == 1 else None

    @property
    def width(self) -> int:
        return self.shape[0]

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

    def hints(self, values: Array, setup: Setup) -> Hints:
        if self.image_shape is None and (widths := _widths_of(values)):
            # Several widths may fit, so only that of a square of one channel counts as known.
            square = (width for width in widths if width**2 == values.shape[1])
            return Hints(channels=1, width=next(square, None))
        return super().hints(values, setup)

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        return {"inputs": {"shape": self.shape, "dtype": self.dtype}, "outputs": outputs}


@dataclass(frozen=True)
class SparseReader(ArrayReader):
    """Reads the main directions of a matrix that is too large to make dense.

    In a trained model, it reads the matrix's label scores too.
    """

    kind: ClassVar = "sparse"
    columns: Array = field(default_factory=lambda: np.empty(0))
    """Those that are read: `MIN_PEOPLE` people or more used each in training."""
    factor: Array = field(default_factory=lambda: np.empty(0))
    """One over the root mean square of each one's values other than zero."""
    maps: list[LinearMap] = field(default_factory=list)

    @classmethod
    def start(cls, x: Matrix, setup: Setup) -> Self:
        cure = "Use fewer features or hash buckets."
        limits.refuse_above(limits.SPARSE_COLUMNS, x.shape[1], "columns in the sparse matrix", cure)
        return cls([x.shape[1]])

    def fit(self, x: Matrix, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        x, seed = _filled(x), setup.params.seed
        person = people_of(x, labels)
        if not len(columns := common_columns(x, person)):
            raise InputError(
                f"No column of the sparse matrix is used by {MIN_PEOPLE} people or more (groups, "
                "or else different rows), and a model stores no rarer one. Give more rows."
            )
        used = x[:, columns]
        size = np.sqrt((used * used).sum(axis=0) / (used != 0).sum(axis=0))
        factor = 1 / size.clip(1e-12)
        directions = fit_topics("direction", 0, _filled(used * factor), labels, person, seed)
        reader = replace(self, columns=columns, factor=factor, maps=[directions])
        return reader, reader.read(x, setup.params.device)

    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        self.check_shape(x)
        matrix = _filled(_filled(x)[:, self.columns] * self.factor)
        values = np.hstack([linear(matrix) for linear in self.maps])
        wide = WideFeatures("score", 0, matrix, [*range(-values.shape[1], 0)], self.maps[0].weights)
        return Reading(values, wide=[wide])

    @property
    def linear_maps(self) -> list[LinearMap]:
        return self.maps

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, maps=[*self.maps, *maps])

    @property
    def names(self) -> list[str]:
        return [name for linear in self.maps for name in linear.names]

    @property
    def sources(self) -> None:
        return None

    def save(self, folder: Path) -> Json:
        save_parts(folder, "sparse", columns=self.columns, factor=self.factor, maps=self.maps)
        return {"given": self.width}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        return cls([fields["given"]], **load_parts(folder, "sparse", [LinearMap], required=True))


def _filled(values: Any) -> Matrix:
    """Copy to a CSR array of floats, in which a missing value counts as zero."""
    from scipy.sparse import csr_array

    matrix = csr_array(values).astype(float)
    matrix.data = np.nan_to_num(matrix.data)
    return matrix


def looks_like_pixels(values: Array, positions: list[int] | None = None) -> bool:
    """Whether the rows are flattened images: many bytes, or values from 0 to 1, on a grid."""
    return bool(_widths_of(values, positions))


def _widths_of(values: Array, positions: list[int] | None = None) -> list[int]:
    """List the widths at which the rows look like images.

    In an image of width w, a pixel is much more like those 1, w - 1, w and w + 1 columns on, which
    are its neighbours, than like the one w / 2 on. Items of a questionnaire, genotypes and spectra
    are correlated too, but not in that pattern. `positions` are the columns' places in the row, if
    some were left out.
    """
    sample = values[:: max(len(values) // SAMPLED_ROWS, 1)].astype(float)
    if sample.shape[1] < MIN_PIXELS or not sample.min() >= 0:
        return []
    are_bytes = 128 <= sample.max() <= 255 and not (sample % 1).any()
    if sample.max() > 1 and not are_bytes:
        return []
    # The variogram: half the mean squared difference of centred columns that are k apart.
    positions = positions or list(range(sample.shape[1]))
    count = max(positions) + 1
    power, centred = np.zeros(count + 1), np.zeros(count)
    for row in sample - sample.mean(0):
        centred[positions] = row
        power += np.abs(np.fft.rfft(centred, 2 * count)) ** 2
    covariance = np.fft.irfft(power)[:count] / np.arange(count, 0, -1) / len(sample)
    distance = covariance[0] - covariance
    width = np.arange(MIN_SIDE, len(distance) // MIN_SIDE + 1)
    diagonal = np.minimum(distance[width - 1], distance[width + 1])
    near = np.maximum(distance[1], np.maximum(distance[width], diagonal))
    return width[near < MAX_NEIGHBOUR_RATIO * distance[width // 2]].tolist()
