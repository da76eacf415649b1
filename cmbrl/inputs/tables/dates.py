"""Parse dates and durations by explicit patterns. Nothing is guessed, or depends on today's date.

A date becomes the days since 1970 on its own clock, so each site keeps its hour of the day. What a
cell does not show by itself is settled in training, as a `DateFormat`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.outliers import pooled_bounds
from cmbrl.inputs.tables.cells import MIN_EVIDENCE, filled_text, first_cell

HOUR, DAY = 3_600, 86_400
YEAR = 365.2425
"""In days."""
LOCAL, MIXED = "local", "mixed"
AGREED_YEARS = [1969, 2029]
"""Excel and POSIX read a two-digit year alike in this range, and in no other."""
OPEN_ENDED = (-200_000, 100_000)
"""In days. Beyond them, dates such as 0001-01-01 and 9999-12-31 stand for "always" and "never"."""

_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:end]: i for i, name in enumerate(_NAMES.split(), 1) for end in (3, 4, None)}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_MONTH = r"(?P<name>(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_ZONE = (
    r" ?(?P<utc>z|utc?|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
    r" ?(?P<abbreviation>[a-z]{1,4}t|utc|msk)?(?: ?\(.*\)|\[.*\])?"
)
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?)?"
    rf"(?: ?(?P<half>[ap])\.? ?m\.?)?{_ZONE}"
)
_TIME = rf"(?:(?:t|_|,? (?:at |- )?){_CLOCK})?"
_LAYOUTS = (
    # 2024-03-15, 2024/Mar/15
    rf"(?P<year>\d{{4}})[-./] ?(?:(?P<month>\d\d?)|{_MONTH})[-./] ?{_DAY}{_TIME}",
    # 15.03.2024, 3/15/24. The day and the month may turn out to be the other way round.
    rf"{_WEEKDAY}(?P<day>\d\d?)(?P<separator>[-./]) ?(?P<month>\d\d?)[-./] ?{_YEAR}{_TIME}",
    # Stata's 15mar2024, Excel's 15-Mar-24, HTTP's Fri, 15 Mar 2024
    rf"{_WEEKDAY}{_DAY}(?:[- /]| of )?{_MONTH}[- /,]*{_YEAR}{_TIME}",
    # March 15, 2024, JavaScript's Fri Mar 15 2024
    rf"{_WEEKDAY}{_MONTH}[- /]{_DAY}[- /,]+{_YEAR}{_TIME}",
    # SAS's 15MAR2024:14:30:00, a web server's 15/Mar/2024:14:30:00
    rf"{_DAY}[-/]?{_MONTH}[-/]?{_YEAR}:{_CLOCK}",
    # C's and Java's Fri Mar 15 14:30:00 UTC 2024
    rf"{_WEEKDAY}{_MONTH} {_DAY} {_CLOCK} (?P<year>\d{{4}})",
    # 20240315T143000Z
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)"
    rf"(?P<second>\d\d(?:\.\d+)?)?{_ZONE}",
)
_ELAPSED = r"[0-9]+:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?"
_DURATION = (
    rf"-?[0-9]+ days?(?:,? \+?{_ELAPSED})?|{_ELAPSED}(?: ?[ap]m)?|-?p[0-9dt.hms]*t[0-9.hms]+"
)
_CURE = "Write the dates as 2024-12-31."


@dataclass(frozen=True)
class DateFormat:
    """What training settles about a column's dates."""

    orders: dict[str, bool]
    """For each separator that its dates had, whether the day came first."""
    zone: str
    """The one zone of all its times, or else LOCAL, or MIXED if only some were in UTC."""
    years: list[int]
    """The first and last year that two digits may stand for."""
    ends: list[float] | None = None
    """The days that "always" and "never" are read as, just beyond the training dates."""

    @classmethod
    def fit(cls, cells: pd.Series, person: Array) -> tuple[Self, Array]:
        """Return the format of the training cells, and their days."""
        times, orders = _parse(cells, None, AGREED_YEARS)
        days, offsets = times["clock"].to_numpy() / DAY, times["offset"][times["clock"].notna()]
        if offsets.eq(0).all():
            zone = "UTC"
        elif _is_typed(cells) and offsets.notna().all():
            zone = pa.array(cells[:0]).type.tz
        elif offsets.nunique(dropna=False) == 1 and offsets.notna().all():
            hours, seconds = divmod(int(abs(offsets.iloc[0])), HOUR)
            zone = f"{'-' if offsets.iloc[0] < 0 else '+'}{hours:02}:{seconds // 60:02}"
        else:
            zone = MIXED if times["utc"].eq(1).any() else LOCAL
        years, ends = AGREED_YEARS, None
        if (ordinary := days == days.clip(*OPEN_ENDED)).any():
            low, high = pooled_bounds(days[ordinary], person[ordinary])
            ends = [float(np.floor(low) - 1), float(np.ceil(high) + 1)]
            years = [int(1970 + low / YEAR) - 5, int(1970 + high / YEAR) + 5]
        if times["two_digits"].eq(1).any():
            years = AGREED_YEARS
        return cls(orders, zone, years, ends), days

    def days(self, cells: pd.Series, hour_matters: bool) -> Array:
        """Read dates on training's clock. A time without a zone is on it already."""
        times = _parse(cells, self.orders, self.years)[0]
        clock, offset = times["clock"], times["offset"]
        if self.zone in (LOCAL, MIXED):
            unclear = times["utc"].eq(1) & (self.zone == LOCAL)
            why = "is in UTC, and training had local times. Give the local time, or its offset."
        else:
            seconds = (clock - offset).clip(*np.multiply(OPEN_ENDED, DAY))
            instant = pd.to_datetime(seconds.round().astype("Int64"), unit="s")
            there = instant.dt.tz_localize("UTC").dt.tz_convert(self.zone).dt.tz_localize(None)
            ahead = (there - instant).dt.total_seconds() - offset
            converted = offset.eq(0) | (offset.notna() & (self.zone == "UTC"))
            clock = clock.mask(converted, clock + ahead)
            unclear = ~converted & (ahead.abs() > HOUR)  # One hour is summer time.
            unclear |= times["abbreviated"].eq(1) & (self.zone == "UTC")
            why = (
                f"is in another zone than training's, {self.zone}. Convert it to that, or remove "
                "its zone if it is the local time of another site."
            )
        if hour_matters and unclear.any():
            raise InputError(f"{first_cell(cells[unclear.to_numpy()])} {why}")
        days = clock.to_numpy() / DAY
        if self.ends is None:
            return days
        return np.where(days == days.clip(*OPEN_ENDED), days, days.clip(*self.ends))


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether most cells are dates. A time that cannot be read is refused later, by its line."""
    pattern = "|".join(_LAYOUTS).replace(_TIME, rf"(?:{_TIME}|[t ,]+\d\d?:\d\d.*)")
    return _is_typed(cells) or _mostly(cells, pattern)


def looks_like_durations(cells: pd.Series) -> bool:
    return pd.api.types.is_timedelta64_dtype(cells) or _mostly(cells, _DURATION)


def as_seconds(cells: pd.Series) -> pd.Series:
    """Parse durations and times of day. 1:30 is an hour and a half."""
    text = filled_text(cells)
    lower = _normalised(text)
    spelt = lower.where(lower.str.fullmatch(_DURATION)).str.replace(" ?[ap]m$", "", regex=True)
    spelt = spelt.mask(spelt.str.fullmatch("[0-9]+:[0-9]+"), spelt + ":00")
    spelt = spelt.mask(spelt.str.contains("p"), spelt.str.upper())
    found = pd.to_timedelta(spelt, errors="coerce").dt.total_seconds()
    if len(stray := text[text.notna() & found.isna()]):
        raise InputError(f"{first_cell(stray)} is not a duration. Write it as 01:30:00.")
    on_dial = found % (12 * HOUR) + 12 * HOUR * lower.str.endswith("pm")
    return found.mask(lower.str.contains("[ap]m$"), on_dial)


def _is_typed(cells: pd.Series) -> bool:
    return bool(pd.api.types.is_datetime64_any_dtype(cells))


def _normalised(text: pd.Series) -> pd.Series:
    """Browsers put a narrow space before PM, and some put marks of direction between the parts."""
    plain = text.str.lower().str.replace("[\u200e\u200f]", "", regex=True)
    return plain.str.replace("[ \t\xa0\u2009\u202f]+", " ", regex=True).str.replace("\u2212", "-")


def _mostly(cells: pd.Series, pattern: str) -> bool:
    text = pa.array(_normalised(filled_text(cells).dropna()))
    matches = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return bool(len(text) and pc.sum(matches).as_py() >= 0.8 * len(text))


def _parse(
    cells: pd.Series, known: dict[str, bool] | None, years: list[int]
) -> tuple[pd.DataFrame, dict[str, bool]]:
    """Give each cell's `clock` and `offset` in seconds, and the orders of day and month.

    `known` holds training's orders, and is None in training itself.
    """
    if _is_typed(cells):
        stamps = pd.DatetimeIndex(cells).as_unit("us")
        clock = stamps.tz_localize(None).to_numpy().view(np.int64)
        offset = np.nan if stamps.tz is None else (clock - stamps.asi8) / 1e6
        times = pd.DataFrame({"clock": clock / 1e6, "offset": offset})
        times.loc[stamps.isna(), ["clock", "offset"]] = np.nan
        return times.assign(utc=str(stamps.tz) == "UTC", two_digits=False, abbreviated=False), {}
    text = filled_text(cells)
    distinct = text.dropna().drop_duplicates()
    parts = _split(distinct)
    number = {
        name: parts[name].mask(parts[name] == "").str.replace(",", ".").astype(float)
        for name in ("year", "month", "day", "hour", "minute", "second", "zone_hour", "zone_minute")
    }
    day, month = number["day"], number["month"].fillna(parts["name"].map(MONTHS).astype(float))
    orders, two_digits = {}, parts["year"].str.len() == 2
    for separator in sorted(set(parts["separator"].unique()) - {""}):
        own = parts["separator"] == separator
        order = _day_comes_first(distinct[own], day[own], month[own], separator, known)
        if order is not None:
            orders[separator] = order
        if not order:
            day, month = day.mask(own, month), month.mask(own, day)
    year = number["year"].mask(two_digits, years[0] + (number["year"] - years[0]) % 100)
    unclear = two_digits & ~year.between(years[1] - 99, years[1])
    short = two_digits & (parts["separator"] != "")
    if known is None and number["day"][short].nunique() < min(year[short].nunique(), 12):
        unclear |= short  # The first number varies less than the last, so it may be the year.
    if unclear.any():
        raise InputError(f"{first_cell(distinct[unclear])} has a year of two digits. {_CURE}")

    clock = DAY * _days_since_1970(year, month, day) + _seconds_of_day(number, parts["half"])
    if clock.isna().any():
        raise InputError(f"{first_cell(distinct[clock.isna()])} is not a date. {_CURE}")
    offset = HOUR * number["zone_hour"] + 60 * number["zone_minute"].fillna(0)
    utc = (parts["utc"] != "") & offset.isna()
    times = pd.DataFrame({"clock": clock, "utc": utc, "two_digits": two_digits}, dtype=float)
    times["offset"] = offset.mask(parts["sign"] == "-", -offset).mask(utc, 0)
    times["abbreviated"] = (parts["abbreviation"] != "") & times["offset"].isna()
    return times.set_axis(distinct).reindex(text).reset_index(drop=True), orders


def _split(dates: pd.Series) -> pd.DataFrame:
    """Cut each date into the named groups of its layout. A part that it lacks is empty."""
    text, parts = pa.array(_normalised(dates), pa.large_string()), dict[str, pa.Array]()
    for layout in _LAYOUTS:
        found = pc.extract_regex(text, f"^{layout}$")
        for group, part in zip(found.type, found.flatten(), strict=True):
            parts[group.name] = pc.coalesce(parts.get(group.name, part), part)
        text = pc.if_else(found.is_valid(), None, text)
    return pa.table(parts).to_pandas().fillna("").set_axis(dates.index)


def _days_since_1970(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
    """NaN for a day that the calendar lacks."""
    months = (12 * (year - 1970) + month - 1).fillna(0).to_numpy(int).astype("datetime64[M]")
    start, end = (edge.astype("datetime64[D]").astype(int) for edge in (months, months + 1))
    return (start + day - 1).where(month.between(1, 12) & day.between(1, end - start))


def _seconds_of_day(number: dict[str, pd.Series], half: pd.Series) -> pd.Series:
    """NaN for a time that no clock shows. A date without a time starts at midnight."""
    hour, minute, second = (number[name].fillna(0) for name in ("hour", "minute", "second"))
    whole = number["hour"].isna() | number["minute"].notna() | (half != "")
    valid = whole & (hour <= np.where(half == "", 24, 12)) & (minute < 60) & (second < 61)
    hour = hour.mask(half != "", hour % 12 + 12 * (half == "p"))
    return (HOUR * hour + 60 * minute + second).where(valid)


def _day_comes_first(
    dates: pd.Series,
    first: pd.Series,
    second: pd.Series,
    separator: str,
    known: dict[str, bool] | None,
) -> bool | None:
    """Decide for distinct dates with one separator. None if it makes no difference."""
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
