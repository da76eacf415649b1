"""The kinds of column. Each is chosen and fitted on training rows, and turns cells into numbers."""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cmbrl import limits
from cmbrl.data.dataset import Array
from cmbrl.errors import InputError
from cmbrl.tables.cells import as_numbers, as_text, finite_numbers, first_cell, keys_of
from cmbrl.tables.dates import as_dates, looks_like_dates

CODED_CATEGORIES = 100
FEW_VALUES = 10
IDENTIFIER = re.compile(r"(?i:unnamed.*|index|row|#|(.*[\W_])?id)|.*[a-z]I[dD]")
ALMOST_A_NUMBER = r"[^0-9A-Za-z]{0,3}[0-9][0-9., ]*[^0-9]{0,10}"
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


class LeftOut(Exception):
    """Its text says why a column is of no use."""


@dataclass(frozen=True)
class NumberColumn:
    """A missing value gets the mean. It gets no indicator, which would mostly tell the site."""

    kind: ClassVar = "number"
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, cells: pd.Series) -> list[Array]:
        return [finite_numbers(cells).to_numpy()]


@dataclass(frozen=True)
class CategoryColumn:
    """An indicator per category. A rare, new or missing one is unknown, and gets the averages."""

    kind: ClassVar = "category"
    name: str
    categories: list[str]
    indicators: int

    @property
    def names(self) -> list[str]:
        return [f"{self.name} = {key or 'missing'}" for key in self.categories[: self.indicators]]

    def encode(self, cells: pd.Series) -> list[Array]:
        codes = pd.Index(self.categories).get_indexer(pd.Index(_category_keys(cells)))
        one = np.float32(1)
        return [np.where(codes < 0, np.nan, one * (codes == i)) for i in range(self.indicators)]


@dataclass(frozen=True)
class DateColumn:
    """Days since 1970, and the position in each cycle that the training rows go through twice."""

    kind: ClassVar = "date"
    name: str
    day_first: bool | None
    cycles: list[str]

    @property
    def names(self) -> list[str]:
        waves = [f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return [self.name, *(f"{self.name}: {wave}" for wave in waves)]

    def encode(self, cells: pd.Series) -> list[Array]:
        days = _days(as_dates(cells, self.day_first)[0])
        angles = [2 * math.pi * days / CYCLES[cycle] for cycle in self.cycles]
        return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


Column = NumberColumn | CategoryColumn | DateColumn
KINDS: dict[str, Any] = {kind.kind: kind for kind in (NumberColumn, CategoryColumn, DateColumn)}


def fit_column(cells: pd.Series, categorical: bool) -> Column:
    name = str(cells.name)
    if categorical or isinstance(cells.dtype, pd.CategoricalDtype):
        return _fit_category(cells)
    numbers, stray = as_numbers(cells)
    if not len(stray):
        present = finite_numbers(cells).dropna()
        if present.nunique() < 2:
            raise LeftOut("constant" if len(present) else "empty")
        if _numbers_rows(name, present):
            raise LeftOut("a row number")
        return NumberColumn(name)
    if looks_like_dates(cells):
        return _fit_date(cells)
    almost = stray[stray.str.fullmatch(ALMOST_A_NUMBER)]
    mostly_numbers = numbers.count() + len(almost) >= 0.8 * (numbers.count() + len(stray))
    if mostly_numbers and numbers.nunique() + almost.nunique() > FEW_VALUES:
        raise InputError(
            f"{first_cell(stray)} is not a number, though the column seems to hold numbers. "
            "Correct it, or name the column in data.drop or data.categorical."
        )
    return _fit_category(cells)


def _numbers_rows(name: str, values: pd.Series) -> bool:
    """Whole numbers that never repeat: under an identifier's name, or too dense to be chance."""
    if len(values) < 2 * FEW_VALUES or not (values % 1 == 0).all() or not values.is_unique:
        return False
    return bool(IDENTIFIER.fullmatch(name) or len(values) ** 2 > 30 * np.ptp(values))


def _category_keys(cells: pd.Series) -> pd.Series:
    return keys_of(as_text(cells).fillna(""))


def _fit_category(cells: pd.Series) -> CategoryColumn:
    counts = _category_keys(cells).value_counts().sort_index()
    counts = counts.sort_values(ascending=False, kind="stable")
    if len(counts) < 2:
        raise LeftOut("constant")
    if len(counts) > max(2 * FEW_VALUES, (len(cells) - counts.get("", 0)) / 2):
        raise LeftOut("free text or an identifier")
    what = f"categories in column {cells.name!r}"
    limits.refuse_above(limits.CATEGORIES, len(counts), what, "Leave it out, or merge some.")
    kept = sorted(counts.index[:CODED_CATEGORIES], reverse=True)
    return CategoryColumn(str(cells.name), kept, 1 if len(kept) == 2 else len(kept))


def _days(dates: pd.Series) -> Array:
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def _fit_date(cells: pd.Series) -> DateColumn:
    dates, day_first = as_dates(cells, None)
    days = _days(dates.dropna())
    if len(np.unique(days)) < 2:
        raise LeftOut("constant")
    cycles = [
        cycle
        for cycle, length in CYCLES.items()
        if np.ptp(days) >= 2 * length and np.ptp(days % length) > 1e-6
    ]
    return DateColumn(str(cells.name), day_first, cycles)
