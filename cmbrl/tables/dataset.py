"""A table file as a data set: which column is what, and which rows have a label."""

from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.data.dataset import Array, Dataset, ImageFiles, Inputs
from cmbrl.errors import InputError, listing
from cmbrl.images.decode import DATA_URL
from cmbrl.params.schema import DataParams
from cmbrl.tables.cells import (
    MISSING,
    NO_NUMBER,
    Names,
    as_numbers,
    as_text,
    finite_numbers,
    first_cell,
    keys_of,
)
from cmbrl.tables.columns import ALMOST_A_NUMBER
from cmbrl.tables.files import read_table

MANY_NUMBERS = 20


def table_dataset(path: Path, params: DataParams) -> Dataset:
    given = [params.domain, params.group, params.image_column]
    names = [name for name in given if name is not None]
    target = [] if params.target is None else [params.target]
    table = read_table(
        path,
        target + names,
        numeric=None if params.image_column is None else target,
        verbatim=[*names, *params.drop],
        keep_text=target,
    )
    if params.target is None:
        raise InputError(f"Name the column to predict with --target: {listing(table.columns)}.")
    columns = Names("column", table.columns)
    roles = [columns.find(name) for name in target + names]
    if len(set(roles)) < len(roles):
        raise InputError(
            f"One column cannot play two parts, and these are named: {listing(roles)}."
        )

    def column(name: str) -> pd.Series:
        return table[columns.find(name)]

    notes: list[str] = []
    x: Inputs = table.drop(columns=[*roles, *map(columns.find, params.drop)])
    if params.image_column is not None:
        x = image_column(column(params.image_column), path.parent)
    y = _labels(column(params.target), params.task == "regression", notes)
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


def image_column(cells: pd.Series, folder: Path) -> ImageFiles:
    """Relative paths start at `folder`, and may have been written on Windows."""
    paths = [
        cell if cell.startswith(DATA_URL) else str(folder / cell.replace("\\", "/"))
        for cell in as_text(cells).fillna("")
    ]
    return ImageFiles(np.array(paths, dtype=object), str(cells.name))


def _labels(cells: pd.Series, regression: bool, notes: list[str]) -> Array:
    """Numbers or truth values where the cells spell them so, and otherwise text."""
    if pd.api.types.is_numeric_dtype(cells):
        finite_numbers(cells)
        return cells.to_numpy(object, na_value=None)
    numbers, stray = as_numbers(cells)
    many = numbers.nunique() + stray[stray.str.fullmatch(ALMOST_A_NUMBER)].nunique() > MANY_NUMBERS
    if regression or (many and not len(stray)):
        return finite_numbers(cells).to_numpy()
    if many and len(stray) < 0.2 * len(cells):
        raise InputError(f"{first_cell(stray)} is not a number, and most labels are. Correct it.")
    is_numeric = not len(stray) and numbers.nunique() > 1
    if is_numeric:
        finite_numbers(cells)
    text = _one_spelling(as_text(cells, MISSING + NO_NUMBER * is_numeric), notes)
    spellings = text.dropna().unique()
    for parse in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            values = {spelling: parse(spelling) for spelling in spellings}
        except (ValueError, KeyError):
            continue
        # Codes such as 007 stay as they are written.
        if parse is float and (numbers.dropna() % 1).any():
            return numbers.to_numpy()
        if all(str(value) == spelling for spelling, value in values.items()):
            return np.array([values.get(cell) for cell in text], dtype=object)
    return text.to_numpy(object)


def _one_spelling(text: pd.Series, notes: list[str]) -> pd.Series:
    """`Yes` and `yes` both become the commoner of the two."""
    spellings = text.value_counts().index.to_series()
    usual = spellings.groupby(keys_of(spellings).to_numpy()).transform("first")
    if len(merged := usual[usual != spellings]):
        pairs = ", ".join(f"{rare!r} as {common!r}" for rare, common in merged[:5].items())
        notes.append(f"In column {text.name!r}, read {pairs}.")
    return text.map(usual)
