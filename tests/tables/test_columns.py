import csv

import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.tables.files import read_table
from cmbrl.inputs.tables.output import write_csv
from cmbrl.inputs.tables.reader import TableReader
from tests.support import hospital_table

X = hospital_table().drop(columns=["hospital", "disease"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "2,5"], [1234.5, 2.5]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1 234,5", "\N{MINUS SIGN}3"], [1234.5, -3]),
        (["$1,200.50", "(3.25)"], [1200.5, -3.25]),
        (["12%", "7,5 %"], [0.12, 0.075]),
        (["1e-3", "-"], [0.001, np.nan]),
    ],
)
def test_numbers_as_spreadsheets_write_them(cells, values, tmp_path):
    pd.DataFrame({"a": cells, "y": "k"}).to_csv(tmp_path / "t.csv", sep=";", index=False)
    np.testing.assert_array_equal(read_table(tmp_path / "t.csv", ["y"])["a"], values)


@pytest.mark.parametrize("cells", [["1.234", "2.500"], ["1,5", "2.5"]])
def test_an_unclear_decimal_mark_is_not_guessed(cells, tmp_path):
    pd.DataFrame({"a": cells, "y": "k"}).to_csv(tmp_path / "t.csv", sep=";", index=False)
    with pytest.raises(InputError, match="'a', line 2"):
        read_table(tmp_path / "t.csv", ["y"])


def test_columns_are_matched_by_name_and_a_missing_one_is_named():
    reader = TableReader.fit(X)
    other = X.assign(extra=1).iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_array_equal(reader.read(other, "cpu").values, reader.read(X, "cpu").values)
    with pytest.raises(InputError, match=r"needs the column 'age'.*Did you mean 'agee'"):
        reader.read(X.rename(columns={"age": "agee"}), "cpu")


def test_a_new_category_and_a_missing_value_get_the_training_averages():
    reader = TableReader.fit(X)
    scaler = Scaler.fit(reader.read(X, "cpu").values, pixels=False)
    new = pd.DataFrame({"age": [None], "dose": ["?"], "pain": ["new"], "visit": [None]})
    assert not scaler(reader.read(new, "cpu").values).any()


def test_a_date_gives_its_day_and_its_place_in_the_week():
    reader = TableReader.fit(X[["visit"]])
    values = reader.read(pd.DataFrame({"visit": ["1970-01-08", "Jan 15, 1970"]}), "cpu").values
    assert reader.names == ["visit", "visit: sine of week", "visit: cosine of week"]
    np.testing.assert_allclose(values, [[7, 0, 1], [14, 0, 1]], atol=1e-9)


def test_too_many_categories_are_refused():
    with pytest.raises(InputError, match="categories in column 'code', and the limit is 10,000"):
        TableReader.fit(pd.DataFrame({"code": [f"code{i % 10_001}" for i in range(31_000)]}))


def test_a_formula_stays_text_and_a_negative_number_a_number(tmp_path):
    write_csv(pd.DataFrame({"=name": ["=1+1", "@x", "-2.5", "+cmd", "-"]}), tmp_path / "t.csv")
    cells = [cell for (cell,) in csv.reader((tmp_path / "t.csv").read_text().splitlines())]
    assert cells == ["'=name", "'=1+1", "'@x", "-2.5", "'+cmd", "-"]
