"""Domains that are periods: cut dates into them, and put their names in the order of time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.chronology import chronological_order
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.io.dates import DAY, looks_like_dates, parse_dates
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits

UNITS = ("year", "quarter", "month", "week", "day")
MIN_PERIODS = 6
"""data.period=auto takes the longest unit of time that gives this many periods."""
MAX_PERIODS = 24
"""Up to this many dates are not cut into periods, and can be listed."""
MIN_ROWS_PER_DATE = 30
USUAL_SHARE = 0.95
"""Only the fullest periods that hold this share of the rows count, so stray dates add none."""


def as_days(cells: pd.Series) -> Array | None:
    """Read dates as days since 1970, with NaN for an empty cell. Anything else gives None."""
    if cells.dtype.kind in "biuf" or not looks_like_dates(cells.drop_duplicates()):
        return None
    return parse_dates(cells).seconds.to_numpy() / DAY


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
    """Choose the longest unit of time that gives enough periods, or else the most."""
    dates = pd.Series(np.floor(days)).value_counts(normalize=True)

    def periods(unit: str) -> int:
        shares = dates.groupby(period_names(dates.index.to_numpy(), unit)).sum()
        return 1 + int((shares.sort_values(ascending=False).cumsum() < USUAL_SHARE).sum())

    return max(UNITS, key=lambda unit: min(periods(unit), MIN_PERIODS))


def with_periods(dataset: Dataset, params: DataParams) -> Dataset:
    """Cut dates into periods, and fix the periods' order before any row is set aside."""
    if params.period != "none":
        dataset = _with_dates_cut(dataset, params)
    if not params.time_ordered or dataset.domain is None:
        return dataset
    names = [str(name) for name in pd.unique(dataset.domain[pd.notna(dataset.domain)])]
    limits.refuse_above(limits.DOMAINS, len(names), "periods", "Give dates, or longer periods.")
    return replace(dataset, periods=tuple(in_time_order(names, dataset.periods)))


def _with_dates_cut(dataset: Dataset, params: DataParams) -> Dataset:
    """Cut domains that are dates into periods, as data.period asks."""
    cells = pd.Series(dataset.domain, name=params.domain or "domains")
    unit: str = params.period
    if unit == "auto":
        most = min(limits.DOMAINS, len(cells) / MIN_ROWS_PER_DATE)
        if params.time_ordered and not dataset.periods:
            most = 0
        if cells.nunique() <= max(most, MAX_PERIODS) or (days := as_days(cells)) is None:
            return dataset
        unit = fitting_unit(days)
        note = f"The dates were cut into a domain for each {unit}. data.period sets another length."
        dataset = replace(dataset, notes=[*dataset.notes, note])
    elif (days := as_days(cells)) is None:
        raise InputError("data.period cuts dates into periods, so the domains must be dates.")
    return replace(dataset, domain=period_names(days, unit), periods=())


def category_order(column: Any, values: Any = None) -> tuple[str, ...]:
    """List the names in an ordered Categorical, first to last. Any other column gives ().

    `values` are the column's cells as they were read, if that may have changed their spelling.
    """
    column = column.squeeze(axis=1) if isinstance(column, pd.DataFrame) else column
    dtype = getattr(column, "dtype", None)
    if not (isinstance(dtype, pd.CategoricalDtype) and dtype.ordered):
        return ()
    cells = np.asarray(column, dtype=object) if values is None else values
    ordered = pd.unique(cells[pd.Categorical(column).codes.argsort(kind="stable")])
    return tuple(str(name) for name in ordered[pd.notna(ordered)])


def in_time_order(names: Iterable[str], known: Sequence[str] = ()) -> list[str]:
    """Sort the names of periods as `known` lists them, or else by the time that they spell.

    They should come in the order of their rows, which can tell where twelve months start.
    """
    distinct = list(dict.fromkeys(names))
    if len(distinct) < 2:
        return distinct
    if set(distinct) <= set(known):
        return sorted(distinct, key=known.index)
    days = as_days(pd.Series(distinct, dtype="str", name="domains"))
    if days is not None and len(np.unique(days)) == len(days) and not np.isnan(days).any():
        return [distinct[i] for i in days.argsort()]
    if (order := chronological_order(distinct)) is None:
        raise InputError(
            f"The order in time of {listing(distinct)} is unclear. Name the periods by numbers or "
            "dates, such as 2024-03. In Python or a Parquet file, you can also give their order "
            "with pd.Categorical(periods, categories=[first, ..., last], ordered=True)."
        )
    return order
