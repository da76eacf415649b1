"""Read a column that is no feature, such as the label, as numbers or as categories."""

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import MISSING, NO_NUMBER, NUMBER
from cmbrl.inputs.tables.cells import as_text, first_cell, keys_of
from cmbrl.inputs.tables.columns import bounds_note, words_note
from cmbrl.inputs.tables.inference import holds_codes
from cmbrl.inputs.tables.numbers import NumberCells, TableSpelling

MANY_NUMBERS = 20
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


def read_values(cells: pd.Series, spelling: TableSpelling, notes: list[str], codes: bool) -> Array:
    """Read numbers as floats, and anything else, or `codes`, as objects. Missing is NaN."""
    column = NumberCells(cells)
    are_measures = column.used and column.rough.count() >= 4 * len(column.words)
    task = "regression" if are_measures and not (codes or holds_codes(column)) else "auto"
    values = pd.Series(read_labels(cells, task, spelling, notes), dtype=object)
    codes |= isinstance(cells.dtype, pd.CategoricalDtype)
    is_numeric = not codes and pd.api.types.infer_dtype(values.dropna()) in _NUMBERS
    return values.to_numpy(float if is_numeric else object, True, np.nan)


def read_weights(cells: pd.Series, spelling: TableSpelling) -> Array:
    """Read numbers however they are spelt. Words stay as they are, to be refused by their line."""
    column = NumberCells(cells)
    numbers = column.values(column.learn_marks(spelling), spelling)
    words = cells.index.isin([*column.words.index, *column.bounds.index])
    return (numbers.astype(object).mask(words, cells) if words.any() else numbers).to_numpy()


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
    text = one_spelling(text, notes)
    spellings = text.dropna().unique()
    for parse in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            values = {spelt: parse(spelt) for spelt in spellings}
        except (ValueError, KeyError):
            continue
        if all(str(value) == spelt for spelt, value in values.items()):  # 007 stays as written.
            return np.array([values.get(cell) for cell in text], dtype=object)
    return text.to_numpy(object)


def one_spelling(text: pd.Series, notes: list[str]) -> pd.Series:
    """Replace `Yes` and `yes` by the commoner of the two."""
    spellings = text.value_counts().index.to_series()
    usual = spellings.groupby(keys_of(spellings).to_numpy()).transform("first")
    if len(merged := usual[usual != spellings]):
        pairs = ", ".join(f"{rare!r} as {common!r}" for rare, common in merged[:5].items())
        notes.append(f"In column {text.name!r}, read {pairs}.")
    return text.map(usual)
