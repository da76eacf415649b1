"""A CSV, TSV, xlsx or Parquet file as a data frame."""

import csv
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.tables.layout import HEAD_ROWS, Line, columns_below_header, names_found
from cmbrl.tables.numbers import read_numbers

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq")
DELIMITERS = "\t;|,"
"""The comma comes last, since a file with any of the others may hold decimal commas."""


def read_table(
    path: Path,
    expected: Collection[str],
    *,
    numeric: Collection[str] | None = None,
    verbatim: Collection[str] = (),
    keep_text: Collection[str] = (),
) -> pd.DataFrame:
    """The `expected` names tell the header from a title.

    Numbers are respelt in the `numeric` columns, by default all but the `verbatim` ones. Columns of
    numbers alone become floats, except those in `keep_text`.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix == ".xlsx":
            columns, delimiter = _read_workbook(path, expected), None
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                delimiter = _delimiter(file, expected)
                columns = columns_below_header(_lines(file, delimiter), expected)
    except UnicodeDecodeError:
        raise InputError(f"The encoding of {path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except (OSError, KeyError, ParseError, zipfile.BadZipFile, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as a {suffix} file: {error}") from None
    order = list(columns)
    respelt = set(order if numeric is None else names_found(order, numeric))
    respelt.difference_update(names_found(order, verbatim))
    untouched = {name: columns.pop(name) for name in order if name not in respelt}
    read_numbers(
        columns, keep_text=names_found(order, keep_text), point_by_default=delimiter != ";"
    )
    columns |= untouched
    return pd.DataFrame({name: columns[name] for name in order}, copy=False)


def _lines(file: TextIO, delimiter: str) -> Iterator[Line]:
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Line {start} of {file.name} has a quotation mark out of place ({error})."
        ) from None


def _delimiter(file: TextIO, expected: Collection[str]) -> str:
    """The one that brings out the expected names, and then gives most rows the same width."""
    head = list(islice(file, HEAD_ROWS))
    if any("\0" in line for line in head):
        raise UnicodeDecodeError("utf-8", b"", 0, 1, "UTF-16 or binary")

    def merit(delimiter: str) -> tuple[int, int]:
        pieces = (line[: csv.field_size_limit()] for line in head)
        rows = [next(csv.reader([piece], delimiter=delimiter), []) for piece in pieces]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return _most_names(rows, expected), max(widths.values(), default=0)

    return max(DELIMITERS, key=merit)


def _most_names(rows: Iterable[list[str]], expected: Collection[str]) -> int:
    return max((len(names_found(row, expected)) for row in rows), default=0)


def _read_workbook(path: Path, expected: Collection[str]) -> dict[str, pd.Series]:
    """Reads the first sheet that has the expected names."""
    from openpyxl import load_workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

    def rows(sheet: ReadOnlyWorksheet) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs store wrong ones.
        for values in sheet.iter_rows(values_only=True):
            yield ["" if value is None else str(value) for value in values]

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        best = max(book.worksheets, key=lambda s: _most_names(islice(rows(s), HEAD_ROWS), expected))
        return columns_below_header(enumerate(rows(best), start=1), expected)


def _read_parquet(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path)
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    table.columns = [str(name).strip() for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
