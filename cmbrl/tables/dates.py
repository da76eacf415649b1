"""Dates in the spellings that people use. The order of day and month is never guessed."""

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.tables.cells import filled_text, first_cell

_TIME = r"(?:[t ,]+[0-9]{1,2}:[0-9]{2}.*)?"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY, _YEAR = "[0-9]{1,2}(?:st|nd|rd|th|\\.)?", "(?:[0-9]{4}|[0-9]{2})"
_NUMERIC = rf"([0-9]{{1,2}})([-./])([0-9]{{1,2}})[-./]{_YEAR}{_TIME}"
_YEAR_FIRST = rf"[0-9]{{4}}[-./][0-9]{{1,2}}[-./][0-9]{{1,2}}{_TIME}"
_NAMED = rf"(?:[a-z]+,? )?(?:{_DAY}[- /]?{_MONTH}[- /,]*|{_MONTH}[- /]{_DAY}[- /,]+){_YEAR}{_TIME}"


def looks_like_dates(cells: pd.Series) -> bool:
    if pd.api.types.is_datetime64_any_dtype(cells):
        return True
    text = filled_text(cells).dropna().str.lower()
    return bool(text.str.fullmatch(f"{_NUMERIC}|{_YEAR_FIRST}|{_NAMED}").mean() >= 0.8)


def as_dates(cells: pd.Series, day_first: bool | None) -> tuple[pd.Series, bool | None]:
    """The dates in UTC, and whether the day came first. `day_first` serves if they do not show."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return pd.to_datetime(cells, utc=True), day_first
    text = filled_text(cells)
    distinct = text.dropna().drop_duplicates()
    lower = distinct.str.lower()
    numeric = distinct[lower.str.fullmatch(_NUMERIC)]
    if len(numeric):
        day_first = _day_comes_first(numeric, day_first)
    dates: dict[str, pd.Timestamp] = {}
    others = distinct[lower.str.fullmatch(f"{_YEAR_FIRST}|{_NAMED}")]
    for spelt, swapped in ((numeric, bool(day_first)), (others, False)):
        parsed = pd.to_datetime(spelt, format="mixed", dayfirst=swapped, utc=True, errors="coerce")
        dates.update(zip(spelt, parsed, strict=True))
    found = pd.to_datetime(text.astype(object).map(dates), utc=True)
    if len(stray := text[text.notna() & found.isna()]):
        raise InputError(f"{first_cell(stray)} is not a date. Write it as 2024-12-31.")
    return found, day_first


def _day_comes_first(dates: pd.Series, known: bool | None) -> bool | None:
    parts = dates.str.lower().str.extract(_NUMERIC)
    first, second = parts[0].astype(int), parts[2].astype(int)
    if (first > 12).any() and (second > 12).any():
        raise InputError(
            f"{first_cell(dates[second > 12])} has the month first, and other dates the day. "
            "Write them all as 2024-12-31."
        )
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).any())
    if (parts[1] == ".").all():
        return True
    if known is None and (first != second).any():
        raise InputError(
            f"{first_cell(dates[first != second])} could have the day or the month first. "
            "Write the dates as 2024-12-31."
        )
    return known
