"""Choose the reader for an input. This is the one place that asks which kind it is."""

import pandas as pd

from cmbrl.inputs.arrays.reader import ArrayReader
from cmbrl.inputs.dataset import ImageFiles, Inputs
from cmbrl.inputs.reader import Reader
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.io.arrays import is_sparse

READER_KINDS = ("array", "sparse", "table", "images")


def reader_class(kind: str) -> type[Reader]:
    """Give the reader of this kind. Those that need SciPy or Pillow are slow to import."""
    if kind == "sparse":
        from cmbrl.inputs.arrays.sparse import SparseReader

        return SparseReader
    if kind == "images":
        from cmbrl.inputs.images.reader import ImageReader

        return ImageReader
    readers: dict[str, type[Reader]] = {"array": ArrayReader, "table": TableReader}
    return readers[kind]


def reader_for(x: Inputs) -> type[Reader]:
    """Choose the reader for these training inputs."""
    if isinstance(x, pd.DataFrame):
        return TableReader
    if isinstance(x, ImageFiles):
        return reader_class("images")
    from cmbrl.inputs.arrays.sparse import fits_densely

    return reader_class("sparse" if is_sparse(x) and not fits_densely(x) else "array")
