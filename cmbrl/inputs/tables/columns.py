"""The kinds of column, how a column's kind is chosen, and how each turns cells into numbers."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Reading, Unknown
from cmbrl.inputs.scaler import pooled_bounds
from cmbrl.inputs.tables import identifiers
from cmbrl.io import dates
from cmbrl.io.cells import (
    MAX_DIGITS,
    MISSING,
    as_value_text,
    key_of,
    keys_of,
    quote_first,
    to_strings,
)
from cmbrl.io.numbers import ParsedNumbers, TableMarks
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE

FEW_VALUES = 10
"""Up to this many distinct numbers may be the codes of categories."""
MAX_CATEGORIES, MAX_WORDS = 100, 5
"""At most this many categories, and words among numbers, get an indicator."""
CYCLES = {"year": dates.DAYS_PER_YEAR, "week": 7.0, "day": 1.0}
_SPREADSHEET_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NUM!|NULL!|SPILL!|CALC!|NAME\?|#*)"
_LEADING_ZERO = r"0[0-9].*"
_CODE = r"[A-Za-z]{1,3}[-.]?[0-9][0-9A-Za-z.-]*|[0-9][0-9.]*-?[A-Za-z][0-9A-Za-z.]{0,5}"
_WITH_UNIT = r"^[-+<>]?[0-9][0-9.,]*\s*([^0-9\s.,][^0-9]{0,10})$"


@dataclass(frozen=True)
class NumberColumn:
    """A column of numbers. A missing value gets no indicator, since that would reveal the site."""

    kind: ClassVar = "number"
    name: str
    marks: dict[str, str] = field(default_factory=dict)
    """From `ParsedNumbers.learn_marks`."""
    unit: str = ""
    words: list[str] = field(default_factory=list)
    """Common words among the numbers, such as T for a trace. Each gets an indicator."""
    noted: list[str] = field(default_factory=list)
    """Has "words" or "bounds" if training had a note on them. New rows then need no warning."""

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name} = {word}" for word in self.words)]

    def encode(self, cells: pd.Series, marks: TableMarks, reading: Reading) -> list[Array]:
        """Give an array for each of `names`, and add to the reading's notes and unknown cells."""
        column = ParsedNumbers(cells, self.unit)
        indicators = [np.zeros(len(cells)) for _ in self.words]
        if len(column.words):
            keys = keys_of(column.words)
            indicators = [cells.index.isin(keys.index[keys == word]) * 1.0 for word in self.words]
            if len(others := column.words[~keys.isin(self.words)]):
                is_unknown = cells.index.isin(others.index)
                reading.unknown[self.name] = Unknown(is_unknown, _commonest(others))
                if "words" not in self.noted or not column.tentative.count():
                    _add_note(reading, f"words in {self.name}", words_note(others), others)
        if len(column.bounds) and "bounds" not in self.noted:
            _add_note(reading, f"bounds in {self.name}", bounds_note(column.bounds), column.bounds)
        return [column.values(marks, self.marks), *indicators]


@dataclass(frozen=True)
class CategoryColumn:
    """A column of categories, one-hot encoded. A rare or new category is read as missing.

    If only one category could be stored, its indicator is 0 for all others.
    """

    kind: ClassVar = "category"
    name: str
    categories: list[str]
    indicators: int
    """How many of the categories get one. Of two, only the first does."""
    rare: float = 0.0
    """The share of the training cells whose category was too rare to be kept."""

    @property
    def names(self) -> list[str]:
        return [f"{self.name} = {key or 'missing'}" for key in self.categories[: self.indicators]]

    def encode(self, cells: pd.Series, marks: TableMarks, reading: Reading) -> list[Array]:
        keys, of_row = _distinct_keys(cells)
        known = {key: code for code, key in enumerate(self.categories)}
        codes = np.array([known.get(key, -1) for key in keys], dtype=int)[of_row]
        filled = (keys != "")[of_row]
        if (new := (codes < 0) & filled).any():
            codes[new] = self._match_as_numbers(_category_keys(cells[new]))
        if (unknown := (codes < 0) & filled).any():
            reading.unknown[self.name] = Unknown(unknown, _commonest(cells[unknown]))
        is_single = len(self.categories) == 1
        by_chance = self.rare ** filled.sum() > 0.05
        if unknown.sum() > (1 + self.rare) / 2 * filled.sum() and not by_chance:
            more = " and more" if len(self.categories) > 5 else ""
            note = (
                f"In column {cells.name!r}, most categories are unknown to the model, and are read "
                f"as {'a rare one' if is_single else 'missing'}. It knows "
                f"{listing(self.categories[:5])}{more}."
            )
            _add_note(reading, f"categories of {self.name}", note, cells[unknown])
        missing = (codes < 0) & ~(unknown & is_single)
        return [np.where(missing, np.float32(np.nan), codes == i) for i in range(self.indicators)]

    def _match_as_numbers(self, keys: pd.Series) -> Array:
        """Match cells to the categories that spell the same number, as 5% and 0.05 do.

        So 7 matches 007 after a program has dropped the zeros. But 07 is another code than 007.
        """
        known = pd.Series(self.categories, dtype="str")
        known_values, values = _as_numbers(known), _as_numbers(keys)
        if known.str.fullmatch(_LEADING_ZERO).any():
            values = values.mask(keys.str.fullmatch(_LEADING_ZERO))
        ambiguous = values.isin(known_values[known_values.duplicated()].dropna())
        if ambiguous.any():
            matches = known[known_values == values[ambiguous].iloc[0]]
            raise InputError(
                f"{quote_first(keys[ambiguous])} could be any of the categories "
                f"{listing(matches)}. Read that column as text, so that it keeps its zeros."
            )
        positions = {value: code for code, value in known_values.dropna().items()}
        return np.asarray(values.map(positions).fillna(-1), dtype=int)


@dataclass(frozen=True)
class DateColumn:
    """A column of dates: the days since 1970, and the sine and cosine of some `CYCLES`."""

    kind: ClassVar = "date"
    name: str
    format: dates.DateFormat
    cycles: list[str]
    """Those that the training rows go through at least twice."""

    @property
    def names(self) -> list[str]:
        waves = [f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return [self.name, *(f"{self.name}: {wave}" for wave in waves)]

    def encode(self, cells: pd.Series, marks: TableMarks, reading: Reading) -> list[Array]:
        days = self.format.days(cells, hour_matters="day" in self.cycles)
        angles = [2 * np.pi * days / CYCLES[cycle] for cycle in self.cycles]
        return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


@dataclass(frozen=True)
class DurationColumn:
    """A column of durations or times of day, in seconds."""

    kind: ClassVar = "duration"
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, cells: pd.Series, marks: TableMarks, reading: Reading) -> list[Array]:
        return [dates.parse_durations(cells).to_numpy()]


Column = NumberColumn | CategoryColumn | DateColumn | DurationColumn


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
        if column is None and not keep and identifiers.is_identifier(cells):
            raise LeftOut("an identifier")
        return column or self.fit_category(cells, keep)

    def _fit_quantity(self, cells: pd.Series, keep: bool) -> Column | None:
        """Fit dates, durations or numbers. Categories give None."""
        if isinstance(cells.dtype, pd.CategoricalDtype) and not _has_value_labels(cells):
            return None
        if not keep and _is_nested(cells):
            raise LeftOut("lists or other nested values (give each part a column of its own)")
        column = ParsedNumbers(cells)
        if len(column.words) and dates.looks_like_dates(cells):
            return self._fit_date(cells)
        if len(column.words) and dates.looks_like_durations(cells):
            if dates.parse_durations(cells).nunique() < 2:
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
        name, numbers, words = str(column.cells.name), column.tentative.dropna(), column.words
        distinct = numbers.iloc[:1_000].nunique()  # Counting all is slow, and few are what matters.
        if distinct <= FEW_VALUES:
            distinct = numbers.nunique()
        if len(words):
            words = words[~words.str.fullmatch(_SPREADSHEET_ERROR)]
        many_words = len(numbers) < 4 * len(words) and words.nunique() > MAX_WORDS
        if many_words or ((len(words) or len(column.bounds)) and distinct <= FEW_VALUES):
            return None
        if not distinct:
            raise LeftOut("empty")
        if not column.is_text:
            column.refuse_invalid()
        if distinct == 1:  # One value and blanks become 1 and 0.
            return None
        if not keep and identifiers.is_row_number(numbers):
            raise LeftOut("a row number")
        if not keep and identifiers.is_identifier(numbers):
            raise LeftOut("an identifier")
        common = sorted(self._shared(keys_of(words)).index[:MAX_WORDS]) if len(words) else []
        if common:
            shown = listing(words.groupby(keys_of(words)).first()[common])
            note = f"In column {name!r}, {shown} is not a number, and is read as a category."
            self.notes[f"categories in {name}"] = note
        return NumberColumn(name, column.learn_marks(self.marks), unit, common)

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
        keys = _category_keys(cells)
        filled = keys[keys != ""]
        distinct = keys.nunique()
        if distinct < 2:
            raise LeftOut("constant")
        if not keep and distinct > max(identifiers.MIN_SUBJECTS, len(filled) / 2):
            raise LeftOut("free text or an identifier (--text reads free text)")
        if identifiers.identifies_people(cells):
            raise LeftOut("names of people, which are not stored (rename it if it has none)")
        what = f"categories in column {name!r}"
        limits.refuse_above(limits.CATEGORIES, distinct, what, "Leave it out, or merge some.")
        blank = [""] if len(filled) < len(keys) else []
        kept = sorted([*blank, *self._shared(filled).index][:MAX_CATEGORIES], reverse=True)
        if not kept:
            raise LeftOut(f"categories of under {MIN_PEOPLE} people each, which are not stored")
        rare = float(1 - filled.isin(kept).mean())
        if rare > 0.5:
            self.notes[f"rare in {name}"] = (
                f"In column {name!r}, {rare:.0%} of the filled cells hold categories that are too "
                f"rare to be told apart. A model stores only those that {MIN_PEOPLE} people share."
            )
        return CategoryColumn(name, kept, 1 if len(kept) == 2 else len(kept), rare)

    def _fit_date(self, cells: pd.Series) -> DateColumn:
        parsed = dates.parse_dates(cells)
        if parsed.seconds.nunique() < 2:
            raise LeftOut("constant")
        days = parsed.seconds.to_numpy() / dates.DAY
        is_ordinary = days == days.clip(*dates.ORDINARY_DAYS)
        days = days[is_ordinary]
        span = pooled_bounds(days, self.person.to_numpy()[is_ordinary]) if len(days) else None
        cycles = [
            cycle
            for cycle, length in CYCLES.items()
            if len(days) and np.ptp(days) >= 2 * length and np.ptp(days % length) > 1e-6
        ]
        return DateColumn(str(cells.name), dates.DateFormat.of(cells, parsed, span), cycles)

    def _shared(self, text: pd.Series) -> pd.Series:
        """Count the rows of each value that a model may store, commonest first.

        Those are the values that `MIN_PEOPLE` people have. An e-mail address is never one.
        """
        pairs = pd.DataFrame({"value": text.astype("str"), "person": self.person.loc[text.index]})
        counts = pairs.groupby("value")["person"].agg(["size", "nunique"])
        shared = (counts["nunique"] >= MIN_PEOPLE) & ~counts.index.str.contains(identifiers.EMAIL)
        return counts["size"][shared].sort_values(ascending=False, kind="stable")


def holds_codes(column: ParsedNumbers) -> bool:
    """Whether cells that are mostly digits are codes: 428 beside V58, or 042 beside 0042."""
    if not column.is_text or not (count := column.tentative.count()):
        return False
    if column.words.str.fullmatch(_CODE).sum() >= max(2, 0.01 * count, len(column.words) / 2):
        return True
    text = as_value_text(column.cells)
    if not text.str.fullmatch(_LEADING_ZERO).any():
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


def _category_keys(cells: pd.Series) -> pd.Series:
    """Normalise the spelling of categories. A missing one is the empty string."""
    keys, of_row = _distinct_keys(cells)
    return pd.Series(keys[of_row], cells.index, "str", cells.name)


def _distinct_keys(cells: pd.Series) -> tuple[Array, Array]:
    """Give the key of each distinct cell, and the position of each row's among them."""
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.dtype.categories.dtype == "str":
        of_row, codes = pd.factorize(cells.array.codes)
        distinct = ["" if code < 0 else cells.dtype.categories[code] for code in codes]
    else:
        of_row, strings = to_strings(cells).array.factorize(use_na_sentinel=False)
        distinct = strings.to_numpy(object, na_value="")
    texts = (str(own).strip() for own in distinct)
    keys = ["" if text.lower() in MISSING else key_of(text) for text in texts]
    return np.array(keys, dtype=object), of_row


def _as_numbers(keys: pd.Series) -> pd.Series:
    is_no_code = keys.str.contains("^[<>≤≥]") | (keys.str.len() > MAX_DIGITS)
    column = ParsedNumbers(keys.mask(is_no_code))
    return pd.Series(column.readings["," if set(column.proven) == {","} else "."], keys.index)


def words_note(words: pd.Series) -> str:
    """Say that these cells of a numeric column are read as missing."""
    note = _cells_note(words, "text among the numbers is read as missing")
    errors = words[words.str.fullmatch(_SPREADSHEET_ERROR)].unique()
    return f"{note} {listing(errors)} is not a number." if len(errors) else note


def bounds_note(bounds: pd.Series) -> str:
    """Say how cells like <0.5 are read."""
    return _cells_note(bounds, "a limit with < or > is read as that limit itself")


def _cells_note(cells: pd.Series, what: str) -> str:
    """Count these cells for a note. A frame's own index may name people, so it is not quoted."""
    count = "1 cell" if len(cells) == 1 else f"{len(cells):,} cells"
    first = f" (first on line {cells.index[0]})" if cells.index.name == "line" else ""
    return f"In column {cells.name!r}, {what}, in {count}{first}."


def _add_note(reading: Reading, topic: str, note: str, cells: pd.Series) -> None:
    reading.notes[topic] = note
    reading.examples[topic] = _commonest(cells)


def _commonest(cells: pd.Series) -> str:
    """Quote the three commonest values, for a warning that is not stored."""
    values = to_strings(cells).value_counts().index
    quoted = ", ".join(repr(value[:30]) for value in values[:3])
    return f"{quoted} and more" if len(values) > 3 else quoted
