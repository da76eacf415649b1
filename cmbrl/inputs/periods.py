"""Domains that are periods: cut dates into them, and put their names in the order of time."""

import calendar
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.names import NUMBER, key_of
from cmbrl.inputs.tables.dates import MONTHS, DateFormat, looks_like_dates
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits

UNITS = ("year", "quarter", "month", "week", "day")
MIN_PERIODS, MAX_PERIODS = 6, 24
"""`auto` takes the longest unit that gives the first, if there are more dates than the second."""
MIN_ROWS_PER_DATE = 30
_CYCLIC = {"spring", "summer", "autumn", "fall", "winter"} | {
    day.lower() for day in (*calendar.day_name, *calendar.day_abbr)
}
_CURE = "Name them by numbers or dates, such as 2024-03."


def as_days(cells: pd.Series) -> Array | None:
    """Read dates as days since 1970, with NaN for an empty cell. Anything else gives None."""
    if cells.dtype.kind in "biuf" or not looks_like_dates(cells.drop_duplicates()):
        return None
    return DateFormat.fit(cells, np.arange(len(cells)))[1]


def period_names(days: Array, unit: str) -> Array:
    """Name each day's period: 2024, 2024-Q1, 2024-03, 2024-W11 or 2024-03-15."""
    codes, distinct = pd.factorize(np.floor(days))
    dates = pd.DatetimeIndex(distinct.astype("int64").astype("datetime64[D]"))
    if unit == "quarter":
        names = [f"{date.year}-Q{date.quarter}" for date in dates]
    else:
        pattern = {"year": "%Y", "month": "%Y-%m", "week": "%G-W%V", "day": "%Y-%m-%d"}[unit]
        names = list(dates.strftime(pattern))
    return np.array([*names, None], dtype=object)[codes]


def fitting_unit(days: Array) -> str:
    """Choose the longest unit of time that gives enough periods."""
    known = np.unique(np.floor(days[~np.isnan(days)]))
    counts = {unit: len(set(period_names(known, unit))) for unit in UNITS}
    return next((unit for unit in UNITS if counts[unit] >= MIN_PERIODS), UNITS[-1])


def with_periods(dataset: Dataset, params: DataParams) -> Dataset:
    """Cut domains that are dates into periods, as data.period asks."""
    if params.period == "none":
        return dataset
    cells = pd.Series([] if dataset.domain is None else dataset.domain, name=params.domain)
    cells = cells.rename(cells.name or "domains")
    if params.period == "auto":
        dates = cells.nunique()
        too_many = dates > min(limits.DOMAINS, len(cells) / MIN_ROWS_PER_DATE)
        if dates <= MAX_PERIODS or not (params.time_ordered or too_many):
            return dataset
    if (days := as_days(cells)) is None:
        if params.period == "auto":
            return dataset
        raise InputError("data.period cuts dates into periods, so the domains must be dates.")
    unit = fitting_unit(days) if params.period == "auto" else params.period
    note = f"The dates were cut into a domain for each {unit}. data.period sets another length."
    notes = dataset.notes + [note] * (params.period == "auto")
    return replace(dataset, domain=period_names(days, unit), notes=notes)


def category_order(column: Any, values: Any = None) -> tuple[str, ...]:
    """List the names in an ordered Categorical, first to last. Any other column gives ().

    `values` are the column's cells as they were read, if that may have changed their spelling.
    """
    dtype = getattr(column, "dtype", None)
    if not (isinstance(dtype, pd.CategoricalDtype) and dtype.ordered):
        return ()
    cells = np.asarray(column, dtype=object) if values is None else values
    ordered = pd.unique(cells[pd.Categorical(column).codes.argsort(kind="stable")])
    return tuple(str(name) for name in ordered[pd.notna(ordered)])


def in_time_order(names: Iterable[str], known: Sequence[str] = ()) -> list[str]:
    """Sort the names of periods: dates as dates, numbers as numbers, and others naturally."""
    distinct = dict.fromkeys(names)
    if distinct.keys() <= set(known):
        return [name for name in known if name in distinct]
    cells = pd.Series(sorted(distinct), dtype="str", name="domains")
    if len(cells) < 2:
        return list(cells)
    times = as_days(cells)
    if cells.str.fullmatch(NUMBER).all():
        times = cells.astype(float).to_numpy()
    if times is not None and len(np.unique(times)) == len(cells):
        return list(cells.iloc[times.argsort()])
    parts = {name: re.findall(r"[0-9]+|[^\W\d_]+", key_of(name)) for name in cells}
    if unclear := [name for name, own in parts.items() if _is_unclear(own)]:
        raise InputError(f"The order in time of {listing(unclear[:3])} is unclear. {_CURE}")
    return sorted(parts, key=lambda name: _natural_key(parts[name]))


def _is_unclear(parts: list[str]) -> bool:
    """Recognise a season or weekday, and Mar-17 or Q1-17, whose last number may be a year."""
    digits = [len(part) for part in parts if part.isdecimal()]
    within_year = parts[:1] in (["q"], ["h"]) and len(digits) > 1
    within_year |= bool(digits) and not MONTHS.keys().isdisjoint(parts)
    return not _CYCLIC.isdisjoint(parts) or (within_year and 4 not in digits)


def _natural_key(parts: list[str]) -> list[tuple[int, int, str]]:
    """Compare a year first, wherever it stands, then months and numbers by their values."""
    parts = sorted(parts, key=lambda part: not re.fullmatch("(19|20)[0-9][0-9]", part))
    numbers = [int(part) if part.isdecimal() else MONTHS.get(part) for part in parts]
    return [(1, 0, p) if n is None else (0, n, "") for p, n in zip(parts, numbers, strict=True)]
