"""A file as people save it gives the same numbers as a clean one, or a message with the cause."""

import csv
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.prepare import prepare
from cmbrl.io.files import read_table
from tests.support import ROLES, hospital_table, quick

TABLE = hospital_table(60)
TABLE.loc[3, "dose"] = np.nan
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()


def prepared(folder, content, name="table.csv", **data):
    if callable(content):
        content(folder / name)
    else:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    params = quick(ROLES, {"data": {"source": str(folder / name), **data}})
    return prepare(load_dataset(params.data, 0), params)


def respelt(**columns):
    return TABLE.assign(**columns).to_csv(index=False)


def dated(spelling):
    return respelt(visit=pd.to_datetime(TABLE["visit"]).dt.strftime(spelling))


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="notes")
        table = TABLE.assign(visit=pd.to_datetime(TABLE["visit"]))
        table.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)


SAME = {
    "semicolons.csv": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t"),
    "bom.CSV": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "blank-rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "question-mark.csv": TABLE.to_csv(index=False, na_rep="?"),
    "na.csv": TABLE.to_csv(index=False, na_rep="NA"),
    "title.csv": f"Patients, 2021\n\n{CLEAN}\nSource: the registry\n",
    "excel-hint.csv": "sep=;\n" + TABLE.to_csv(index=False, sep=";"),
    "quoted-below-title.csv": "Patients\r\n\r\n" + TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "upper-header.csv": "\n".join([HEADER.upper(), *LINES]),
    "header-twice.csv": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]),
    "yes-and-Yes.csv": CLEAN.replace(",yes", ",Yes", 3).replace("mild", "Mild", 2),
    "row-number.csv": TABLE.to_csv(),
    "free-text.csv": respelt(note=[f"seen, by\nDr {i}x" for i in range(60)]),
    "constant-and-empty.csv": respelt(ward=1, blank=""),
    "day-first.csv": dated("%d/%m/%Y"),
    "month-first.csv": dated("%m/%d/%y"),
    "month-name.csv": dated("%d %b %Y"),
    "totals.csv": CLEAN + "Total,3000,120,,,\n",
    "totals-and-means.csv": CLEAN + "\n,Grand total:,120,,,31\nMean (n=60),50,2,,,\n\nSource: us\n",
    **{
        f"table.csv.{end}": partial(TABLE.to_csv, index=False) for end in ("gz", "bz2", "xz", "zip")
    },
    "table.parquet": TABLE.to_parquet,
    "table.xlsx": workbook,
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_numbers_as_from_a_clean_file(name, tmp_path):
    clean, found = prepared(tmp_path, CLEAN), prepared(tmp_path, SAME[name], name)
    assert found.training.x.equal(clean.training.x)
    assert found.training.y.equal(clean.training.y)
    assert found.preprocessing.target.labels == ["no", "yes"]
    assert found.training.domains == ["east", "north", "south"]


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        (CLEAN.replace("mild", "légère").encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "not UTF-8"),
        (CLEAN + "north,50,2,mild\0,,no\n", {}, "holds NUL"),
        (CLEAN, {"target": "diseas"}, "Did you mean 'disease'.*'hospital', 'age'"),
        (CLEAN, {"test_domain": "west"}, "no domain 'west'.*'east', 'north', 'south'"),
        (CLEAN, {"target": None}, "--target"),
        (respelt(disease="yes"), {}, "one class"),
        (respelt(dose=TABLE["dose"].fillna(np.inf)), {}, "'dose', line 5.*infinite"),
        (respelt(visit=np.resize(["01/02/2021", "03/04/2021"], 60)), {}, "day or the month first"),
        (CLEAN + "north,1,2,3,4,5,6\n", {}, "Line 62 has 7 cells"),
        (CLEAN + 'north,50,2,"mi"ld,,no\n', {}, "Line 62.*quotation mark"),
        (CLEAN + 'north,"50,2\n', {}, "Line 62.*quotation mark"),
        (
            respelt(disease=TABLE["disease"].mask(TABLE["hospital"] == "east")),
            {"test_domain": "East"},
            "'east' has only rows without a label",
        ),
        (HEADER, {}, "no rows"),
        ("", {}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_what_cannot_be_read_is_named(content, data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, content, **data)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".npz", ".csv.gz", ".csv.xz", ".csv.zip"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    with pytest.raises(InputError, match=f"Cannot read .*table{suffix}"):
        prepared(
            tmp_path,
            CLEAN,
            f"table{suffix}",
            **({"target": None, "domain": None} if suffix == ".npz" else {}),
        )


def test_a_long_file_keeps_its_rows_and_line_numbers(tmp_path):
    numbers = np.arange(300_000).reshape(-1, 3)
    pd.DataFrame(numbers + 0.5, columns=list("abc")).to_csv(tmp_path / "t.csv", index=False)
    table = read_table(tmp_path / "t.csv", ["a"])
    np.testing.assert_array_equal(table, numbers + 0.5)
    np.testing.assert_array_equal(table.index, np.arange(len(numbers)) + 2)


def test_rows_without_a_label_are_counted_and_skipped(tmp_path):
    summary = prepared(tmp_path, respelt(disease=TABLE["disease"].mask(TABLE.index < 4))).summary
    assert (summary.rows, summary.skipped, summary.notes) == (
        56,
        4,
        ["Skipped 4 rows without a label."],
    )


@pytest.mark.parametrize(
    ("labels", "task", "found"),
    [
        (np.arange(60) % 3, "auto", "classification"),
        (np.arange(60) % 3, "regression", "regression"),
        (np.arange(60), "auto", "regression"),
        (np.arange(60) % 5 / 2, "auto", "regression"),
        (np.arange(60) % 5 / 2, "classification", "classification"),
    ],
)
def test_the_task_is_inferred_or_given(labels, task, found, tmp_path):
    assert prepared(tmp_path, respelt(disease=labels), task=task).preprocessing.target.task == found


def test_an_npz_is_never_unpickled(tmp_path):
    def save(path):
        np.savez(path, x=np.eye(2), y=np.array(["a", "b"], dtype=object))

    with pytest.raises(InputError, match="not unpickled"):
        prepared(tmp_path, save, "data.npz", target=None, domain=None)


def test_a_row_of_totals_gets_a_note_and_a_category_named_total_is_none(tmp_path):
    summary = prepared(tmp_path, CLEAN + "Total,3000,120,,,31\n").summary
    assert (summary.rows, summary.notes) == (60, ["Ignored line 62, which is a row of totals."])
    knees = TABLE.copy()
    knees.insert(0, "replacement", np.resize(["partial", "total"], 60))
    assert prepared(tmp_path, knees.to_csv(index=False)).summary.rows == 60


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["042", "0042"], ["0042", "042"]),
        (["1,000", "2,000"], [1_000, 2_000]),
        (["True", "False"], [False, True]),
        (["0.5", "1.5"], [0.5, 1.5]),
        ([f"V{n}" if n < 3 else f"{400 + n}" for n in range(30)], None),
    ],
)
def test_labels_keep_their_meaning(cells, labels, tmp_path):
    found = prepared(tmp_path, respelt(disease=np.resize(cells, 60))).preprocessing.target.labels
    assert found == (labels or sorted(cells))


def test_a_word_among_numeric_labels_skips_its_row_with_a_note(tmp_path):
    found = prepared(tmp_path, respelt(disease=["#DIV/0!", *np.arange(59) / 2]))
    assert (found.preprocessing.target.task, found.summary.skipped) == ("regression", 1)
    assert "'#DIV/0!' is not a number" in found.summary.notes[0]


def test_a_workbooks_identifiers_are_read_as_shown_however_far_down(tmp_path):
    book = openpyxl.Workbook()
    for row in [["id", "age"], *([number, 50] for number in range(100, 160)), [7, 50]]:
        book.active.append(row)
    book.active["A62"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ["id"])["id"].iloc[-2:].tolist() == ["159", "007"]
