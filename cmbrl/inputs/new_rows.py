"""Read a file of new rows together with other columns, such as labels and identifiers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.periods import category_order
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Reader, Wanted
from cmbrl.inputs.roles import read_labels, read_numbers
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.io.arrays import read_arrays
from cmbrl.io.cells import Names, to_strings
from cmbrl.io.files import is_table, read_table
from cmbrl.io.numbers import TableMarks


def open_with_columns(
    path: Path, reader: Reader, wanted: Wanted, names: Sequence[str], notes: list[str] | None = None
) -> tuple[Inputs, pd.DataFrame]:
    """Open the inputs as `reader.open` does, and copy those columns of the same rows exactly."""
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
    reader = preprocessing.reader
    y = None
    notes: list[str] = []
    names = [] if target is None or path.is_dir() else [target]
    x, table = _open(path, reader, wanted, names, notes)
    if names:
        cells = table[Names("column", table.columns).find(names[0])]
        y = _labels(cells, TableMarks(table), preprocessing.target.labels, notes)
    elif target is not None:
        if target.casefold() != "folder":
            raise InputError("The labels of a folder laid out class/image are --target folder.")
        from cmbrl.inputs.images.folders import folder_labels, places_of  # Slow to import.

        places = places_of(reader.pictures(x) or [], path)
        y = folder_labels(places, preprocessing.target.labels or [])
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return x, None if y is None else preprocessing.target.encode_some(y)


def _open(
    path: Path, reader: Reader, wanted: Wanted, names: Sequence[str], notes: list[str] | None
) -> tuple[Inputs, pd.DataFrame]:
    """Give the inputs, and a table of the same rows that has the named columns."""
    if isinstance(reader, TableReader) and is_table(path):
        table = reader.read_file(path, wanted, names, notes)
        return table, table
    x = reader.open(path, wanted, notes)
    if not names:
        return x, pd.DataFrame()
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path, ["x", *names], [])
        return x, pd.DataFrame({name: cells for name, cells in arrays.items() if name != "x"})
    if not is_table(path):
        raise InputError(f"{path} is not a table, so it has no column {names[0]!r}.")
    # A table of image files. The reader's own names find the same header again.
    own = [name for name, _ in reader.interface(wanted, [])["inputs"]["columns"]]
    skipped: list[str] | None = None if notes is None else []
    return x, read_table(path, own, numeric=[], verbatim=names, training_notes=skipped)


def _labels(
    cells: pd.Series, marks: TableMarks, classes: list[object] | None, notes: list[str]
) -> Array:
    """Read numbers in any spelling, as training does. `Target` matches the rest to its classes."""
    if classes is None:
        return read_labels(cells, "regression", marks, notes)
    if any(isinstance(label, str) for label in classes) or cells.dtype.kind in "biuf":
        return cells.to_numpy(object, na_value=None)
    return read_numbers(cells, marks)
