"""The kinds of column. Each holds what was learnt in training, and turns cells into numbers."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Reading, Unknown
from cmbrl.io.cells import MAX_DIGITS, as_text, count_cells, keys_of, quote_commonest, quote_first
from cmbrl.io.dates import DAYS_PER_YEAR, DateFormat, parse_durations
from cmbrl.io.numbers import ParsedNumbers, TableMarks

CYCLES = {"year": DAYS_PER_YEAR, "week": 7.0, "day": 1.0}
SPREADSHEET_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NUM!|NULL!|SPILL!|CALC!|NAME\?|#*)"
LEADING_ZERO = r"0[0-9].*"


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
                reading.unknown[self.name] = Unknown(is_unknown, quote_commonest(others))
                if "words" not in self.noted or not column.tentative.count():
                    _add_note(reading, f"words in {self.name}", words_note(others), others)
        if len(column.bounds) and "bounds" not in self.noted:
            _add_note(reading, f"bounds in {self.name}", bounds_note(column.bounds), column.bounds)
        return [column.values(marks, self.marks).to_numpy(), *indicators]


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
        keys = category_keys(cells)
        codes = pd.Index(self.categories).get_indexer(pd.Index(keys))
        filled = (keys != "").to_numpy()
        if (new := (codes < 0) & filled).any():
            codes[new] = self._match_as_numbers(keys[new])
        if (unknown := (codes < 0) & filled).any():
            reading.unknown[self.name] = Unknown(unknown, quote_commonest(cells[unknown]))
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
        if known.str.fullmatch(LEADING_ZERO).any():
            values = values.mask(keys.str.fullmatch(LEADING_ZERO))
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
    format: DateFormat
    cycles: list[str]
    """Those that the training rows go through at least twice."""

    @property
    def names(self) -> list[str]:
        waves = [f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return [self.name, *(f"{self.name}: {wave}" for wave in waves)]

    def encode(self, cells: pd.Series, marks: TableMarks, reading: Reading) -> list[Array]:
        days = self.format.days(cells, hour_matters="day" in self.cycles)
        angles = [2 * math.pi * days / CYCLES[cycle] for cycle in self.cycles]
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
        return [parse_durations(cells).to_numpy()]


Column = NumberColumn | CategoryColumn | DateColumn | DurationColumn


def stored_column(kind: str, **fields: Any) -> Column:
    """Rebuild a column from its kind and its fields."""
    if kind == DateColumn.kind:
        fields["format"] = DateFormat(**fields["format"])
    classes: dict[str, type[Column]] = {column.kind: column for column in get_args(Column)}
    return classes[kind](**fields)


def category_keys(cells: pd.Series) -> pd.Series:
    """Normalise the spelling of categories. A missing one is the empty string."""
    return keys_of(as_text(cells).fillna("")).astype("str")


def _as_numbers(keys: pd.Series) -> pd.Series:
    is_no_code = keys.str.contains("^[<>≤≥]") | (keys.str.len() > MAX_DIGITS)
    column = ParsedNumbers(keys.mask(is_no_code))
    return column.readings["," if set(column.proven) == {","} else "."]


def words_note(words: pd.Series) -> str:
    """Say that these cells of a numeric column are read as missing."""
    where = count_cells(words)
    note = f"In column {words.name!r}, text among the numbers is read as missing, in {where}."
    errors = words[words.str.fullmatch(SPREADSHEET_ERROR)].unique()
    return f"{note} {listing(errors)} is not a number." if len(errors) else note


def bounds_note(bounds: pd.Series) -> str:
    """Say how cells like <0.5 are read."""
    where = count_cells(bounds)
    return (
        f"In column {bounds.name!r}, a limit with < or > is read as that limit itself, in {where}."
    )


def _add_note(reading: Reading, topic: str, note: str, cells: pd.Series) -> None:
    reading.notes[topic] = note
    reading.examples[topic] = quote_commonest(cells)
