"""Parse dates and durations in explicit formats. Nothing is guessed or depends on today's date.

A date becomes the days since 1970 on its own clock, so that each site keeps its hour of the day.
What a cell leaves open, such as the order of day and month, is fixed in training by a `DateFormat`.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_datetime64_any_dtype, is_timedelta64_dtype

from cmbrl.errors import InputError
from cmbrl.io.cells import MIN_EVIDENCE, as_value_text, quote_first

HOUR, DAY = 3_600, 86_400
DAYS_PER_YEAR = 365.2425
AGREED_YEARS = [1969, 2029]
"""Excel and POSIX read a two-digit year alike in this range, and in no other."""
ORDINARY_DAYS = (-200_000, 100_000)
"""Dates outside this range, such as 0001-01-01 and 9999-12-31, stand for "always" and "never"."""

_MONTH_NAMES = pd.date_range("2000", periods=12, freq="MS").month_name().str.lower()
_MONTHS = {name[:end]: str(n) for n, name in enumerate(_MONTH_NAMES, 1) for end in (3, 4, None)}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_ZONE = (
    r" ?(?P<utc>z|utc?|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
    r" ?(?P<abbreviation>[a-z]{1,4}t|utc|msk)?(?: ?\(.*\)|\[.*\])?"
)
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?)?"
    rf"(?: ?(?P<am_pm>[ap])\.? ?m\.?)?{_ZONE}"
)
_TIME = rf"(?:(?:[t_]|,? (?:at |- )?){_CLOCK})?"
_LAYOUTS = (
    # 2024-03-15, 2024/Mar/15
    rf"(?P<year>\d{{4}})[-./] ?(?P<month>\d\d?|{_MONTH})\.?[-./] ?{_DAY}{_TIME}",
    # 15.03.2024, 3/15/24. The day and the month may turn out to be the other way round.
    rf"{_WEEKDAY}(?P<day>\d\d?)(?P<separator>[-./]) ?(?P<month>\d\d?)[-./] ?{_YEAR}{_TIME}",
    # Stata's 15mar2024, Excel's 15-Mar-24, HTTP's Fri, 15 Mar 2024
    rf"{_WEEKDAY}{_DAY}(?:[- /]| of )?(?P<month>{_MONTH})\.?[- /,]*{_YEAR}{_TIME}",
    # March 15, 2024, JavaScript's Fri Mar 15 2024
    rf"{_WEEKDAY}(?P<month>{_MONTH})\.?[- /]{_DAY}[- /,]+{_YEAR}{_TIME}",
    # SAS's 15MAR2024:14:30:00, a web server's 15/Mar/2024:14:30:00
    rf"{_DAY}[-/]?(?P<month>{_MONTH})\.?[-/]?{_YEAR}:{_CLOCK}",
    # C's and Java's Fri Mar 15 14:30:00 UTC 2024
    rf"{_WEEKDAY}(?P<month>{_MONTH})\.? {_DAY} {_CLOCK} (?P<year>\d{{4}})",
    # 20240315T143000Z
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)"
    rf"(?P<second>\d\d(?:\.\d+)?)?{_ZONE}",
)
"""These only cut a cell into its parts. pandas then reads the calendar date."""
_ELAPSED = r"[0-9]+:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?"
_DURATION = (
    rf"-?[0-9]+ days?(?:,? \+?{_ELAPSED})?|{_ELAPSED}(?: ?[ap]m)?|-?p[0-9dt.hms]*t[0-9.hms]+"
)
_ADVICE = "Write the dates as 2024-12-31."


class ParsedDates(NamedTuple):
    """A column of dates, each on its own clock."""

    seconds: pd.Series
    """Since 1970."""
    offset: pd.Series
    """The seconds ahead of UTC, or NaN if a cell does not say."""
    zone_name: pd.Series
    """For a time without an offset, "utc" if it names UTC, and "other" for a name like CET."""
    orders: dict[str, bool]
    has_short_years: bool = False


@dataclass(frozen=True)
class DateFormat:
    """What training fixes about a column's dates."""

    orders: dict[str, bool]
    """For each separator that its dates had, whether the day came first."""
    zone: str
    """The zone of all its times. Otherwise "mixed" if some were in UTC, and "local" if none."""
    years: list[int]
    """The first and last year that two digits may stand for."""
    ends: list[float] | None = None
    """The days that "always" and "never" are read as, just beyond the training dates."""

    @classmethod
    def of(cls, cells: pd.Series, dates: ParsedDates, span: tuple[float, float] | None) -> Self:
        """Describe the training cells, whose ordinary dates lie within `span`, in days."""
        offsets = dates.offset[dates.seconds.notna()]
        if offsets.eq(0).all():
            zone = "UTC"
        elif is_datetime64_any_dtype(cells) and offsets.notna().all():
            zone = pa.array(cells[:0]).type.tz
        elif offsets.notna().all() and offsets.nunique() == 1:
            hours, seconds = divmod(int(abs(offsets.iloc[0])), HOUR)
            zone = f"{'-' if offsets.iloc[0] < 0 else '+'}{hours:02}:{seconds // 60:02}"
        else:
            zone = "mixed" if dates.zone_name.eq("utc").any() else "local"
        if span is None:
            return cls(dates.orders, zone, AGREED_YEARS)
        first, last = (int(1970 + day / DAYS_PER_YEAR) for day in span)
        years = AGREED_YEARS if dates.has_short_years else [first - 5, last + 5]
        ends = [float(np.floor(span[0]) - 1), float(np.ceil(span[1]) + 1)]
        return cls(dates.orders, zone, years, ends)

    def days(self, cells: pd.Series, hour_matters: bool) -> np.ndarray:
        """Read dates as days on training's clock. A time without a zone is on it already."""
        days = _iso_days(cells)
        days = self._days_by_clock(cells, hour_matters) if days is None else days
        first, last = self.ends or (-np.inf, np.inf)
        return np.where(days == days.clip(*ORDINARY_DAYS), days, days.clip(first, last))

    def _days_by_clock(self, cells: pd.Series, hour_matters: bool) -> np.ndarray:
        seconds, offset, zone_name, *_ = parse_dates(cells, self)
        if self.zone in ("local", "mixed"):
            unclear = zone_name.eq("utc") & (self.zone == "local")
            why = "is in UTC, and training had local times. Give the local time, or its offset."
        else:
            in_utc = (seconds - offset).clip(*np.multiply(ORDINARY_DAYS, DAY))
            instant = pd.to_datetime(in_utc.round().astype("Int64"), unit="s")
            there = instant.dt.tz_localize("UTC").dt.tz_convert(self.zone).dt.tz_localize(None)
            ahead = (there - instant).dt.total_seconds() - offset
            converted = offset.eq(0) | (offset.notna() & (self.zone == "UTC"))
            seconds = seconds.mask(converted, seconds + ahead)
            unclear = ~converted & (ahead.abs() > HOUR)  # One hour is summer time.
            unclear |= zone_name.eq("other") & (self.zone == "UTC")
            why = (
                f"is in another zone than training's, {self.zone}. Convert it to that, or remove "
                "its zone if it is the local time of another site."
            )
        if hour_matters and unclear.any():
            raise InputError(f"{quote_first(cells[unclear.to_numpy()])} {why}")
        return np.asarray(seconds / DAY)


def _iso_days(cells: pd.Series) -> np.ndarray | None:
    """Convert text that holds only dates such as 2024-03-15, which is by far the fastest."""
    with suppress(pa.ArrowInvalid):
        if cells.dtype == "str":
            days = pa.array(cells).cast(pa.date32()).cast(pa.int32())
            return days.to_numpy(zero_copy_only=False).astype(float)
    return None


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether most cells are dates. One with an unreadable time counts, and is refused later."""
    pattern = "|".join(_LAYOUTS).replace(_TIME, rf"(?:{_TIME}|[t ,]+\d\d?:\d\d.*)")
    return is_datetime64_any_dtype(cells) or _mostly_match(cells, pattern)


def looks_like_durations(cells: pd.Series) -> bool:
    """Whether most cells are durations or times of day."""
    return is_timedelta64_dtype(cells) or _mostly_match(cells, _DURATION)


def parse_durations(cells: pd.Series) -> pd.Series:
    """Parse durations and times of day as seconds. 1:30 is an hour and a half."""
    text = as_value_text(cells)
    lower = _normalised(text)
    plain = lower.where(lower.str.fullmatch(_DURATION)).str.replace(" ?[ap]m$", "", regex=True)
    plain = plain.mask(plain.str.fullmatch("[0-9]+:[0-9]+"), plain + ":00")
    plain = plain.mask(plain.str.contains("p"), plain.str.upper())  # ISO 8601, as P1DT2H
    seconds = pd.to_timedelta(plain, errors="coerce").dt.total_seconds()
    if len(invalid := text[text.notna() & seconds.isna()]):
        raise InputError(f"{quote_first(invalid)} is not a duration. Write it as 01:30:00.")
    of_12_hour_clock = seconds % (12 * HOUR) + 12 * HOUR * lower.str.endswith("pm")
    return seconds.mask(lower.str.contains("[ap]m$"), of_12_hour_clock)


def parse_dates(cells: pd.Series, trained: DateFormat | None = None) -> ParsedDates:
    """Parse a column of dates. New rows need the format that was `trained`."""
    if is_datetime64_any_dtype(cells):
        return _from_datetimes(pd.DatetimeIndex(cells).as_unit("us"))
    text = as_value_text(cells)
    distinct = text.dropna().drop_duplicates()
    parts = _split(distinct)
    month = parts["month"].map(_MONTHS).fillna(parts["month"]).astype("str")
    dates = _full_years(distinct, parts, trained) + " " + month + " " + parts["day"]
    days, orders = _to_days(dates, "%Y %m %d"), {}
    for separator in sorted(set(parts["separator"].unique()) - {""}):
        own = parts["separator"] == separator
        swapped = _to_days(dates[own], "%Y %d %m")
        day_first = _is_day_first(distinct[own], days[own], swapped, separator, trained)
        if day_first is not None:
            orders[separator] = day_first
        if not day_first:
            days[own] = swapped
    seconds = DAY * days + _seconds_of_day(parts)
    if seconds.isna().any():
        raise InputError(f"{quote_first(distinct[seconds.isna()])} is not a date. {_ADVICE}")

    offset = HOUR * _number(parts["zone_hour"]) + 60 * _number(parts["zone_minute"]).fillna(0)
    offset = offset.mask(parts["sign"] == "-", -offset)
    names = np.select([parts["utc"] != "", parts["abbreviation"] != ""], ["utc", "other"], "")
    zone_name = pd.Series(names, parts.index).where(offset.isna(), "")
    offset = offset.mask(zone_name == "utc", 0)
    rows = pd.DataFrame({"seconds": seconds, "offset": offset, "zone_name": zone_name})
    rows = rows.set_axis(distinct).reindex(text).reset_index(drop=True)
    return ParsedDates(**rows, orders=orders, has_short_years=parts["year"].str.len().eq(2).any())


def _from_datetimes(stamps: pd.DatetimeIndex) -> ParsedDates:
    microseconds = pd.Series(stamps.tz_localize(None).asi8)
    seconds = (microseconds / 1e6).mask(stamps.isna())
    offset = ((microseconds - stamps.asi8) / 1e6).mask(stamps.isna() | (stamps.tz is None))
    zone_name = pd.Series("utc" if str(stamps.tz) == "UTC" else "", seconds.index)
    return ParsedDates(seconds, offset, zone_name, {})


def _normalised(text: pd.Series) -> pd.Series:
    """Lower the case, and undo the narrow spaces and direction marks that browsers insert."""
    plain = text.str.lower().str.replace("[\u200e\u200f]", "", regex=True)
    return plain.str.replace("[ \t\xa0\u2009\u202f]+", " ", regex=True).str.replace("\u2212", "-")


def _mostly_match(cells: pd.Series, pattern: str) -> bool:
    text = pa.array(_normalised(as_value_text(cells).dropna()))
    matches = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return bool(len(text) and pc.sum(matches).as_py() >= 0.8 * len(text))


def _split(dates: pd.Series) -> pd.DataFrame:
    """Cut each date into the named groups of its layout. A part that it lacks is empty."""
    text = pa.array(_normalised(dates), pa.large_string())
    parts: dict[str, pa.Array] = {}
    for layout in _LAYOUTS:
        found = pc.extract_regex(text, f"^{layout}$")
        for group, part in zip(found.type, found.flatten(), strict=True):
            parts[group.name] = pc.coalesce(parts.get(group.name, part), part)
        text = pc.if_else(found.is_valid(), None, text)
    return pa.table(parts).to_pandas().fillna("").astype("str").set_axis(dates.index)


def _number(part: pd.Series) -> pd.Series:
    return part.mask(part == "").str.replace(",", ".").astype(float)


def _full_years(dates: pd.Series, parts: pd.DataFrame, trained: DateFormat | None) -> pd.Series:
    """Give two-digit years their century, or refuse them if it is unclear."""
    first, last = AGREED_YEARS if trained is None else trained.years
    is_short = parts["year"].str.len() == 2
    years = first + (parts["year"][is_short].astype(int) - first) % 100
    unclear = ~years.between(last - 99, last)
    in_digits = parts["separator"][is_short] != ""
    days = parts["day"][is_short][in_digits].astype(int)
    if trained is None and days.nunique() < min(years[in_digits].nunique(), 12):
        unclear |= in_digits  # The first number varies less than the last, so it may be the year.
    if unclear.any():
        raise InputError(
            f"{quote_first(dates[is_short][unclear])} has a year of two digits. {_ADVICE}"
        )
    return parts["year"].mask(is_short, years.astype("str")).astype("str")


def _to_days(dates: pd.Series, form: str) -> pd.Series:
    """Give the days since 1970, and NaN for a date that does not fit the format."""
    stamps = pd.to_datetime(dates, format=form, errors="coerce")
    return (stamps - pd.Timestamp("1970-01-01")).dt.days.astype(float)


def _seconds_of_day(parts: pd.DataFrame) -> pd.Series:
    """Give the seconds since midnight: 0 without a time, and NaN for an impossible one."""
    hour, minute, second = (_number(parts[name]).fillna(0) for name in ("hour", "minute", "second"))
    has_am_pm = parts["am_pm"] != ""
    is_complete = (parts["hour"] == "") | (parts["minute"] != "") | has_am_pm
    valid = is_complete & (hour <= np.where(has_am_pm, 12, 24)) & (minute < 60) & (second < 61)
    hour = hour.mask(has_am_pm, hour % 12 + 12 * (parts["am_pm"] == "p"))
    return (HOUR * hour + 60 * minute + second).where(valid)


def _is_day_first(
    dates: pd.Series,
    if_day_first: pd.Series,
    if_month_first: pd.Series,
    separator: str,
    trained: DateFormat | None,
) -> bool | None:
    """Decide the order for distinct dates with one separator. None if it makes no difference.

    Dates like 13/01/2024 prove an order. In new rows they cannot overrule the order of training.
    With no other evidence, dots mean that the day comes first.
    """
    proving = {
        True: dates[if_day_first.notna() & if_month_first.isna()],
        False: dates[if_day_first.isna() & if_month_first.notna()],
    }
    proven = [order for order, cells in proving.items() if len(cells)]
    ambiguous = dates[(if_day_first - if_month_first).abs() > 0]
    if len(proven) > 1:
        raise InputError(
            f"{quote_first(proving[False])} has the month first, and other dates the day. {_ADVICE}"
        )
    stored = None if trained is None else trained.orders.get(separator)
    if proven and (trained is None or ambiguous.empty):
        return proven[0]
    if proven and stored is None and len(proving[proven[0]]) >= MIN_EVIDENCE:
        return proven[0]
    usual = True if stored is None and separator == "." else stored
    if ambiguous.empty or (usual is not None and proven in ([], [usual])):
        return usual
    why = "" if stored is None else " Training had one order, and other new dates have the other."
    raise InputError(
        f"{quote_first(ambiguous)} could have the day or the month first.{why} {_ADVICE}"
    )
