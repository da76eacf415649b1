"""Read a CSV, xlsx or Parquet file into a data frame with its cells as written, and write CSV."""

import bz2
import csv
import gzip
import io
import lzma
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.io.cells import NUMBER
from cmbrl.io.layout import HEAD_ROWS, Line, find_table, matching_names
from cmbrl.io.numbers import SEMICOLONS, as_plain_decimals
from cmbrl.storage.files import staged_folder
from cmbrl.utils import limits

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq")
DELIMITERS = "\t;|,"
"""The comma comes last, since a file with any of the others may hold decimal commas."""
_DAMAGED_FILE = (
    OSError,
    EOFError,
    LookupError,
    ParseError,
    pa.ArrowException,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
_FORMULA = re.compile(rf"(?!{NUMBER}$)(?:[\t\r]|\s*[=+\-@].)", re.DOTALL)


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files, and not one table. Unpack it.")
        return archive.open(names[0])


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def is_table(path: Path) -> bool:
    """Whether this is a file with the name of a table, such as t.xlsx or t.csv.gz."""
    if path.suffix.lower() in _OPENERS:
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
    """Read a table, indexed by its line numbers. The `expected` names tell its header from a title.

    The columns are text. To save memory, one of plain decimal numbers becomes floats if it is among
    the `numeric` ones, by default all but the `verbatim` ones. With `training_notes`, empty rows,
    totals and footnotes are ignored, and noted there. Without, every row is kept.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        read = _read_workbook if suffix == ".xlsx" else _read_csv
        table = read(path, expected, verbatim, training_notes)
    except UnicodeDecodeError:
        raise InputError(f"The encoding of {path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except _DAMAGED_FILE as error:
        raise InputError(f"Cannot read {path} as a {suffix} file: {error}") from None
    converted = set(table if numeric is None else matching_names(table, numeric))
    for name in converted.difference(matching_names(table, verbatim)):
        table[name] = as_plain_decimals(table[name])
    return table


def _read_csv(
    path: Path, expected: Collection[str], verbatim: Collection[str], notes: list[str] | None
) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    stream = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as file:
        head = list(islice(file, HEAD_ROWS))
        delimiter = _choose_delimiter(head, expected)
        lines = _csv_lines(chain(head, file), delimiter, _is_padded(head, delimiter), path)
        table = find_table(lines, expected, verbatim, notes)
    table.attrs[SEMICOLONS] = delimiter == ";"
    return table


def _choose_delimiter(head: list[str], expected: Collection[str]) -> str:
    """Choose the delimiter that finds most expected names, and then gives most rows one width."""

    def score(delimiter: str) -> tuple[int, int]:
        starts = (line[: limits.CELL_CHARACTERS] for line in head)
        rows = [next(csv.reader([start], delimiter=delimiter), []) for start in starts]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        names = max((len(matching_names(row, expected)) for row in rows), default=0)
        return names, max(widths.values(), default=0)

    return max(DELIMITERS, key=score)


def _is_padded(head: list[str], delimiter: str) -> bool:
    """Whether the spaces after delimiters only align the columns, and are no part of the cells."""
    rows = [line for line in head if delimiter in line]
    before_quote = re.compile(rf'{re.escape(delimiter)} +"[^"]')
    return all(f"{delimiter} " in row for row in rows) or any(map(before_quote.search, rows))


def _csv_lines(text: Iterable[str], delimiter: str, padded: bool, path: Path) -> Iterator[Line]:
    """Parse with the standard library. pandas and Arrow silently accept a stray quotation mark."""
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=padded, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Line {start} of {path} has a quotation mark out of place ({error})."
        ) from None


def _read_workbook(
    path: Path, expected: Collection[str], verbatim: Collection[str], notes: list[str] | None
) -> pd.DataFrame:
    from cmbrl.io.workbooks import workbook_lines  # openpyxl is slow to import.

    about_sheets: list[str] = []
    lines = workbook_lines(path, [*expected, *verbatim], about_sheets)
    table = find_table(lines, expected, verbatim, notes)
    for note in about_sheets:
        if notes is None:
            warnings.warn(note, stacklevel=2)
        else:
            notes.append(note)
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet  # Slow to import.

    # In nanoseconds, Spark's year 9999 would overflow. As floats, integers would lose digits.
    with parquet.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        stored = file.read()
    if repeated := [name for name, count in Counter(stored.column_names).items() if count > 1]:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename or delete one.")
    table = stored.to_pandas(integer_object_nulls=True)
    if named := [name for name in table.index.names if name is not None and name not in table]:
        table = table.reset_index(named)
    table.columns = [str(name).strip() for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def as_csv(table: pd.DataFrame) -> bytes:
    """Format a table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def escaped(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    safe = table.rename(columns=escaped)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = pd.Series([escaped(value) for value in safe[name]], safe.index, dtype=object)
    return str(safe.to_csv(index=False)).encode()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `as_csv`'s bytes, so that an interruption leaves no partial file."""
    with staged_folder(path.parent) as new:
        (new / path.name).write_bytes(as_csv(table))
