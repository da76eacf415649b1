"""Choose each column's kind from its training cells, and notice the ones that name a subject."""

import re

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import PADDED
from cmbrl.inputs.tables.cells import filled_text, keys_of
from cmbrl.inputs.tables.columns import (
    CYCLES,
    CategoryColumn,
    Column,
    Context,
    DateColumn,
    DurationColumn,
    NumberColumn,
    category_keys,
    days_of,
)
from cmbrl.inputs.tables.dates import as_dates, as_seconds, looks_like_dates, looks_like_durations
from cmbrl.inputs.tables.numbers import NumberCells
from cmbrl.utils import limits

CODED_CATEGORIES = 100
FEW_VALUES = 10
CODED_WORDS, MIN_WORD_ROWS = 5, 10
MAX_ROWS_OF_A_SUBJECT = 100
IDENTIFIER = re.compile(r"(?i:unnamed.*|index|row|#|(.*[\W_])?id)|.*[a-z]I[dD]")
SUBJECT = re.compile(
    r"(?i)(patient|subject|person|participant|customer|user|mrn)([\W_]*(id|no|nr|nbr|num|number|#))?"
)
RANK = re.compile(r"(?i).*(rank|position|place).*")
_CODE = r"[A-Za-z]{1,3}[-.]?[0-9][0-9A-Za-z.-]*|[0-9][0-9.]*-?[A-Za-z][0-9A-Za-z.]{0,5}"
_WITH_UNIT = r"^[-+<>]?[0-9][0-9.,]*\s*([^0-9\s.,][^0-9]{0,10})$"
_SPREADSHEET_ERROR = r"#[A-Z/0]+[!?]|#+"


class LeftOut(Exception):
    """Raised when a column cannot be used. The message gives the reason."""


def fit_column(cells: pd.Series, context: Context, *, categorical: bool, keep: bool) -> Column:
    """Choose a column's kind, and learn what that kind stores.

    With `keep`, a column is left out only if it is constant or empty.
    """
    name = str(cells.name)
    if categorical or isinstance(cells.dtype, pd.CategoricalDtype):
        return _fit_category(cells, keep)
    column, unit = NumberCells(cells), ""
    if len(column.words) and looks_like_dates(cells):
        return _fit_date(cells)
    if len(column.words) and looks_like_durations(cells):
        if as_seconds(cells).nunique() < 2:
            raise LeftOut("constant")
        return DurationColumn(name)
    if len(column.words) > column.rough.count() and (unit := _common_unit(column.words)):
        column = NumberCells(cells, unit)
    if holds_codes(column):
        context.notes[f"codes in {name}"] = f"Column {name!r} is read as codes, and not as numbers."
        return _fit_category(cells, keep)

    numbers = column.rough.dropna()
    words = column.words[~column.words.str.fullmatch(_SPREADSHEET_ERROR)]
    if len(words) or len(column.bounds):
        mostly = len(numbers) >= 4 * len(words) or words.nunique() <= CODED_WORDS
        if not mostly or numbers.nunique() <= FEW_VALUES:
            return _fit_category(cells, keep)
    column.refuse_infinite()
    if not len(numbers):
        raise LeftOut("empty")
    if numbers.nunique() == 1:  # With blanks, it is a tick.
        return _fit_category(cells, keep)
    if not keep and (reason := _mere_numbering(name, numbers)):
        raise LeftOut(reason)
    counts = keys_of(words).value_counts().sort_index().nlargest(CODED_WORDS)
    common = sorted(counts.index[counts >= MIN_WORD_ROWS])
    return NumberColumn(name, column.learn_marks(context.spelling), unit, common)


def holds_codes(column: NumberCells) -> bool:
    """Whether cells that are mostly digits are codes: 428 beside V58, or 042 beside 0042."""
    count = column.rough.count()
    if not column.is_text or not count:
        return False
    lettered = column.words.str.fullmatch(_CODE).sum()
    if lettered >= max(2, 0.01 * count, len(column.words) / 2):
        return True
    text = filled_text(column.cells)
    if not text.str.fullmatch(PADDED).any():
        return False
    digits = text[text.str.fullmatch("[0-9]+")].drop_duplicates()
    return bool(digits.str.lstrip("0").duplicated().any())


def _common_unit(words: pd.Series) -> str:
    """Find what follows the number in nearly all of these cells, such as kg."""
    if words.nunique() <= FEW_VALUES:
        return ""
    units = words[:1_000].str.lower().str.extract(_WITH_UNIT)[0]
    counts = units.value_counts()
    return str(counts.index[0]) if counts.max() >= 0.8 * len(units) else ""


def _mere_numbering(name: str, values: pd.Series) -> str:
    """Say why whole numbers are mere names for rows or subjects, if they are."""
    distinct = values.nunique()
    if distinct < 2 * FEW_VALUES or not (values % 1 == 0).all():
        return ""
    if IDENTIFIER.fullmatch(name) or SUBJECT.fullmatch(name):
        if distinct == len(values):
            return "a row number"
        return "an identifier" * (len(values) <= MAX_ROWS_OF_A_SUBJECT * distinct)
    # A rank is as dense as a row number, but does not follow the order of the rows.
    dense = distinct == len(values) and len(values) ** 2 > 30 * np.ptp(values)
    in_order = abs(np.sign(np.diff(values)).mean()) > 0.8
    return "a row number" * bool(dense and in_order and not RANK.fullmatch(name))


def names_a_subject(cells: pd.Series, y: Array) -> bool:
    """Whether a column seems to say which patient, say, each of several rows belongs to.

    Either its name says so, or each of its values has one label and neighbouring values do not.
    """
    if cells.dtype.kind in "mM" or (
        cells.dtype.kind == "f" and (cells[:100].astype(float) % 1 > 0).any()
    ):
        return False
    codes, distinct = pd.factorize(cells.astype("str") if cells.dtype == object else cells)
    known = (codes >= 0) & ~np.isin(codes, np.flatnonzero(filled_text(pd.Series(distinct)).isna()))
    if (
        len(distinct) < 2 * FEW_VALUES
        or not 1.2 <= known.sum() / len(distinct) <= MAX_ROWS_OF_A_SUBJECT
    ):
        return False
    if IDENTIFIER.fullmatch(str(cells.name)) or SUBJECT.fullmatch(str(cells.name)):
        return True
    labels = pd.Series(y[known]).groupby(codes[known])
    by_chance = 1 - np.square(pd.Series(y).value_counts(normalize=True)).sum()
    if labels.nunique().max() > 1 or by_chance * (known.sum() - len(distinct)) < 2 * FEW_VALUES:
        return False
    values = NumberCells(pd.Series(distinct)).rough[labels.first().index]
    in_order = labels.first().to_numpy()[np.argsort(values.to_numpy())]
    return bool(values.notna().all() and (np.diff(in_order) != 0).mean() > by_chance / 2)


def _fit_category(cells: pd.Series, keep: bool) -> CategoryColumn:
    counts = category_keys(cells).value_counts().sort_index()
    counts = counts.sort_values(ascending=False, kind="stable")
    if len(counts) < 2:
        raise LeftOut("constant")
    filled = counts.drop("", errors="ignore")
    if not keep and len(counts) > max(2 * FEW_VALUES, filled.sum() / 2):
        raise LeftOut("free text or an identifier (--text reads free text)")
    what = f"categories in column {cells.name!r}"
    limits.refuse_above(limits.CATEGORIES, len(counts), what, "Leave it out, or merge some.")
    kept = sorted(counts.index[:CODED_CATEGORIES], reverse=True)
    rare = float(filled.drop(kept, errors="ignore").sum() / filled.sum())
    return CategoryColumn(str(cells.name), kept, 1 if len(kept) == 2 else len(kept), rare)


def _fit_date(cells: pd.Series) -> DateColumn:
    dates, orders = as_dates(cells, None)
    days = days_of(dates.dropna())
    if len(np.unique(days)) < 2:
        raise LeftOut("constant")
    cycles = [
        cycle
        for cycle, length in CYCLES.items()
        if np.ptp(days) >= 2 * length and np.ptp(days % length) > 1e-6
    ]
    return DateColumn(str(cells.name), orders, cycles)
