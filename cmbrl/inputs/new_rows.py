"""Read a file of new rows with what the model does not read itself: labels and identifiers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.arrays.npz import read_arrays
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.names import Names
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Reader, Wanted
from cmbrl.inputs.tables import files
from cmbrl.inputs.tables.cells import NO_NUMBER, as_text
from cmbrl.inputs.tables.dataset import read_labels
from cmbrl.inputs.tables.numbers import TableSpelling

FOLDER = "folder"


def other_columns(
    path: Path, reader: Reader, wanted: Wanted, names: Sequence[str], notes: list[str] | None = None
) -> pd.DataFrame:
    """Read those columns as they are written, with a row for each that `reader.open` gives."""
    if not names:
        return pd.DataFrame()
    if path.suffix.lower() == ".npz":
        return pd.DataFrame(read_arrays(path, ["x", *names], []) | {"x": 0})[
            [*dict.fromkeys(names)]
        ]
    if not files.is_table(path):
        raise InputError(f"{path} is not a table, so it has no column {names[0]!r}.")
    needed = [name for name, _ in reader.interface(wanted, [])["inputs"].get("columns", [])]
    table = files.read_table(path, [*needed, *names], numeric=[], training_notes=notes).reset_index(
        drop=True
    )
    return table[[*dict.fromkeys(map(Names("column", table.columns).find, names))]]


def open_new_rows(
    path: Path, preprocessing: Preprocessing, wanted: Wanted, target: str | None = None
) -> tuple[Inputs, Array | None]:
    """Read the rows as training would, and their encoded labels if those are named."""
    reader, y = preprocessing.reader, None
    notes: list[str] = []
    x = reader.open(path, wanted, notes)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if target is not None and path.is_dir():
        if target.casefold() != FOLDER:
            raise InputError(f"The labels of a folder laid out class/image are --target {FOLDER}.")
        places = [Path(file).relative_to(path).parts[:-1] for file in reader.pictures(x) or []]
        y = np.array([place[-1] if place else None for place in places], dtype=object)
    elif target is not None:
        table = other_columns(path, reader, wanted, [target], [])
        y = _labels(table.iloc[:, 0], TableSpelling(table), preprocessing.target.labels)
    return x, None if y is None else preprocessing.target.encode_some(y)


def _labels(cells: pd.Series, spelling: TableSpelling, classes: list[object] | None) -> Array:
    if classes is None:
        return read_labels(cells, "regression", spelling, [])
    text, known = as_text(cells), {str(label).lower() for label in classes}
    return text.mask(text.str.lower().isin(set(NO_NUMBER) - known)).to_numpy(object)
