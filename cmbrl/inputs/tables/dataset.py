"""Read a table file for training: which column is what, and which rows have a label."""

from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.conversion import as_scalars
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles, Inputs
from cmbrl.inputs.names import MISSING, NO_NUMBER, NUMBER, Names
from cmbrl.inputs.tables.cells import as_text, first_cell, keys_of
from cmbrl.inputs.tables.columns import bounds_note, words_note
from cmbrl.inputs.tables.files import read_table
from cmbrl.inputs.tables.inference import holds_codes
from cmbrl.inputs.tables.numbers import NumberCells, TableSpelling
from cmbrl.params.schema import DataParams

MANY_NUMBERS = 20


def table_dataset(path: Path, params: DataParams) -> Dataset:
    given = [params.target, params.domain, params.group, params.image_column]
    names = [name for name in given if name is not None]
    notes: list[str] = []
    verbatim = [*names, *params.drop, *params.categorical, *params.text]
    table = read_table(path, names, verbatim=verbatim, training_notes=notes)
    if params.target is None:
        raise InputError(f"Name the column to predict with --target: {listing(table.columns)}.")
    columns = Names("column", table.columns)
    roles = [columns.find(name) for name in names]
    unread = [*roles, *map(columns.find, params.drop)]
    used = {columns.find(name) for name in (*params.text, *params.keep)}
    if twice := {name for name in roles if roles.count(name) > 1} | used.intersection(unread):
        raise InputError(f"One column cannot play two parts: {listing(sorted(twice))}.")

    def column(name: str) -> pd.Series:
        cells = table[columns.find(name)]
        if cells.dtype == object:
            as_scalars(cells.to_numpy(), f"The column {name!r}")
        return cells

    x: Inputs = table.drop(columns=unread)
    if params.image_column is not None:
        x = ImageFiles.from_column(as_text(column(params.image_column)), path.parent)
    y = read_labels(column(params.target), params.task, TableSpelling(table), notes)
    domain = group = None
    if params.domain is not None:
        # NA may be North America or Namibia.
        missing = [word for word in MISSING if word != "na"]
        domain = _one_spelling(as_text(column(params.domain), missing), notes).to_numpy(object)
        if "NA" in set(domain):
            notes.append("'NA' is read as the name of a domain, not as a missing one.")
    if params.group is not None:
        group = keys_of(as_text(column(params.group))).to_numpy(object)

    dataset = Dataset(x, y, domain, group, notes=notes).skipping(pd.isna(y), "without a label")
    if dataset.domain is not None:
        dataset = dataset.skipping(pd.isna(dataset.domain), "without a domain")
    return dataset


def read_labels(cells: pd.Series, task: str, spelling: TableSpelling, notes: list[str]) -> Array:
    """Read numbers or truth values where the cells spell them so, and otherwise text."""
    column = NumberCells(cells)
    words, count = column.words, column.rough.count()

    def numbers() -> pd.Series:
        return column.values(column.learn_marks(spelling), spelling)

    if not column.is_text:
        numbers()
        return cells.to_numpy(object, na_value=None)
    many = column.rough.nunique() > MANY_NUMBERS and count >= 4 * len(words)
    if task == "regression" or (many and not holds_codes(column)):
        if len(words) > count:
            raise InputError(f"{first_cell(words)} is not a number, and regression needs them.")
        if len(words):
            notes.append(f"In column {cells.name!r}, {words_note(words)}")
        if len(column.bounds):
            notes.append(f"In column {cells.name!r}, {bounds_note(column.bounds)}")
        return numbers().to_numpy()
    is_numeric = column.rough.nunique() > 1 and not (len(words) or len(column.bounds))
    text = as_text(cells, MISSING + NO_NUMBER * is_numeric)
    if is_numeric:
        if (numbers() % 1 > 0).any():
            return numbers().to_numpy()
        as_written = text.isna() | text.str.fullmatch(f"{NUMBER}|true|false", case=False)
        text = text.where(as_written, numbers().map("{:.15g}".format))
    text = _one_spelling(text, notes)
    spellings = text.dropna().unique()
    for parse in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            values = {spelt: parse(spelt) for spelt in spellings}
        except (ValueError, KeyError):
            continue
        if all(str(value) == spelt for spelt, value in values.items()):  # 007 stays as written.
            return np.array([values.get(cell) for cell in text], dtype=object)
    return text.to_numpy(object)


def _one_spelling(text: pd.Series, notes: list[str]) -> pd.Series:
    """Replace `Yes` and `yes` by the commoner of the two."""
    spellings = text.value_counts().index.to_series()
    usual = spellings.groupby(keys_of(spellings).to_numpy()).transform("first")
    if len(merged := usual[usual != spellings]):
        pairs = ", ".join(f"{rare!r} as {common!r}" for rare, common in merged[:5].items())
        notes.append(f"In column {text.name!r}, read {pairs}.")
    return text.map(usual)
