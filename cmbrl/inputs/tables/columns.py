"""The kinds of column. Each holds what training settled, and turns cells into numbers."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import MAX_DIGITS, PADDED
from cmbrl.inputs.reader import Unknown
from cmbrl.inputs.tables.cells import as_text, count_cells, examples, first_cell, keys_of
from cmbrl.inputs.tables.dates import YEAR, DateFormat, as_seconds
from cmbrl.inputs.tables.numbers import NumberCells, TableSpelling

CYCLES = {"year": YEAR, "week": 7.0, "day": 1.0}
SPREADSHEET_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NUM!|NULL!|SPILL!|CALC!|NAME\?|#*)"


@dataclass(frozen=True)
class Context:
    """What the columns of one table share while it is read."""

    spelling: TableSpelling
    notes: dict[str, str] = field(default_factory=dict)
    unknown: dict[str, Unknown] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)

    def note(self, topic: str, cells: pd.Series, what: str) -> None:
        self.notes[topic] = f"In column {cells.name!r}, {what}"
        self.examples[topic] = examples(cells)


def words_note(words: pd.Series) -> str:
    errors = words[words.str.fullmatch(SPREADSHEET_ERROR)].unique()
    such = f" {listing(errors)} is not a number." if len(errors) else ""
    return f"text among the numbers is read as missing, in {count_cells(words)}.{such}"


def bounds_note(bounds: pd.Series) -> str:
    return f"a limit with < or > is read as that limit itself, in {count_cells(bounds)}."


@dataclass(frozen=True)
class NumberColumn:
    """A missing value gets the mean. It gets no indicator, which would mostly tell the site."""

    kind: ClassVar = "number"
    name: str
    marks: dict[str, str] = field(default_factory=dict)
    unit: str = ""
    words: list[str] = field(default_factory=list)
    """Common words among the numbers, such as T for a trace. Each gets an indicator."""
    noted: list[str] = field(default_factory=list)
    """Whether training had other "words", and "bounds". New rows may then have some too."""

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name} = {word}" for word in self.words)]

    def encode(self, cells: pd.Series, context: Context) -> list[Array]:
        column = NumberCells(cells, self.unit)
        indicators = [np.zeros(len(cells)) for _ in self.words]
        if len(column.words):
            keys = keys_of(column.words)
            indicators = [cells.index.isin(keys.index[keys == word]) * 1.0 for word in self.words]
            if len(others := column.words[~keys.isin(self.words)]):
                context.unknown[self.name] = Unknown(
                    cells.index.isin(others.index), examples(others)
                )
                if "words" not in self.noted or not column.rough.count():
                    context.note(f"words in {self.name}", others, words_note(others))
        if len(column.bounds) and "bounds" not in self.noted:
            context.note(f"bounds in {self.name}", column.bounds, bounds_note(column.bounds))
        return [column.values(self.marks, context.spelling).to_numpy(), *indicators]


@dataclass(frozen=True)
class CategoryColumn:
    """An indicator per category. A rare or new one is unknown, and gets the averages.

    If only one category could be stored, its indicator tells it from all others.
    """

    kind: ClassVar = "category"
    name: str
    categories: list[str]
    indicators: int
    rare: float = 0.0
    """The share of the training cells whose category was too rare to be kept."""

    @property
    def names(self) -> list[str]:
        return [f"{self.name} = {key or 'missing'}" for key in self.categories[: self.indicators]]

    def encode(self, cells: pd.Series, context: Context) -> list[Array]:
        keys = category_keys(cells)
        codes = pd.Index(self.categories).get_indexer(pd.Index(keys))
        filled = (keys != "").to_numpy()
        if (new := (codes < 0) & filled).any():
            codes[new] = self._by_value(keys[new])
        if (unknown := (codes < 0) & filled).any():
            context.unknown[self.name] = Unknown(unknown, examples(cells[unknown]))
        alone = len(self.categories) == 1
        by_chance = self.rare ** filled.sum() > 0.05
        if unknown.sum() > (1 + self.rare) / 2 * filled.sum() and not by_chance:
            context.note(
                f"categories of {self.name}",
                cells[unknown],
                f"most categories are unknown to the model, and are read as "
                f"{'a rare one' if alone else 'missing'}. It knows "
                f"{listing(self.categories[:5])}{' and more' * (len(self.categories) > 5)}.",
            )
        missing, one = (codes < 0) & ~(unknown & alone), np.float32(1)
        return [np.where(missing, np.nan, one * (codes == i)) for i in range(self.indicators)]

    def _by_value(self, keys: pd.Series) -> Array:
        """Match cells to the categories that spell the same number, as 5% and 0.05 do.

        So a code matches after a program has dropped its leading zeros. Where training had leading
        zeros, a code that has others is another code.
        """
        known = pd.Series(self.categories, dtype="str")
        own, values = _numbers_in(known), _numbers_in(keys)
        if known.str.fullmatch(PADDED).any():
            values = values.mask(keys.str.fullmatch(PADDED))
        repeated = own[own.duplicated(keep=False)].dropna()
        if len(unclear := keys[values.isin(repeated)]):
            alike = known[own == values[values.isin(repeated)].iloc[0]]
            raise InputError(
                f"{first_cell(unclear)} could be any of the categories {listing(alike)}. "
                "Read that column as text, so that it keeps its zeros."
            )
        positions = {value: code for code, value in own.dropna().items()}
        codes: Array = values.map(positions).fillna(-1).to_numpy(int)
        return codes


@dataclass(frozen=True)
class DateColumn:
    """Days since 1970, and the position in each cycle that the training rows go through twice."""

    kind: ClassVar = "date"
    name: str
    format: DateFormat
    cycles: list[str]

    @property
    def names(self) -> list[str]:
        waves = [f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return [self.name, *(f"{self.name}: {wave}" for wave in waves)]

    def encode(self, cells: pd.Series, context: Context) -> list[Array]:
        days = self.format.days(cells, hour_matters="day" in self.cycles)
        angles = [2 * math.pi * days / CYCLES[cycle] for cycle in self.cycles]
        return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


@dataclass(frozen=True)
class DurationColumn:
    """A duration, or a time of day, in seconds."""

    kind: ClassVar = "duration"
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, cells: pd.Series, context: Context) -> list[Array]:
        return [as_seconds(cells).to_numpy()]


Column = NumberColumn | CategoryColumn | DateColumn | DurationColumn
_KINDS: dict[str, Any] = {
    kind.kind: kind for kind in (NumberColumn, CategoryColumn, DateColumn, DurationColumn)
}


def stored_column(fields: dict[str, Any]) -> Column:
    """Rebuild a column from its `kind` and its fields."""
    if fields["kind"] == DateColumn.kind:
        fields["format"] = DateFormat(**fields["format"])
    column: Column = _KINDS[fields.pop("kind")](**fields)
    return column


def category_keys(cells: pd.Series) -> pd.Series:
    return keys_of(as_text(cells).fillna("")).astype("str")


def _numbers_in(keys: pd.Series) -> pd.Series:
    column = NumberCells(keys.mask(keys.str.contains("^[<>≤≥]") | (keys.str.len() > MAX_DIGITS)))
    return column.readings["," if set(column.shown) == {","} else "."]
