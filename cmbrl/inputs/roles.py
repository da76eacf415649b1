"""Read a table's columns that are not features: labels, weights, nuisances and subgroups."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.periods import MAX_PERIODS, as_days, category_order, fitting_unit, period_names
from cmbrl.inputs.tables.columns import FEW_VALUES, bounds_note, holds_codes, words_note
from cmbrl.inputs.target import MAX_INFERRED_CLASSES
from cmbrl.io.cells import NUMBER, Names, as_text, as_value_text, keys_of, quote_first
from cmbrl.io.numbers import NUMERIC_TYPES, ParsedNumbers, TableMarks, has_fraction
from cmbrl.utils import limits

MISSING_SUBGROUP = "(missing)"


def read_labels(cells: pd.Series, task: str, marks: TableMarks, notes: list[str]) -> Array:
    """Read labels as numbers or truth values where the cells spell them, and otherwise as text."""
    column = ParsedNumbers(cells)
    if not column.is_text:
        column.refuse_invalid()
        return cells.to_numpy(object, na_value=None)
    distinct = column.tentative.nunique()
    if task == "regression" or (distinct > MAX_INFERRED_CLASSES and _is_quantity(column)):
        if len(words := column.words) > column.tentative.count():
            raise InputError(f"{quote_first(words)} is not a number, and regression needs them.")
        notes += [words_note(words)] if len(words) else []
        notes += [bounds_note(column.bounds)] if len(column.bounds) else []
        return column.values(marks)
    if distinct < 2 or len(column.words) or len(column.bounds):
        return _as_classes(as_text(cells), notes)
    if has_fraction(numbers := column.values(marks)).any():
        return numbers
    # 1,000 becomes 1000, while 007 and True stay as they are written.
    text = as_value_text(cells)
    as_written = text.isna() | text.str.fullmatch(f"{NUMBER}|true|false", case=False)
    return _as_classes(text.where(as_written, list(map(_format_number, numbers))), notes)


def _is_quantity(column: ParsedNumbers) -> bool:
    """Whether at least four in five of the filled cells are numbers, and those are no codes."""
    return column.tentative.count() >= 4 * len(column.words) and not holds_codes(column)


def _as_classes(text: pd.Series, notes: list[str]) -> Array:
    """Convert classes to integers, floats or truth values if that loses nothing of their text."""
    text = one_spelling(text, notes)
    spellings = text.dropna().unique()
    for parse in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            values = {spelling: parse(spelling) for spelling in spellings}
        except (ValueError, KeyError):
            continue
        if all(str(value) == spelling for spelling, value in values.items()):
            return np.array([values.get(cell) for cell in text], dtype=object)
    return text.to_numpy(object)


def one_spelling(text: pd.Series, notes: list[str]) -> pd.Series:
    """Replace spellings such as `Yes` and `yes` by the commonest of them, with a note."""
    spellings = text.value_counts().index.to_series()
    usual = spellings.groupby(keys_of(spellings).to_numpy()).transform("first")
    if len(merged := usual[usual != spellings]):
        pairs = ", ".join(f"{rare!r} as {common!r}" for rare, common in merged[:5].items())
        notes.append(f"In column {text.name!r}, read {pairs}.")
    return text.map(usual)


def read_values(cells: pd.Series, marks: TableMarks, notes: list[str], codes: bool) -> Array:
    """Read numbers as floats, and anything else, or `codes`, as objects. Missing is NaN."""
    column = ParsedNumbers(cells)
    task = "regression" if column.used and not codes and _is_quantity(column) else "auto"
    values = pd.Series(read_labels(cells, task, marks, notes), dtype=object)
    kind = pd.api.types.infer_dtype(values.dropna())
    is_category = codes or kind == "boolean" or isinstance(cells.dtype, pd.CategoricalDtype)
    dtype = float if kind in NUMERIC_TYPES and not is_category else object
    return values.to_numpy(dtype, copy=True, na_value=np.nan)


def read_numbers(cells: pd.Series, marks: TableMarks) -> Array:
    """Read numbers in any spelling. Other text is kept, for the caller to match or refuse."""
    column = ParsedNumbers(cells)
    numbers = column.values(marks)
    is_word = cells.index.isin([*column.words.index, *column.bounds.index])
    return np.where(is_word, cells.to_numpy(object), numbers) if is_word.any() else numbers


def subgroups_in(table: pd.DataFrame, by: Sequence[str], codes: Sequence[str] = ()) -> pd.DataFrame:
    """Cut the columns that `by` names into subgroups. The numbers of `codes` are categories."""
    table = table.rename(columns=str)
    columns = Names("column", table.columns)
    marks = TableMarks(table)
    coded = set(map(columns.get, codes))
    names = map(columns.find, by)
    return pd.DataFrame({name: subgroups_of(table[name], marks, name in coded) for name in names})


def subgroups_of(cells: pd.Series, marks: TableMarks, codes: bool = False) -> pd.Categorical:
    """Name each row's subgroup. The categories are in the order in which to list them.

    Many numbers are cut at their quartiles, and many dates into periods. An ordered Categorical
    stays as it is.
    """
    if order := category_order(cells):
        found = pd.Categorical(cells.astype(object).map(str, na_action="ignore"), order)
    elif (days := as_days(cells)) is not None:
        few = pd.Series(np.floor(days)).nunique() <= MAX_PERIODS
        found = pd.Categorical(period_names(days, "day" if few else fitting_unit(days)))
    elif (values := read_values(cells, marks, [], codes)).dtype.kind != "f":
        found = pd.Categorical(pd.Series(values, dtype=object).map(str, na_action="ignore"))
    elif pd.Series(values).nunique() > FEW_VALUES and not _are_years(values):
        found = _cut_at_quartiles(values)
    else:
        found = pd.Categorical(values).rename_categories(_format_number)
    cure = "Choose a column with fewer values."
    limits.refuse_above(limits.DOMAINS, len(found.categories), f"subgroups of {cells.name!r}", cure)
    found = found.add_categories(MISSING_SUBGROUP).fillna(MISSING_SUBGROUP)
    return found.remove_unused_categories()


def _are_years(values: Array) -> bool:
    known = np.unique(values[~np.isnan(values)])
    return len(known) <= MAX_PERIODS and bool(np.isin(known, np.arange(1900, 2100)).all())


def _cut_at_quartiles(values: Array) -> pd.Categorical:
    """Cut at the quartiles, rounded to a tenth of the interquartile range or finer."""
    quartiles = np.nanquantile(values, [0.25, 0.5, 0.75])
    spread = np.ptp(quartiles) or np.nanstd(values)
    edges = np.unique(quartiles.round(1 - int(np.floor(np.log10(spread)))))
    edges = edges[edges < np.nanmax(values)] if edges[0] < np.nanmax(values) else edges[:1]
    shown = list(map(_format_number, edges))
    between = [f"over {low}, up to {high}" for low, high in pairwise(shown)]
    names = [f"up to {shown[0]}", *between, f"over {shown[-1]}"]
    return pd.cut(values, [-np.inf, *edges, np.inf], labels=names)


def _format_number(number: float) -> str:
    return f"{number:.15g}"
