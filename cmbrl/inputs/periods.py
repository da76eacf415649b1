"""Domains that are periods: cut dates into periods, and put their names in the order of time."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.io.cells import NUMBER, key_of
from cmbrl.io.dates import DAY, DAYS_PER_YEAR, looks_like_dates, parse_dates
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits

_MONTH_NAMES = (
    "january januar janvier enero gennaio janeiro januari janner",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz maerz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
"""In English, German, French, Spanish, Italian, Portuguese and Dutch, without accents."""
_ROMAN = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii"]
_DAYS = {
    "minutes?|mins?": 1 / 1_440,
    "hours?|hrs?|h": 1 / 24,
    "days?|d": 1,
    "weeks?|wks?|w": 7,
    "months?|mos?": DAYS_PER_YEAR / 12,
    "years?|yrs?|y": DAYS_PER_YEAR,
}
_PER_YEAR = {"h|half|s|semester": 2, "q|qtr|quarter|t": 4, "m|month": 12, "w|wk|week|cw|kw": 52}
_YEAR = "(?:19|20)[0-9][0-9]"
_MONTH = "(?:0?[1-9]|1[0-2])"
_NOT_RISING = r"[0-9 ][ap]m$|[a-z] ago$|\b(?:before|prior|lag|minus|bce?)\b|^t ?- ?[0-9]"
"""Hours of the clock, and counts that run backwards."""
UNITS = ("year", "quarter", "month", "week", "day")
MIN_PERIODS = 6
"""data.period=auto takes the longest unit of time that gives this many periods."""
MAX_PERIODS = 24
"""Up to this many dates are not cut into periods, and can be listed."""
MIN_ROWS_PER_DATE = 30
USUAL_SHARE = 0.95
"""Only the fullest periods that hold this share of the rows count, so stray dates add none."""


def month_of(word: str) -> int | None:
    """Number a month from its name, or from at least three letters that begin only its names.

    >>> [month_of(word) for word in ("Sept.", "März", "déc", "jui", "wave")]
    [9, 3, 12, None, None]
    """
    start = _plain(word).removesuffix(".")
    found = [n for n, names in enumerate(_MONTH_NAMES, 1) if f" {start}" in f" {names}"]
    return found[0] if len(found) == 1 and len(start) >= 3 else None


def chronological_order(names: list[str]) -> list[str] | None:
    """Sort distinct names, which come in the order of their first rows. None if that is unclear.

    >>> chronological_order(["1Q23", "4Q22"]), chronological_order(["1 year", "6 months"])
    (['4Q22', '1Q23'], ['6 months', '1 year'])
    >>> chronological_order(["early", "late"]) is None
    True
    """
    keys = [_plain(name) for name in names]
    if any(re.search(_NOT_RISING, key) for key in keys):
        return None
    if "baseline" in keys and len(keys) > 1:
        first = names[keys.index("baseline")]
        later = chronological_order([name for name in names if name != first])
        is_first = later and re.fullmatch(r"[^0-9-]*(?:0\.[0-9]*)?[1-9].*", _plain(later[0]))
        return [first, *later] if later and is_first else None
    if len(names) < 2:
        return names
    for read in (_numbers, _durations, _counts):
        times = read(keys)
        if times is not None and len(np.unique(times, axis=0)) == len(names):
            return [names[i] for i in np.lexsort(np.atleast_2d(times.T)[::-1])]
    return None


def _plain(name: str) -> str:
    """Drop accents and the endings of 1st and 2nd, and separate the month and year of 012023."""
    letters = unicodedata.normalize("NFKD", key_of(name).replace("\N{MINUS SIGN}", "-"))
    key = "".join(letter for letter in letters if not unicodedata.combining(letter))
    key = re.sub(r"(?<=[0-9])(?:st|nd|rd|th)\b", "", key)
    return re.sub(rf"^({_MONTH})(20[0-9][0-9])$", r"\1/\2", key)


def _all_match(pattern: str, keys: list[str]) -> bool:
    return all(re.fullmatch(pattern, key) for key in keys)


def _numbers(keys: list[str]) -> Array | None:
    """Read plain numbers, except those that spell a date, as 12.2022 and 2022.12 do."""
    dotted = rf"{_MONTH}\.{_YEAR}|{_YEAR}\.{_MONTH}|(?:0[1-9]|1[0-2])\.[0-9][0-9]"
    if not _all_match(NUMBER, keys) or _all_match(dotted, keys) or _all_match("[0-9]+", keys):
        return None
    decimals = {key.partition(".")[2] for key in keys}
    return None if {"9", "10"} <= decimals else np.array(keys, dtype=float)  # Versions: 1.9, 1.10


def _durations(keys: list[str]) -> Array | None:
    """Read names such as `6 months`, `1.5 years` and `day -7` as days, if `_counts` cannot."""
    amounts, lengths = [], []
    for key in keys:
        if not (number := re.search(r"(?:(?<!\S)-)?[0-9]+(?:\.[0-9]+)?", key)):
            return None
        unit = key.replace(number[0], "", 1).strip(" _+")
        amounts.append(float(number[0]))
        lengths.append(_looked_up(_DAYS, unit))
    are_counts = len(set(lengths)) == 1 and all(n >= 0 and n.is_integer() for n in amounts)
    return None if are_counts or not all(lengths) else np.multiply(amounts, lengths)


def _looked_up(table: Mapping[str, float], word: str) -> float:
    """Give the value of the first pattern that the word matches, or 0."""
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, word)), 0)


def _counts(keys: list[str]) -> Array | None:
    """Read names of one pattern, such as `Q4 2016` or `wave 2`, by the numbers in them."""
    parts = [re.findall(r"[0-9]+|[^\W\d_]+", key) for key in keys]
    if len(set(map(len, parts))) > 1 or not parts[0]:
        return None
    words, fields = [], []
    months = None  # The position of the field that holds the months' names.
    for column in map(list, zip(*parts, strict=True)):
        if _all_match("[0-9]+", column):
            fields.append(column)
        elif all(map(month_of, column)) and (len(set(column)) > 1 or len(parts[0]) > 2):
            months = len(fields)
            fields.append([str(month_of(word)) for word in column])
        elif len(set(column)) == 1:
            words.append(column[0])
        elif series := _series_of(set(column)):
            fields.append([str(series.index(word) + 1) for word in column])
        else:
            return None
    if not fields:
        return None
    numbers = np.array(fields, dtype=float).T
    per_year = 12 if months is not None else max(_looked_up(_PER_YEAR, w) for w in ["", *words])
    if len(fields) == 1:
        if months is not None:
            return _months_in_turn(numbers[:, 0])
        return None if _may_mislead(keys, numbers[:, 0], words, per_year) else numbers
    if years := [i for i, field in enumerate(fields) if _all_match(_YEAR, field)]:
        if months is not None and any(re.search(rf"fy|{_YEAR}[-/][0-9]", key) for key in keys):
            return None  # A financial year may begin in any month.
        first = [years[0]] if months is None else [years[0], months]
        times = np.hstack([numbers[:, first], np.delete(numbers, first, axis=1)])
        # In 01/02 2023, the day or the month may come first.
        is_clear = years[0] == 0 or _rise_together(times, settled=len(first))
        return times if is_clear else None
    if months is None and _all_match("(?:y|yr|year) ?[0-9][^0-9].*", keys):
        return numbers
    others = [word for word in words if not _looked_up(_PER_YEAR, word)]
    is_short_date = per_year or _all_match("[0-9][0-9]?[-/. ][0-9][0-9]?", keys)
    if len(fields) == 2 and is_short_date and _all_match("[cf]?y|yr|year", others):
        return _with_short_years(keys, fields, per_year, months)
    return numbers if _rise_together(numbers) else None


def _series_of(words: set[str]) -> list[str] | None:
    """Recognise Roman numerals, and A, B, C. Other letters may stand for seasons or weekdays."""
    return next((s for s in (_ROMAN, [*ascii_lowercase[: len(words)]]) if words <= set(s)), None)


def _rise_together(numbers: Array, settled: int = 0) -> bool:
    """Whether the rows' order is the same whichever column counts most, after the first few."""
    pairs = pairwise(sorted(numbers.tolist()))
    return all(a[:settled] != b[:settled] or np.less_equal(a, b).all() for a, b in pairs)


def _months_in_turn(months: Array) -> Array | None:
    """Place months that have no year, by finding the one that they start at.

    The first month is the one after the longest gap, as Sep is in Sep to Feb. That is accepted if
    the rows are in this order too, or if it is the only longest gap and the months either lie in
    one calendar year or are consecutive.
    """
    gaps = np.diff(calendar := np.sort(months), prepend=months.max() - 12)
    starts = calendar[gaps == gaps.max()]
    as_rows = (months - months[0]) % 12
    if months[0] in starts and (np.diff(as_rows) > 0).all():
        return np.asarray(as_rows)
    is_clear = len(starts) == 1 and (starts[0] == calendar[0] or (gaps > 1).sum() == 1)
    return (months - starts[0]) % 12 if is_clear else None


def _may_mislead(keys: list[str], numbers: Array, words: list[str], per_year: float) -> bool:
    """Whether one number in each name may not rise with time.

    The cases are a hyphen that may be a minus (D-3, D0), a count that starts again (W52, W1, W2 or
    FY99, FY00), and a date without separators that ends in its year (1222, 0123 or 31122022).
    """
    gaps = np.diff(np.sort(numbers)) - 1
    passes_2000 = numbers.min() == 0 and numbers.max() == 99 and gaps.max() > 50
    ends_in_year = _all_match(rf"[0-3]?[0-9][0-3][0-9]{_YEAR}", keys)
    if passes_2000 or ends_in_year or len({"-" in key for key in keys}) > 1:
        return True
    if _all_match(f"{_MONTH}[0-9][0-9]", keys) and any(key[0] == "0" for key in keys):
        return not _rise_together(np.c_[numbers % 100, numbers])
    ends = [per_year, per_year + (per_year == 52)] if words else [12, 52, 53]
    is_one_run = len(numbers) > 2 and np.count_nonzero(gaps) == 1 and numbers.min() == 1
    return bool(is_one_run and numbers.max() in ends and gaps.max() >= numbers.max() // 4)


def _with_short_years(
    keys: list[str], fields: list[list[str]], per_year: float, months: int | None
) -> Array | None:
    """Read two numbers as a year of two digits and a part of it, as in 4Q22, W52-23 or 11/22.

    A letter such as Q or W may show which is which. Otherwise the year could be a day, as in
    Mar-17, or stand on either side, and is accepted only if that spaces the periods evenly.
    """
    numbers = np.array(fields, dtype=float).T
    length = per_year or 12
    if not per_year and (np.diff(numbers) % 100 == 1).all():  # Seasons, such as 19/20.
        return _across_centuries(numbers[:, 0])
    sides = [0, 1] if months is None else [months]
    if months is None and _all_match("[a-z]+ ?[0-9]+[^a-z0-9]+[0-9]+", keys):
        sides = [0]
    readings = [
        np.c_[_across_centuries(numbers[:, 1 - side]), numbers[:, side]]
        for side in sides
        if _all_match("[0-9][0-9]", fields[1 - side])
        and _all_match("[1-4]" if length <= 4 else "0?[1-9]|[1-5][0-9]", fields[side])
        and numbers[:, side].max() <= length + (length == 52)
    ]
    if per_year and months is None and len(readings) == 1:
        return readings[0]
    for times in readings:
        steps = np.diff(np.sort(times @ [length, 1]))
        if np.ptp(steps) == 0 and (len(steps) > 1 or steps[0] == 1):
            return np.asarray(times)
    return None


def _across_centuries(years: Array) -> Array:
    """Put 00 after 99."""
    return years + 100 * (years < years.max() - 50)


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
