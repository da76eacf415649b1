"""Read a file of new rows together with other columns, such as labels and identifiers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.arrays import ArrayReader
from cmbrl.inputs.dataset import Array, ImageFiles, Inputs
from cmbrl.inputs.images.folders import folder_labels, places_of
from cmbrl.inputs.periods import category_order
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Reader, Wanted
from cmbrl.inputs.roles import read_labels, read_numbers
from cmbrl.io.arrays import read_arrays
from cmbrl.io.cells import Names, to_strings
from cmbrl.io.files import is_table
from cmbrl.io.numbers import TableMarks


def open_with_columns(
    path: Path, reader: Reader, wanted: Wanted, names: Sequence[str], notes: list[str] | None = None
) -> tuple[Inputs, pd.DataFrame]:
    """Open the inputs of a file or folder, and copy those columns of the same rows exactly."""
    x, table = _open(path, reader, wanted, names, notes)
    copied = table[[*dict.fromkeys(map(Names("column", table.columns).find, names))]]
    text = {name: to_strings(cells) for name, cells in copied.items()}
    for name, cells in text.items():
        if order := category_order(copied[name], cells.to_numpy(object)):
            text[name] = cells.astype(pd.CategoricalDtype(list(order), ordered=True))
    return x, pd.DataFrame(text).reset_index(drop=True)


def open_new_rows(
    path: Path, preprocessing: Preprocessing, wanted: Wanted, target: str | None = None
) -> tuple[Inputs, Array | None]:
    """Read the rows as training would, and their encoded labels if those are named."""
    reader, classes, y = preprocessing.reader, preprocessing.target.labels, None
    notes: list[str] = []
    names = [] if target is None or path.is_dir() else [target]
    x, table = _open(path, reader, wanted, names, notes)
    if names:  # Numbers are read in any spelling. `Target` matches the rest to its classes.
        cells = table[Names("column", table.columns).find(names[0])]
        if classes is None:
            y = read_labels(cells, "regression", TableMarks(table), notes)
        elif any(isinstance(label, str) for label in classes) or cells.dtype.kind in "biuf":
            y = cells.to_numpy(object, na_value=None)
        else:
            y = read_numbers(cells, TableMarks(table))
    elif target is not None:
        if target.casefold() != "folder":
            raise InputError("The labels of a folder laid out class/image are --target folder.")
        y = folder_labels(places_of(reader.pictures(x) or [], path), classes or [])
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return x, None if y is None else preprocessing.target.encode_some(y)


def _open(
    path: Path, reader: Reader, wanted: Wanted, names: Sequence[str], notes: list[str] | None
) -> tuple[Inputs, pd.DataFrame]:
    """Give the inputs, and a table of the same rows that has the named columns."""
    if is_table(path):
        table = reader.read_file(path, wanted, names, notes)
        if isinstance(x := reader.accept(table), ImageFiles):
            x = ImageFiles.from_column(pd.Series(x.paths), path.parent)
        return x, table
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path, ["x", *names], [])
        x = arrays.pop("x")  # An array needs no conversion, which would import scikit-learn.
        return x if isinstance(reader, ArrayReader) else reader.accept(x), pd.DataFrame(arrays)
    if names:
        raise InputError(f"{path} is not a table, so it has no column {names[0]!r}.")
    return reader.accept(path), pd.DataFrame()
