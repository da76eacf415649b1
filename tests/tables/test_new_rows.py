"""Inputs, identifiers and labels come from the same rows, as the user sees them."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from cmbrl import InputError
from cmbrl.inputs.arguments import as_dataset
from cmbrl.inputs.new_rows import open_new_rows, open_with_columns
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.target import Target
from cmbrl.io.files import read_table
from cmbrl.params.schema import DataParams
from tests.support import fitted_reader

READER = fitted_reader(pd.DataFrame({"age": [30.5, 40.5, 50.5]}))[0]
SHEETS = {
    "old": [["age"], [1], [2]],
    "new": [["patient", "age"], ["a", 3], ["b", 4]],
    "notes": [["Read me"], ["Ages are in years"]],
    "codebook": [["column", "meaning"], ["age", "in years"], ["patient", "a letter"]],
    "totals": [["site", "rows"], ["north", 2]],
    "empty": [],
}


def workbook(sheets, active=0, hidden=()):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.active = active
    return book


def copied(path, name="id"):
    return open_with_columns(path, READER, None, [name])[1][name].fillna("").tolist()


@pytest.mark.filterwarnings("ignore:Read the sheet")
@pytest.mark.parametrize(
    ("titles", "active", "hidden", "error"),
    [
        ("old new", 1, ["old"], None),
        ("old new", 1, [], None),
        ("notes codebook empty new", 0, [], None),
        ("new totals", 0, [], None),
        ("old new", 0, [], "could be any of the sheets 'old', 'new'"),
        ("notes totals new", 0, [], "could be any of the sheets 'totals', 'new'"),
        ("totals new", 0, [], "the sheet 'totals', but the column 'age' is in 'new'"),
    ],
)
def test_the_sheet_is_chosen_as_a_person_would(titles, active, hidden, error, tmp_path):
    path = tmp_path / "t.xlsx"
    workbook({title: SHEETS[title] for title in titles.split()}, active, hidden).save(path)
    for names in ([], ["patient"]):
        if error:
            with pytest.raises(InputError, match=error):
                open_with_columns(path, READER, None, names)
        else:
            x, others = open_with_columns(path, READER, None, names)
            assert READER.read(x, "cpu").values[:, 0].tolist() == [3, 4]
            assert others.to_dict("list") == {name: ["a", "b"] for name in names}


def test_a_copied_column_does_not_choose_the_header_and_may_not_be_there_twice(tmp_path):
    (tmp_path / "t.csv").write_text("age,ward\n1,a\nage,id\n2,b\n")
    with pytest.raises(InputError, match="no column 'id'"):
        copied(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text("age,id,id\n1,a,b\n")
    with pytest.raises(InputError, match="Two columns are named 'id'"):
        copied(tmp_path / "t.csv")


def test_a_merged_cell_covers_its_rows_and_a_title_is_no_header(tmp_path):
    rows = [
        ["Visits"],
        ["site", "Eyes", None, "ill"],
        [None, "left", "right", None],
        ["north", 1, 2, "yes"],
        [None, 3, None, "no"],
        ["south", 5, 6, None],
    ]
    book = workbook({"data": rows})
    for area in ("A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A5", "B5:C5", "D5:D6"):
        book.active.merge_cells(area)
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ["site", "ill"]).to_dict("list") == {
        "site": ["north", "north", "south"],
        "left": ["1", "3", "5"],
        "right": ["2", "3", "6"],
        "ill": ["yes", "no", "no"],
    }


def test_a_workbooks_identifiers_are_copied_as_displayed_and_never_rounded(tmp_path):
    cells = [
        (42, "00000", "00042"),
        (1234567, "00000", "1234567"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (7, '"P"000', "P007"),
        (1e15, "General", "1000000000000000"),
        (1200, "#,##0.00", "1200"),
        (0.125, "0.00", "0.125"),
        (" NA ", "@", " NA "),
        (datetime.date(2024, 3, 15), "d-mmm-yy", "2024-03-15"),
    ]
    book = workbook({"data": [["id", "age"], *([value, 30] for value, _, _ in cells)]})
    for row, (_, layout, _) in enumerate(cells, start=2):
        book.active.cell(row, 1).number_format = layout
    book.save(tmp_path / "t.xlsx")
    assert copied(tmp_path / "t.xlsx") == [shown for _, _, shown in cells]


def test_identifiers_are_copied_exactly_from_the_other_formats(tmp_path):
    text, large = ["007", " 7", "NA", "1.50", "s\u00fcd "], [2**63 - 1, None, 2**53 + 1]
    pd.DataFrame({"age": 30.5, "id": text}).to_csv(tmp_path / "t.csv", index=False)
    assert copied(tmp_path / "t.csv") == text
    (tmp_path / "t.csv").write_text('age, id\n30, "a, b"\n40, 007\n')
    assert copied(tmp_path / "t.csv") == ["a, b", "007"]
    (tmp_path / "t.csv").write_text("age\n30.50\n")
    assert copied(tmp_path / "t.csv", "age") == ["30.50"]
    for ids in (text, [cell.encode() for cell in text]):
        np.savez(tmp_path / "t.npz", x=np.ones((5, 1)), id=ids)
        parquet.write_table(pa.table({"age": [30] * 5, "id": ids}), tmp_path / "t.parquet")
        assert copied(tmp_path / "t.npz") == copied(tmp_path / "t.parquet") == text
    table = pd.DataFrame({"age": 30, "id": pd.array(large, "Int64")})
    for stored in (pa.table({"age": [30] * 3, "id": large}), pa.Table.from_pandas(table)):
        parquet.write_table(stored, tmp_path / "t.parquet")
        assert copied(tmp_path / "t.parquet") == [str(number or "") for number in large]


@pytest.mark.parametrize(
    ("classes", "cells", "numbers"),
    [
        (["no", "yes"], ["Yes ", "NO", "", "?", "-"], [1, 0, np.nan, np.nan, np.nan]),
        (["NA", "none"], ["None", "NA", ""], [1, 0, np.nan]),
        ([0, 1], ["TRUE", "0.0", "n/a"], [1, 0, np.nan]),
        ([False, True], ["1", "false", "."], [1, 0, np.nan]),
    ],
)
def test_new_labels_are_spelt_as_freely_as_trainings(classes, cells, numbers, tmp_path):
    target = Target(classes)
    for y in (np.array(cells, dtype=object), np.array(cells, dtype="S")):
        np.testing.assert_array_equal(target.encode_some(y), numbers)
    pd.DataFrame({"age": 30, "y": cells}).to_csv(tmp_path / "t.csv", index=False)
    found = open_new_rows(tmp_path / "t.csv", Preprocessing(READER, None, target), None, "y")[1]
    np.testing.assert_array_equal(found, numbers)
    with pytest.raises(InputError, match="no class 'maybe'"):
        target.encode_some(np.array(["maybe"]))


@pytest.mark.parametrize(("classes", "numbers"), [([0.5, 1.125], [1, 1]), (None, [1.125] * 2)])
def test_a_files_labels_have_its_decimal_mark(classes, numbers, tmp_path):
    (tmp_path / "t.csv").write_text("age;y\n30,5;1,125\n40,5;1,125\n")
    preprocessing = Preprocessing(READER, None, Target(classes))
    assert open_new_rows(tmp_path / "t.csv", preprocessing, None, "y")[1].tolist() == numbers


@pytest.mark.parametrize(("label", "read", "said"), [(9_999, np.nan, "code"), (12_345, 2, "clips")])
def test_an_absurd_new_label_is_treated_as_in_training(label, read, said):
    target = Target(None)
    with pytest.warns(UserWarning, match=said):
        found = target.clipped(target.encode_some(np.array([*np.linspace(-2, 2, 30), label])))
    np.testing.assert_array_equal(found[-2:], [2, read])


def test_odd_labels_domains_and_groups_are_decoded_or_refused():
    def dataset(**changes):
        given = {"y": [0, 1, 0], "domains": None, "groups": None} | changes
        return as_dataset(np.eye(3), params=DataParams(), **given)

    for name, field in (("y", "y"), ("domains", "domain"), ("groups", "group")):
        assert getattr(dataset(**{name: [b"a", b"b", b"a"]}), field).tolist() == ["a", "b", "a"]
        lists = pd.Series([[1], [2, 3], []], dtype=pd.ArrowDtype(pa.list_(pa.int64())))
        for cells in ([[1], [2, 3], []], [{}, {}, {}], lists, [b"\xfc", b"a", b"a"]):
            with pytest.raises(InputError, match=f"{name}'? (needs one|holds bytes)"):
                dataset(**{name: cells})
    with pytest.raises(InputError, match="missing in row 2"):
        dataset(y=["no", "yes", np.nan])
    large = [2**53, 2**53 + 1, None]
    assert dataset(groups=pd.Series(large, dtype="Int64")).group.tolist() == large
