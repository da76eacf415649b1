"""Parse dates and durations in the spellings that people use.

The order of day and month is never guessed. It is settled in training, and other rows of new data
never change it.
"""

from collections.abc import Mapping

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.tables.cells import MIN_EVIDENCE, filled_text, first_cell

_TIME = r"(?:[t ,]+[0-9]{1,2}:[0-9]{2}.*)?"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY, _YEAR = "[0-9]{1,2}(?:st|nd|rd|th|\\.)?", "(?:[0-9]{4}|[0-9]{2})"
_NUMERIC = rf"([0-9]{{1,2}})([-./])([0-9]{{1,2}})[-./]{_YEAR}{_TIME}"
_YEAR_FIRST = rf"[0-9]{{4}}[-./][0-9]{{1,2}}[-./][0-9]{{1,2}}{_TIME}"
_NAMED = rf"(?:[a-z]+,? )?(?:{_DAY}[- /]?{_MONTH}[- /,]*|{_MONTH}[- /]{_DAY}[- /,]+){_YEAR}{_TIME}"
_CLOCK = r"[0-9]+:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?"
_DURATION = rf"-?[0-9]+ days?(?:,? \+?{_CLOCK})?|{_CLOCK}|-?P[0-9DT.HMS]*T[0-9.HMS]+"
_CURE = "Write the dates as 2024-12-31."

Orders = Mapping[str, bool]
"""For each separator that a column's dates had in training, whether the day came first."""


def _mostly(cells: pd.Series, pattern: str) -> bool:
    return bool(filled_text(cells).dropna().str.fullmatch(pattern, case=False).mean() >= 0.8)


def looks_like_dates(cells: pd.Series) -> bool:
    is_typed = pd.api.types.is_datetime64_any_dtype(cells)
    return is_typed or _mostly(cells, f"{_NUMERIC}|{_YEAR_FIRST}|{_NAMED}")


def looks_like_durations(cells: pd.Series) -> bool:
    return pd.api.types.is_timedelta64_dtype(cells) or _mostly(cells, _DURATION)


def as_seconds(cells: pd.Series) -> pd.Series:
    """Parse durations and times of day. 1:30 is an hour and a half."""
    text = filled_text(cells)
    spelt = text.where(text.str.fullmatch(_DURATION, case=False))
    spelt = spelt.mask(spelt.str.fullmatch("[0-9]+:[0-9]+"), spelt + ":00")
    found = pd.to_timedelta(spelt, errors="coerce")
    if len(stray := text[text.notna() & found.isna()]):
        raise InputError(f"{first_cell(stray)} is not a duration. Write it as 01:30:00.")
    return found.dt.total_seconds()


def as_dates(cells: pd.Series, known: Orders | None) -> tuple[pd.Series, dict[str, bool]]:
    """Parse dates into UTC, and return the orders that they had. `known` is None in training."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return pd.to_datetime(cells, utc=True), {}
    text = filled_text(cells)
    distinct = text.dropna().drop_duplicates()
    lower = distinct.str.lower()
    batches = [(distinct[lower.str.fullmatch(f"{_YEAR_FIRST}|{_NAMED}")], False)]
    numeric = distinct[lower.str.fullmatch(_NUMERIC)]
    orders: dict[str, bool] = {}
    separators = numeric.str.lower().str.extract(_NUMERIC)[1].to_numpy()
    for separator, spelt in numeric.groupby(separators):
        order = _day_comes_first(spelt, str(separator), known)
        orders |= {} if order is None else {str(separator): order}
        batches.append((spelt, bool(order)))
    dates: dict[str, pd.Timestamp] = {}
    for spelt, day_first in batches:
        parsed = pd.to_datetime(
            spelt, format="mixed", dayfirst=day_first, utc=True, errors="coerce"
        )
        dates.update(zip(spelt, parsed, strict=True))
    found = pd.to_datetime(text.astype(object).map(dates), utc=True)
    if len(stray := text[text.notna() & found.isna()]):
        raise InputError(f"{first_cell(stray)} is not a date. Write it as 2024-12-31.")
    return found, orders


def _day_comes_first(dates: pd.Series, separator: str, known: Orders | None) -> bool | None:
    """Decide for distinct dates with one separator. None if it makes no difference."""
    parts = dates.str.lower().str.extract(_NUMERIC)
    first, second = parts[0].astype(int), parts[2].astype(int)
    showing = {True: dates[first > 12], False: dates[second > 12]}
    shown = [order for order, cells in showing.items() if len(cells)]
    unclear = dates[(first <= 12) & (second <= 12) & (first != second)]
    if len(shown) > 1:
        raise InputError(
            f"{first_cell(showing[False])} has the month first, and other dates the day. {_CURE}"
        )
    stored = None if known is None else known.get(separator)
    if shown and (known is None or not len(unclear)):
        return shown[0]
    if shown and stored is None and len(showing[shown[0]]) >= MIN_EVIDENCE:
        return shown[0]
    usual = True if stored is None and separator == "." else stored
    if usual is not None and shown in ([], [usual]):
        return usual
    if not len(unclear):
        return None
    why = " Training had one order, and other new dates have the other." * (stored is not None)
    raise InputError(f"{first_cell(unclear)} could have the day or the month first.{why} {_CURE}")
