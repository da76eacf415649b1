"""Every clear spelling of a date gives the same numbers, and an unclear one is refused."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from cmbrl import InputError
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.io.files import read_table
from cmbrl.storage.upgrades import upgrade
from tests.support import fitted_reader

TIMES = pd.Series(pd.date_range("2024-01-01", periods=60, freq="77h"))


def fitted(cells):
    reader, reading = fitted_reader(pd.DataFrame({"a": cells}))
    return reader, reading.values


def read(reader, cells):
    return reader.read(pd.DataFrame({"a": cells}), "cpu").values


def days(*dates):
    return pytest.approx((np.array(dates, "datetime64[s]").astype(int) / 86_400).tolist(), abs=1e-9)


@pytest.fixture(scope="module")
def local():
    return fitted(TIMES)[0]


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-03-15T14:30",
        "2024-03-15 14:30:00.000+05:30",
        "2024/3/15 14:30",
        "2024-Mar-15 14:30",
        "20240315T143000",
        "15MAR2024:14:30:00",
        "15MAR24:14:30:00.00",
        "15mar2024 14:30:00",
        "15-Mar-24 02.30.00.000000 PM",
        "3/15/24 2:30 PM",
        "3/15/2024, 2:30:00\N{NARROW NO-BREAK SPACE}PM",
        "\u200e3\u200e/\u200e15\u200e/\u200e2024 2:30 p.m.",
        "15.3.2024, 14:30:00",
        "Friday, March 15th, 2024 at 2:30 PM",
        "Fri Mar 15 2024 14:30:00 GMT+0100 (Central European Standard Time)",
        "Fri, 15 Mar 2024 14:30:00 -0800",
        "Fri Mar 15 14:30:00 CET 2024",
        "15/Mar/2024:14:30:00 +0100",
        "2024-03-15T14:30+01:00[Europe/Paris]",
        datetime.datetime(2024, 3, 15, 14, 30),
    ],
)
def test_each_programs_spelling_gives_the_same_time(spelling, local):
    assert read(local, pd.Series([spelling], dtype=object))[:, 0] == days("2024-03-15T14:30")


@pytest.mark.parametrize(
    "form", ["%d%b%Y:%H:%M:%S", "%a %b %d %Y %H:%M:%S GMT+0100 (CET)", "%m/%d/%y %I:%M %p"]
)
def test_a_column_trains_alike_in_any_spelling(form):
    np.testing.assert_array_equal(fitted(TIMES.dt.strftime(form))[1], fitted(TIMES)[1])


@pytest.mark.parametrize(
    "cell",
    ["2023-02-29", "2024-13-01", "15 Mars 2024", "2024-03-15 25:00", "Mar 15 14:20:10", "now"],
)
def test_what_is_no_date_is_refused(cell, local):
    with pytest.raises(InputError, match=r"row 1, .* is not a date"):
        read(local, ["2024-03-15", cell])


def test_a_date_gives_its_day_and_its_place_in_the_week():
    reader = fitted(TIMES.dt.date)[0]
    assert reader.names == ["a", "a: sine of week", "a: cosine of week"]
    values = read(reader, ["1970-01-08", "Jan 15, 1970", None, "1970-01-22T00:00:00.000Z"])
    np.testing.assert_allclose(values, [[7, 0, 1], [14, 0, 1], [np.nan] * 3, [21, 0, 1]], atol=1e-9)
    assert np.isnan(read(reader, [None, ""])).all()


def test_one_date_never_turns_the_others_round():
    day_first, iso = (
        fitted(["13/01/1970", "14/01/1970"])[0],
        fitted(["1970-01-13", "1970-01-14"])[0],
    )
    assert read(day_first, ["02/01/1970"])[0, 0] == 1
    assert read(day_first, ["01/13/1970"])[0, 0] == 12
    for reader in (day_first, iso):
        with pytest.raises(InputError, match="'02/01/1970' could have the day or the month first"):
            read(reader, ["02/01/1970", "01/13/1970"])
    whole_file = read(iso, ["02/01/1970", "13/01/1970", "14/01/1970", "15/01/1970"])
    assert whole_file[:, 0].tolist() == [1, 12, 13, 14]


def test_two_digits_are_a_year_only_where_the_century_is_known():
    born = pd.Series(pd.date_range("1940-03-15", "1999-03-15", periods=200)).dt.normalize()
    assert read(fitted(born)[0], ["15-Mar-55"])[:, 0] == days("1955-03-15")
    old = pd.concat([born - pd.Timedelta(days=7_000), born + pd.Timedelta(days=9_000)])
    for work in (
        lambda: fitted(born.dt.strftime("%d-%b-%y")),
        lambda: fitted(TIMES[TIMES.dt.day.between(13, 28)].dt.strftime("%y-%m-%d")),
        lambda: read(fitted(TIMES)[0], ["15-Mar-55"]),
        lambda: read(fitted(old.to_numpy())[0], ["15-Mar-22"]),
    ):
        with pytest.raises(InputError, match="has a year of two digits"):
            work()


@pytest.mark.parametrize("open_ended", [1, 40])
@pytest.mark.parametrize("never", ["9999-12-31", "9999-12-31T23:59:59Z"])
def test_the_year_9999_is_later_than_all_others_and_does_not_erase_them(open_ended, never):
    form = "%Y-%m-%d" + "T00:00:00Z" * never.endswith("Z")
    reader, values = fitted([*TIMES.dt.strftime(form), *[never] * open_ended])
    assert reader.names == fitted(TIMES.dt.date)[0].names
    scaled = Scaler.fit(values, shared_scale=False)[0](values)[:, 0]
    assert scaled[59] - scaled[0] > 1.5
    assert scaled[60] > scaled[59]


@pytest.mark.parametrize("with_schema", [False, True])
def test_sparks_timestamps_keep_their_year(with_schema, local, tmp_path):
    table = pa.table({"a": [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), None]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": with_schema}
    parquet.write_table(table, tmp_path / "t.parquet", **options)
    table = read_table(tmp_path / "t.parquet", ["a"])
    assert table["a"].dt.year.tolist()[:2] == [9999, 1]
    never, always, unknown = local.read(table, "cpu").values[:, 0]
    first, last = read(local, TIMES)[[0, -1], 0]
    assert first - 100 < always < first < last < never < last + 100
    assert np.isnan(unknown)


def test_each_site_keeps_its_hour_and_utc_cannot_stand_in_for_it():
    offsets = np.resize(["-08:00", "+00:00", "+08:00"], len(TIMES))
    reader, values = fitted(TIMES.dt.strftime("%Y-%m-%dT%H:%M") + offsets)
    np.testing.assert_array_equal(values, fitted(TIMES)[1])
    assert read(reader, ["2024-03-15T14:30+05:30"])[:, 0] == days("2024-03-15T14:30")
    with pytest.raises(InputError, match="is in UTC, and training had local times"):
        read(reader, ["2024-03-15T14:30Z"])


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "-05:30"])
def test_new_times_are_held_to_trainings_one_zone(zone):
    times = TIMES.dt.tz_localize("UTC").dt.tz_convert(zone)
    reader, values = fitted(times)
    utc, tokyo = times.dt.tz_convert("UTC"), times.dt.tz_convert("Asia/Tokyo")
    arrow = times.convert_dtypes(dtype_backend="pyarrow")
    for same in (utc, utc.astype(str), times.astype(str), times.dt.tz_localize(None), arrow):
        np.testing.assert_array_equal(read(reader, same), values)
    if zone == "UTC":
        np.testing.assert_array_equal(read(reader, tokyo), values)
    else:
        with pytest.raises(InputError, match="in another zone than training's"):
            read(reader, tokyo)


def test_a_model_of_an_earlier_release_keeps_utc_and_its_centuries(tmp_path):
    column = {"kind": "date", "name": "a", "orders": {"/": True}, "cycles": ["day"]}
    fields = {"kind": "table", "reader": {"given": ["a"], "columns": [column], "left_out": {}}}
    upgrade("coding", fields, {}, 2)
    reader = TableReader.load(tmp_path, fields["reader"], ())
    found = read(reader, ["2024-03-15T14:30+08:00", "02/03/55", "15-Mar-76"])[:, 0]
    assert found == days("2024-03-15T06:30", "2055-03-02", "1976-03-15")
