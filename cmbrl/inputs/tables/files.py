"""Read a CSV, TSV, xlsx or Parquet file into a data frame, with its cells as they are written."""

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

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from cmbrl.errors import InputError
from cmbrl.inputs.tables.layout import HEAD_ROWS, Body, Line, columns_below_header, names_found
from cmbrl.inputs.tables.numbers import SEMICOLONS, UNCLEAR, cast
from cmbrl.utils import limits

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq")
COMPRESSIONS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": lambda path, _: _only_member(path),
}
DELIMITERS = "\t;|,"
"""The comma comes last, since a file with any of the others may hold decimal commas."""
_DAMAGE = (OSError, EOFError, LookupError, ParseError, pa.ArrowException)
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
            columns = _read_workbook(path, expected, verbatim, training_notes)
        else:
            csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
            stream = COMPRESSIONS.get(suffix, open)(path, "rb")
            with io.TextIOWrapper(stream, "utf-8-sig", newline="") as file:
                head = list(islice(file, HEAD_ROWS))
                delimiter = _delimiter(head, expected)
                padded = _is_padded(head, delimiter)
                lines = _lines(chain(head, file), delimiter, padded, path)
                plain = not padded and suffix not in COMPRESSIONS
                columns = columns_below_header(
                    lines,
                    expected,
                    verbatim,
                    training_notes,
                    lambda header: _read_regular(path, delimiter, header) if plain else None,
                )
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


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files, and not one table. Unpack it.")
        return archive.open(names[0])


def _is_padded(head: list[str], delimiter: str) -> bool:
    """Whether spaces after the separators are layout. Otherwise they belong to their cells."""
    rows = [line for line in head if delimiter in line]
    before_quote = re.compile(rf'{re.escape(delimiter)} +"[^"]')
    return all(f"{delimiter} " in row for row in rows) or any(map(before_quote.search, rows))


def _lines(text: Iterable[str], delimiter: str, padded: bool, path: Path) -> Iterator[Line]:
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


def _read_regular(path: Path, delimiter: str, header: Line) -> Body | None:
    """Read with Arrow, several times faster, if each line is one whole row of data.

    Arrow forgives a stray quotation mark, so those are dealt with here.
    """
    line, names = header
    keys = [str(position) for position in range(len(names))]
    try:
        with pa.OSFile(str(path)) as file:
            columns = arrow_csv.read_csv(
                file,
                arrow_csv.ReadOptions(skip_rows=line - 1, column_names=keys, block_size=2**23),
                arrow_csv.ParseOptions(
                    delimiter=delimiter, quote_char=False, ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
            ).columns
    except pa.ArrowInvalid:
        return None
    filled = np.zeros(max(len(columns[0]) - 1, 0), dtype=int)
    for position, name in enumerate(names):
        top, cells = columns[position][0].as_py(), columns[position][1:]
        if pc.any(quoted := pc.starts_with(cells, '"')).as_py():
            if not pc.all(pc.match_substring_regex(cells.filter(quoted), '^"[^"]*"$')).as_py():
                return None
            cells = pc.if_else(quoted, pc.utf8_trim(cells, '"'), cells)
        if top not in (name, f'"{name}"') or (position == 1 and pc.index(cells, name).as_py() >= 0):
            return None
        if filled.min(initial=2) < 2:
            filled += pc.not_equal(pc.utf8_trim_whitespace(cells), "").to_numpy()
        columns[position] = cells
    return None if filled.min(initial=2) < 2 else (range(line + 1, line + 1 + len(filled)), columns)


def _delimiter(head: list[str], expected: Collection[str]) -> str:
    """Choose the one that brings out the expected names, and then gives most rows one width."""
    if any("\0" in line for line in head):
        raise UnicodeDecodeError("utf-8", b"", 0, 1, "UTF-16 or binary")

    def merit(delimiter: str) -> tuple[int, int]:
        pieces = (line[: csv.field_size_limit()] for line in head)
        rows = [next(csv.reader([piece], delimiter=delimiter), []) for piece in pieces]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        names = max((len(names_found(row, expected)) for row in rows), default=0)
        return names, max(widths.values(), default=0)

    return max(DELIMITERS, key=merit)


def _read_workbook(
    path: Path,
    expected: Collection[str],
    verbatim: Collection[str],
    training_notes: list[str] | None,
) -> dict[str, pd.Series]:
    from cmbrl.inputs.tables.workbook import workbook_lines  # openpyxl takes long to import.

    notes = [] if training_notes is None else training_notes
    lines = workbook_lines(path, [*expected, *verbatim], notes)
    columns = columns_below_header(lines, expected, verbatim, training_notes)
    for note in notes if training_notes is None else []:
        warnings.warn(note, stacklevel=2)
    return columns


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    # In nanoseconds, Spark's year 9999 would wrap round. As floats, integers would lose digits.
    with parquet.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        stored = file.read()
    if repeated := [name for name, count in Counter(stored.column_names).items() if count > 1]:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename or delete one.")
    table = stored.to_pandas(integer_object_nulls=True)
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    table.columns = [str(name).strip() for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
