"""Choose the reader for an input. This is the one place that asks which kind it is."""

import os
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.arrays.reader import ArrayReader, checked_array
from cmbrl.inputs.dataset import ImageFiles, Inputs
from cmbrl.inputs.reader import Reader
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.io.arrays import as_strings, from_other_libraries, is_sparse
from cmbrl.params.schema import DataParams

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


def training_inputs(x: Any, params: DataParams) -> Inputs:
    """Check and convert the `X` of an estimator's `fit`.

    A flat list of strings holds texts if data.text gives them a name, and image paths otherwise.
    An array with words in it, or whose columns the parameters name, is a table of x0, x1 and so on.
    """
    x = from_other_libraries(x)
    if isinstance(x, pd.DataFrame):
        return x
    strings = as_strings(x)
    if strings is not None and params.text:
        return strings.to_frame(params.text[0])
    if strings is not None or isinstance(x, str | os.PathLike | ImageFiles):
        from cmbrl.inputs.images.folders import may_be_image
        from cmbrl.inputs.images.reader import image_files

        if strings is not None and strings.dropna().map(may_be_image).mean() < 0.5:
            raise InputError(
                "X is a list of strings, and most of them are not paths of images. To read them as "
                'texts, pass params={"data.text": ["text"]}. For categories, pass a DataFrame.'
            )
        return image_files(x)
    names_columns = params.drop or params.categorical or params.text or params.keep
    if not is_sparse(x) and (names_columns or _holds_words(x)) and np.ndim(x) == 2:
        return pd.DataFrame(x).add_prefix("x")
    return checked_array(x)


def _holds_words(x: Any) -> bool:
    values = np.asarray(x)
    return values.dtype.kind in "OSU" and any(isinstance(cell, str | bytes) for cell in values.flat)
