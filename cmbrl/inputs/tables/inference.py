"""Choose each column's kind from its training cells, and learn what that kind stores."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from cmbrl.errors import listing
from cmbrl.inputs.scaler import pooled_bounds
from cmbrl.inputs.tables.columns import (
    CYCLES,
    LEADING_ZERO,
    SPREADSHEET_ERROR,
    CategoryColumn,
    Column,
    DateColumn,
    DurationColumn,
    NumberColumn,
    bounds_note,
    category_keys,
    words_note,
)
from cmbrl.inputs.tables.identifiers import (
    EMAIL,
    MIN_SUBJECTS,
    identifies_people,
    is_identifier,
    is_row_number,
)
from cmbrl.io.cells import as_value_text, keys_of
from cmbrl.io.dates import (
    ORDINARY_DAYS,
    DateFormat,
    looks_like_dates,
    looks_like_durations,
    parse_dates,
    parse_durations,
)
from cmbrl.io.numbers import ParsedNumbers, TableMarks
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE

FEW_VALUES = 10
"""Up to this many distinct numbers may be the codes of categories."""
MAX_CATEGORIES = 100
MAX_WORDS = 5
"""At most this many categories, and words among numbers, get an indicator."""
_CODE = r"[A-Za-z]{1,3}[-.]?[0-9][0-9A-Za-z.-]*|[0-9][0-9.]*-?[A-Za-z][0-9A-Za-z.]{0,5}"
_WITH_UNIT = r"^[-+<>]?[0-9][0-9.,]*\s*([^0-9\s.,][^0-9]{0,10})$"


class LeftOut(Exception):
    """Raised when a column cannot be used. The message gives the reason."""


@dataclass(frozen=True)
class ColumnFitter:
    """Fits the columns of one training table, and collects notes on them by topic."""

    marks: TableMarks
    person: pd.Series
    """A number for the person of each row."""
    notes: dict[str, str] = field(default_factory=dict)

    def fit(self, cells: pd.Series, keep: bool) -> Column:
        """Fit a column of any kind, or raise `LeftOut`.

        With `keep`, it is left out only if it is constant or empty, or may not be stored.
        """
        column = self._fit_quantity(cells, keep)
        if column is None and not keep and is_identifier(cells):
            raise LeftOut("an identifier")
        return column or self.fit_category(cells, keep)

    def _fit_quantity(self, cells: pd.Series, keep: bool) -> Column | None:
        """Fit dates, durations or numbers. Categories give None."""
        if isinstance(cells.dtype, pd.CategoricalDtype) and not _has_value_labels(cells):
            return None
        if not keep and _is_nested(cells):
            raise LeftOut("lists or other nested values (give each part a column of its own)")
        column = ParsedNumbers(cells)
        if len(column.words) and looks_like_dates(cells):
            return self._fit_date(cells)
        if len(column.words) and looks_like_durations(cells):
            if parse_durations(cells).nunique() < 2:
                raise LeftOut("constant")
            return DurationColumn(str(cells.name))
        if unit := self._common_unit(column):
            column = ParsedNumbers(cells, unit)
        if holds_codes(column):
            note = f"Column {cells.name!r} is read as codes, and not as numbers."
            self.notes[f"codes in {cells.name}"] = note
            return None
        return self._fit_number(column, unit, keep)

    def _fit_number(self, column: ParsedNumbers, unit: str, keep: bool) -> NumberColumn | None:
        numbers = column.tentative.dropna()
        distinct = numbers.iloc[:1_000].nunique()  # Counting all is slow, and few are what matters.
        if distinct <= FEW_VALUES:
            distinct = numbers.nunique()
        words = column.words
        if len(words):
            words = words[~words.str.fullmatch(SPREADSHEET_ERROR)]
        if len(words) or len(column.bounds):
            many_words = len(numbers) < 4 * len(words) and words.nunique() > MAX_WORDS
            if many_words or distinct <= FEW_VALUES:
                return None
        column.refuse_infinite()
        if not distinct:
            raise LeftOut("empty")
        if distinct == 1:  # One value and blanks become 1 and 0.
            return None
        if not keep and is_row_number(numbers):
            raise LeftOut("a row number")
        if not keep and is_identifier(numbers):
            raise LeftOut("an identifier")
        common = sorted(self._shared(keys_of(words)).index[:MAX_WORDS]) if len(words) else []
        noted = self._note_words(column, common)
        name = str(column.cells.name)
        return NumberColumn(name, column.learn_marks(self.marks), unit, common, noted)

    def _note_words(self, column: ParsedNumbers, common: list[str]) -> list[str]:
        """Note how the cells that are not plain numbers are read. Returns `NumberColumn.noted`."""
        name = column.cells.name
        noted = []
        if len(words := column.words):
            keys = keys_of(words)
            if common:
                shown = listing(words.groupby(keys).first()[common])
                note = f"In column {name!r}, {shown} is not a number, and is read as a category."
                self.notes[f"categories in {name}"] = note
            if len(others := words[~keys.isin(common)]):
                self.notes[f"words in {name}"] = words_note(others)
                noted.append("words")
        if len(column.bounds):
            self.notes[f"bounds in {name}"] = bounds_note(column.bounds)
            noted.append("bounds")
        return noted

    def _common_unit(self, column: ParsedNumbers) -> str:
        """Find the unit, such as kg, that follows the number in nearly all cells."""
        words = column.words
        if len(words) <= column.tentative.count() or words.nunique() <= FEW_VALUES:
            return ""
        units = words[:: len(words) // 1_000 + 1].str.lower().str.extract(_WITH_UNIT)[0]
        counts = self._shared(units)
        return str(counts.index[0]) if counts.max() >= 0.8 * len(units) else ""

    def fit_category(self, cells: pd.Series, keep: bool) -> CategoryColumn:
        """Fit a column as categories, or raise `LeftOut`."""
        name = str(cells.name)
        keys = category_keys(cells)
        filled = keys[keys != ""]
        distinct = keys.nunique()
        if distinct < 2:
            raise LeftOut("constant")
        if not keep and distinct > max(MIN_SUBJECTS, len(filled) / 2):
            raise LeftOut("free text or an identifier (--text reads free text)")
        if identifies_people(cells):
            raise LeftOut(
                "names of people, which a model does not store (rename it if it has none)"
            )
        what = f"categories in column {name!r}"
        limits.refuse_above(limits.CATEGORIES, distinct, what, "Leave it out, or merge some.")
        blank = [""] if len(filled) < len(keys) else []
        kept = sorted([*blank, *self._shared(filled).index][:MAX_CATEGORIES], reverse=True)
        if not kept:
            raise LeftOut(
                f"categories of under {MIN_PEOPLE} people each, which a model does not store"
            )
        rare = float(1 - filled.isin(kept).mean())
        if rare > 0.5:
            self.notes[f"rare in {name}"] = (
                f"In column {name!r}, {rare:.0%} of the filled cells hold categories that are too "
                f"rare to be told apart. A model stores only those that {MIN_PEOPLE} people share."
            )
        return CategoryColumn(name, kept, 1 if len(kept) == 2 else len(kept), rare)

    def _fit_date(self, cells: pd.Series) -> DateColumn:
        dates = parse_dates(cells)
        if dates.seconds.nunique() < 2:
            raise LeftOut("constant")
        is_ordinary = dates.days == dates.days.clip(*ORDINARY_DAYS)
        days = dates.days[is_ordinary]
        span = pooled_bounds(days, self.person.to_numpy()[is_ordinary]) if len(days) else None
        cycles = [
            cycle
            for cycle, length in CYCLES.items()
            if len(days) and np.ptp(days) >= 2 * length and np.ptp(days % length) > 1e-6
        ]
        return DateColumn(str(cells.name), DateFormat.of(cells, dates, span), cycles)

    def _shared(self, text: pd.Series) -> pd.Series:
        """Count the rows of each value that a model may store, commonest first.

        Those are the values that `MIN_PEOPLE` people have. An e-mail address is never one.
        """
        pairs = pd.DataFrame({"value": text.astype("str"), "person": self.person.loc[text.index]})
        counts = pairs.groupby("value")["person"].agg(["size", "nunique"])
        shared = (counts["nunique"] >= MIN_PEOPLE) & ~counts.index.str.contains(EMAIL)
        return counts["size"][shared].sort_values(ascending=False, kind="stable")


def is_mostly_numbers(column: ParsedNumbers) -> bool:
    """Whether at least four in five of the filled cells are numbers."""
    return bool(column.tentative.count() >= 4 * len(column.words))


def holds_codes(column: ParsedNumbers) -> bool:
    """Whether cells that are mostly digits are codes: 428 beside V58, or 042 beside 0042."""
    if not column.is_text or not (count := column.tentative.count()):
        return False
    if column.words.str.fullmatch(_CODE).sum() >= max(2, 0.01 * count, len(column.words) / 2):
        return True
    text = as_value_text(column.cells)
    if not text.str.fullmatch(LEADING_ZERO).any():
        return False
    digits = text[text.str.fullmatch("[0-9]+")].drop_duplicates()
    return bool(digits.str.lstrip("0").duplicated().any())


def _has_value_labels(cells: pd.Series) -> bool:
    """Whether a Categorical holds the many values of a quantity, with Stata's labels on some."""
    values = ParsedNumbers(pd.Series(cells.cat.categories, name=cells.name))
    return bool(values.tentative.count() > FEW_VALUES and (cells.cat.ordered or len(values.words)))


def _is_nested(cells: pd.Series) -> bool:
    filled = cells.dropna()[:100] if cells.dtype.kind in "OV" else []
    return bool(len(filled)) and all(map(pd.api.types.is_list_like, filled))
