"""Each kind of column gives the right numbers, and keeps the meaning that it had in training."""

import csv
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cmbrl import InputError
from cmbrl.inputs.scaler import Scaler
from cmbrl.io.files import read_table, write_csv
from tests.support import fitted_reader, hospital_table

X = hospital_table().drop(columns=["hospital", "disease"])
AMOUNTS = [f"{value:.1f}" for value in np.linspace(0.6, 20, 60)]


def column(cells, **data):
    """The reader of one column, its values, and the notes."""
    reader, reading = fitted_reader(pd.DataFrame({"a": cells}), **data)
    return reader, reading.values, " ".join(reading.notes.values())


def read(reader, *cells):
    return reader.read(pd.DataFrame({"a": cells}), "cpu")


def from_semicolons(cells, folder):
    pd.DataFrame({"a": cells, "y": "k"}).to_csv(folder / "t.csv", sep=";", index=False)
    return read_table(folder / "t.csv", ["y"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "2,5"], [1234.5, 2.5]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1 234,5", "\N{MINUS SIGN}3"], [1234.5, -3]),
        (["$1,200.50", "(3.25)"], [1200.5, -3.25]),
        (["1.200,50-", "3,25"], [-1200.5, 3.25]),
        (["\uff11\uff0e\uff15", "2"], [1.5, 2]),
        (["12%", "7,5 %"], [0.12, 0.075]),
        (["1e-3", "-", "2"], [0.001, np.nan, 2]),
        (["1", "#DIV/0!", "2"], [1, np.nan, 2]),
        ([f"{n} kg" for n in range(50, 30, -2)] * 2 + ["3kg"], [*range(50, 30, -2)] * 2 + [3]),
    ],
)
def test_numbers_as_spreadsheets_write_them(cells, values, tmp_path):
    found = fitted_reader(from_semicolons(cells, tmp_path))[1].values
    np.testing.assert_array_equal(found[:, 0], values)


@pytest.mark.parametrize("cells", [["1.234", "2.500"], ["1,5", "2.5"]])
def test_an_unclear_decimal_mark_is_not_guessed(cells, tmp_path):
    with pytest.raises(InputError, match="'a', line 2"):
        fitted_reader(from_semicolons(cells, tmp_path))


@pytest.mark.parametrize(
    ("training", "cell", "value", "contrary"),
    [
        (["1.234,5", "2,5"], "1.234", 1234, "2.5"),
        (["1.234,5", "2,5"], "1,234", 1.234, "1,000.5"),
        (["1,234.5", "2.5"], "1,234", 1234, "2,5"),
        ([1.25, 2.5], "1.234", 1.234, "2,5"),
    ],
)
def test_a_mark_means_what_it_meant_in_training(training, cell, value, contrary):
    reader = column(training)[0]
    assert read(reader, cell).values[0, 0] == value
    with pytest.raises(InputError, match=r"thousands or decimals\. In training"):
        read(reader, cell, contrary)


def test_a_new_file_may_have_another_decimal_mark_than_training(tmp_path):
    table = from_semicolons(["1,234", "0,125"], tmp_path)
    assert column([1.25, 2.5])[0].read(table, "cpu").values[:, 0].tolist() == [1.234, 0.125]


def test_words_among_numbers_train_with_a_note():
    reader, values, notes = column([*AMOUNTS, "<0.5", "#DIV/0!", *["T"] * 10])
    assert reader.names == ["a", "a = t"]
    np.testing.assert_array_equal(values[59:63], [[20, 0], [0.5, 0], [np.nan, 0], [np.nan, 1]])
    assert all(word in notes for word in ("'T'", "'#DIV/0!'", "a limit with <"))
    assert not read(reader, "T", "<0.5", "#DIV/0!", "3").notes
    assert "Found: 'trace'" in read(column(AMOUNTS)[0], "trace", "3").warnings[0]


@pytest.mark.parametrize(
    "codes", [["428", "250.01", "V58", *map(str, range(300, 330))], ["042", "0042", "7"]]
)
def test_codes_that_are_mostly_digits_are_categories(codes):
    reader, values, notes = column(codes * 5)
    assert len(np.unique(values, axis=0)) == len(reader.names) == len(codes)
    assert "read as codes" in notes


def test_leading_zeros_tell_codes_apart_and_their_loss_is_forgiven_where_it_is_clear():
    reader = column(["042", "0042", "007", "250.1", "250.10"] * 5, categorical=["a"])[0]
    assert len(reader.names) == 5
    assert reader.names[read(reader, 7).values.argmax()] == "a = 007"
    assert np.isnan(read(reader, "07").values).all()
    with pytest.raises(InputError, match="could be any of the categories '042', '0042'"):
        read(reader, 42)


def test_a_tick_a_duration_and_a_rank_are_read():
    assert column([1, np.nan, 1] * 5)[1][:3, 0].tolist() == [1, 0, 1]
    stays = pd.to_timedelta([90, 200_000, None], unit="s")
    reader, values, _ = column(stays)
    np.testing.assert_array_equal(values[:, 0], [90, 200_000, np.nan])
    spelt = read(reader, "0 days 00:01:30", "1 day, 0:00:01", "1:30", "P0DT0H1M30S", "1:30 PM")
    assert spelt.values[:, 0].tolist() == [90, 86_401, 5_400, 90, 48_600]
    ranks = np.random.default_rng(0).permutation(100)
    reader, reading = fitted_reader(pd.DataFrame({"a": ranks, "rank": range(100), "n": range(100)}))
    assert (reader.names, reading.warnings) == (["a", "rank"], ["Left out as a row number: 'n'."])


def test_a_kept_column_is_read_though_it_looks_like_a_row_number():
    assert column(range(100), keep=["a"])[0].names == ["a"]


def test_columns_are_matched_by_name_and_a_missing_one_is_named():
    reader = fitted_reader(X)[0]
    other = X.assign(extra=1).iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_array_equal(reader.read(other, "cpu").values, reader.read(X, "cpu").values)
    with pytest.raises(InputError, match=r"needs the column 'age'.*Did you mean 'agee'"):
        reader.read(X.rename(columns={"age": "agee"}), "cpu")


def test_a_new_category_and_a_missing_value_get_the_training_averages():
    reader, reading = fitted_reader(X)
    scaler = Scaler.fit(reading.values, shared_scale=False)[0]
    new = pd.DataFrame({"age": [None], "dose": ["?"], "pain": ["new"], "visit": [None]})
    assert not scaler(reader.read(new, "cpu").values).any()


def test_a_column_of_mostly_unknown_categories_is_named():
    reader = column(["male", "female"] * 5)[0]
    assert not read(reader, "male", "Female", "other", None).notes
    (note,) = read(reader, "M", "F", "male").notes.values()
    assert "column 'a', most categories are unknown" in note


@pytest.mark.parametrize("ordered", [False, True])
def test_numbers_with_a_value_label_are_numbers_and_a_few_codes_are_categories(ordered):
    ages = pd.Categorical([*range(18, 90), *["90 or older"] * 5], ordered=ordered)
    reader, values, _ = column(ages.take(np.random.default_rng(0).permutation(len(ages))))
    assert reader.names == ["a", "a = 90 or older"]
    np.testing.assert_array_equal(np.sort(values[:, 0])[:72], range(18, 90))
    assert len(column(pd.Categorical([1, 2, "other"] * 5, ordered=ordered))[0].names) == 3
    assert len(column(pd.Categorical([*range(30)] * 5))[0].names) == 30


WORDS = ["nord", "s\u00fcd", "ost"] * 10


@pytest.mark.parametrize("dtype", [object, "category", pd.ArrowDtype(pa.binary())])
def test_bytes_are_read_as_utf8_or_refused(dtype):
    def coded(encoding):
        return pd.Series([word.encode(encoding) for word in WORDS], dtype=dtype)

    reader, values, _ = column(coded("utf-8"))
    assert reader.names == column(WORDS)[0].names
    np.testing.assert_array_equal(read(reader, *WORDS).values, values)
    with pytest.raises(InputError, match="'a' holds bytes that are not UTF-8"):
        column(coded("latin-1"))
    unread = pd.DataFrame({"a": ["1,234"], "photo": [b"\xff\xd8"]})
    assert column(["1,234.5", "2.5"])[0].read(unread, "cpu").values.tolist() == [[1234]]


@pytest.mark.parametrize(
    "cells",
    [
        [[i, 1.5] for i in range(30)],
        [{"k": i % 2} for i in range(30)],
        list(np.eye(30)),
        pd.array([[i % 2] for i in range(30)], pd.ArrowDtype(pa.list_(pa.int64()))),
        pd.array([{"k": i} for i in range(30)], pd.ArrowDtype(pa.struct({"k": pa.int64()}))),
    ],
)
def test_nested_cells_are_left_out_in_training_and_unknown_in_new_rows(cells):
    reader, reading = fitted_reader(pd.DataFrame({"a": AMOUNTS[:30], "b": WORDS, "odd": cells}))
    assert re.fullmatch("Left out as .*nested.*: 'odd'.", *reading.warnings)
    reading = reader.read(pd.DataFrame({"a": cells, "b": cells}), "cpu")
    assert np.isnan(reading.values).all()
    assert len(reading.warnings) == 2


def test_too_many_categories_are_refused():
    with pytest.raises(InputError, match="categories in column 'a', and the limit is 10,000"):
        column([f"code{i % 10_001}" for i in range(31_000)])


def test_a_formula_stays_text_and_a_negative_number_a_number(tmp_path):
    write_csv(pd.DataFrame({"=name": ["=1+1", "@x", "-2.5", "+cmd", "-"]}), tmp_path / "t.csv")
    cells = [cell for (cell,) in csv.reader((tmp_path / "t.csv").read_text().splitlines())]
    assert cells == ["'=name", "'=1+1", "'@x", "-2.5", "'+cmd", "-"]
