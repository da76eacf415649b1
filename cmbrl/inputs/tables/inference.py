"""Choose each column's kind from its training cells, and learn what that kind stores."""

import numpy as np
import pandas as pd

from cmbrl.errors import listing
from cmbrl.inputs.names import PADDED
from cmbrl.inputs.tables.cells import filled_text, keys_of, shared_values
from cmbrl.inputs.tables.columns import (
    CYCLES,
    SPREADSHEET_ERROR,
    CategoryColumn,
    Column,
    Context,
    DateColumn,
    DurationColumn,
    NumberColumn,
    bounds_note,
    category_keys,
    words_note,
)
from cmbrl.inputs.tables.dates import (
    OPEN_ENDED,
    DateFormat,
    as_seconds,
    looks_like_dates,
    looks_like_durations,
)
from cmbrl.inputs.tables.identifiers import is_identifier, is_row_number, names_people
from cmbrl.inputs.tables.numbers import FEW_VALUES, NumberCells, count_distinct
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE

MAX_CATEGORIES, MAX_WORDS = 100, 5
"""So many of a column's commonest categories, or words among numbers, get an indicator."""
_CODE = r"[A-Za-z]{1,3}[-.]?[0-9][0-9A-Za-z.-]*|[0-9][0-9.]*-?[A-Za-z][0-9A-Za-z.]{0,5}"
_WITH_UNIT = r"^[-+<>]?[0-9][0-9.,]*\s*([^0-9\s.,][^0-9]{0,10})$"


class LeftOut(Exception):
    """Raised when a column cannot be used. The message gives the reason."""


def fit_column(
    cells: pd.Series, person: pd.Series, context: Context, *, categorical: bool, keep: bool
) -> Column:
    """Fit one column. `person` numbers the person of each row.

    With `keep`, a column is left out only if it is constant or empty, or may not be stored.
    """
    name = str(cells.name)

    def categories() -> CategoryColumn:
        if not (keep or categorical) and is_identifier(cells):
            raise LeftOut("an identifier")
        return _fit_category(cells, person, context, keep)

    if categorical or (
        isinstance(cells.dtype, pd.CategoricalDtype) and not _has_value_labels(cells)
    ):
        return categories()
    if not keep and _is_nested(cells):
        raise LeftOut("lists or other nested values (give each part a column of its own)")
    column, unit = NumberCells(cells), ""
    if len(column.words) and looks_like_dates(cells):
        return _fit_date(cells, person)
    if len(column.words) and looks_like_durations(cells):
        if as_seconds(cells).nunique() < 2:
            raise LeftOut("constant")
        return DurationColumn(name)
    if (
        len(column.words)
        and len(column.words) > column.rough.count()
        and (unit := _common_unit(column.words, person))
    ):
        column = NumberCells(cells, unit)
    if holds_codes(column):
        context.notes[f"codes in {name}"] = f"Column {name!r} is read as codes, and not as numbers."
        return categories()

    numbers, words = column.rough.dropna(), column.words
    distinct = count_distinct(numbers)
    if len(words) or len(column.bounds):
        words = words[~words.str.fullmatch(SPREADSHEET_ERROR)]
        mostly = len(numbers) >= 4 * len(words) or words.nunique() <= MAX_WORDS
        if (len(words) or len(column.bounds)) and (not mostly or distinct <= FEW_VALUES):
            return categories()
    column.refuse_infinite()
    if not distinct:
        raise LeftOut("empty")
    if distinct == 1:  # With blanks, it is a tick.
        return categories()
    if not keep and is_row_number(numbers):
        raise LeftOut("a row number")
    if not keep and is_identifier(numbers):
        raise LeftOut("an identifier")
    common = sorted(shared_values(keys_of(words), person).index[:MAX_WORDS]) if len(words) else []
    noted = _note_words(column, common, context)
    return NumberColumn(name, column.learn_marks(context.spelling), unit, common, noted)


def _note_words(column: NumberCells, common: list[str], context: Context) -> list[str]:
    """Say how the cells that are no plain numbers are read, and list the kinds that occur."""
    name, words, notes = column.cells.name, column.words, {}
    if len(words):
        is_common = keys_of(words).isin(common)
        if len(own := words[is_common].groupby(keys_of(words)).first()):
            notes["categories"] = f"{listing(own)} is not a number, and is read as a category."
        if len(others := words[~is_common]):
            notes["words"] = words_note(others)
    if len(column.bounds):
        notes["bounds"] = bounds_note(column.bounds)
    context.notes.update({f"{k} in {name}": f"In column {name!r}, {v}" for k, v in notes.items()})
    return [kind for kind in ("words", "bounds") if kind in notes]


def _has_value_labels(cells: pd.Series) -> bool:
    """Whether categories are the many values of a quantity, with Stata's labels on some."""
    values = NumberCells(pd.Series(cells.cat.categories, name=cells.name))
    return bool(values.rough.count() > FEW_VALUES and (cells.cat.ordered or len(values.words)))


def _is_nested(cells: pd.Series) -> bool:
    filled = cells.dropna()[:100] if cells.dtype.kind in "OV" else []
    return bool(len(filled)) and all(map(pd.api.types.is_list_like, filled))


def holds_codes(column: NumberCells) -> bool:
    """Whether cells that are mostly digits are codes: 428 beside V58, or 042 beside 0042."""
    if not column.is_text or not (count := column.rough.count()):
        return False
    lettered = column.words.str.fullmatch(_CODE).sum()
    if lettered >= max(2, 0.01 * count, len(column.words) / 2):
        return True
    text = filled_text(column.cells)
    if not text.str.fullmatch(PADDED).any():
        return False
    digits = text[text.str.fullmatch("[0-9]+")].drop_duplicates()
    return bool(digits.str.lstrip("0").duplicated().any())


def _common_unit(words: pd.Series, person: pd.Series) -> str:
    """Find what follows the number in nearly all of these cells, such as kg."""
    if words.nunique() <= FEW_VALUES:
        return ""
    units = words[:: len(words) // 1_000 + 1].str.lower().str.extract(_WITH_UNIT)[0]
    counts = shared_values(units, person)
    return str(counts.index[0]) if counts.max() >= 0.8 * len(units) else ""


def _fit_category(
    cells: pd.Series, person: pd.Series, context: Context, keep: bool
) -> CategoryColumn:
    name, keys = str(cells.name), category_keys(cells)
    distinct, filled = keys.nunique(), keys[keys != ""]
    if distinct < 2:
        raise LeftOut("constant")
    if not keep and distinct > max(2 * FEW_VALUES, len(filled) / 2):
        raise LeftOut("free text or an identifier (--text reads free text)")
    if names_people(cells):
        raise LeftOut("names of people, which a model does not store (rename it if it has none)")
    what = f"categories in column {name!r}"
    limits.refuse_above(limits.CATEGORIES, distinct, what, "Leave it out, or merge some.")
    blank = [""] * (len(filled) < len(keys))
    kept = sorted([*blank, *shared_values(filled, person).index][:MAX_CATEGORIES], reverse=True)
    if not kept:
        raise LeftOut(f"categories of under {MIN_PEOPLE} people each, which a model does not store")
    rare = float(1 - filled.isin(kept).mean())
    if rare > 0.5:
        context.notes[f"rare in {name}"] = (
            f"In column {name!r}, {rare:.0%} of the filled cells hold categories that are too rare "
            f"to be told apart. A model stores only those that {MIN_PEOPLE} people share."
        )
    return CategoryColumn(name, kept, 1 if len(kept) == 2 else len(kept), rare)


def _fit_date(cells: pd.Series, person: pd.Series) -> DateColumn:
    form, days = DateFormat.fit(cells, person.to_numpy())
    if len(np.unique(days[~np.isnan(days)])) < 2:
        raise LeftOut("constant")
    days = days[days == days.clip(*OPEN_ENDED)]
    cycles = [
        cycle
        for cycle, length in CYCLES.items()
        if len(days) and np.ptp(days) >= 2 * length and np.ptp(days % length) > 1e-6
    ]
    return DateColumn(str(cells.name), form, cycles)
