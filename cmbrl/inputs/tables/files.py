"""Read a CSV, TSV, xlsx or Parquet file into a data frame, with its cells as they are written."""

import csv
import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from cmbrl.errors import InputError
from cmbrl.inputs.tables.layout import HEAD_ROWS, Line, columns_below_header, names_found
from cmbrl.inputs.tables.numbers import SEMICOLONS, UNCLEAR, cast
from cmbrl.utils import limits

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
DELIMITERS = "\t;|,"
"""The comma comes last, since a file with any of the others may hold decimal commas."""
_DAMAGE = (OSError, EOFError, KeyError, ParseError, pa.ArrowException)
_BAD_COMPRESSION = (zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def is_table(path: Path) -> bool:
    """Whether the name is that of a table, such as t.xlsx or t.csv.gz."""
    if path.suffix.lower() in COMPRESSIONS:
        return path.is_file() and Path(path.stem).suffix.lower() in TEXT_SUFFIXES
    return path.is_file() and path.suffix.lower() in SUFFIXES


def read_table(
    path: Path,
    expected: Collection[str],
    *,
    numeric: Collection[str] | None = None,
    verbatim: Collection[str] = (),
    training_notes: list[str] | None = None,
) -> pd.DataFrame:
    """Read a table. The `expected` names tell its header from a title.

    To save memory, a column of plain decimal numbers becomes floats if it is among the `numeric`
    ones, by default all but the `verbatim` ones. With `training_notes`, empty rows, totals and
    footnotes are passed over, and noted there. Without, every row is kept.
    """
    suffix, delimiter = path.suffix.lower(), None
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix == ".xlsx":
            columns = _read_workbook(path, expected, training_notes)
        else:
            csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
            opening = {
                "compression": COMPRESSIONS.get(suffix),
                "encoding": "utf-8-sig",
                "newline": "",
            }
            with LocalFileSystem().open(str(path.absolute()), "rt", **opening) as file:
                head = list(islice(file, HEAD_ROWS))
                delimiter = _delimiter(head, expected)
                lines = _lines(chain(head, file), delimiter, path)
                columns = columns_below_header(lines, expected, training_notes)
    except UnicodeDecodeError:
        raise InputError(f"The encoding of {path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except (*_DAMAGE, *_BAD_COMPRESSION) as error:
        raise InputError(f"Cannot read {path} as a {suffix} file: {error}") from None
    converted = set(columns if numeric is None else names_found(columns, numeric))
    for name in converted.difference(names_found(columns, verbatim)):
        start = columns[name][:100]
        shows_point = (start.str.contains(".", regex=False) & ~start.str.fullmatch(UNCLEAR)).any()
        if shows_point and (numbers := cast(columns[name])) is not None:
            columns[name] = numbers
    table = pd.DataFrame(columns, copy=False)
    table.attrs[SEMICOLONS] = delimiter == ";"
    return table


def _lines(text: Iterable[str], delimiter: str, path: Path) -> Iterator[Line]:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Line {start} of {path} has a quotation mark out of place ({error})."
        ) from None


def _delimiter(head: list[str], expected: Collection[str]) -> str:
    """Choose the one that brings out the expected names, and then gives most rows one width."""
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


def _read_workbook(
    path: Path, expected: Collection[str], training_notes: list[str] | None
) -> dict[str, pd.Series]:
    """Read the first sheet that has the expected names, down to its last filled row."""
    from openpyxl import load_workbook

    def rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs store wrong ones.
        empty = 0
        for values in sheet.iter_rows(values_only=True):
            if all(value is None for value in values):
                empty += 1
                continue
            yield from (["", ""] for _ in range(empty))
            yield ["" if value is None else str(value) for value in values]
            empty = 0

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        best = max(book.worksheets, key=lambda s: _most_names(islice(rows(s), HEAD_ROWS), expected))
        return columns_below_header(enumerate(rows(best), start=1), expected, training_notes)


def _read_parquet(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path)
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    table.columns = [str(name).strip() for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
