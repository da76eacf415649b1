"""Read a CSV, xlsx or Parquet file into a data frame with its cells as written, and write CSV."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmbrl.errors import InputError
from cmbrl.io.cells import HEAD_ROWS, NUMBER, key_of
from cmbrl.io.numbers import SEMICOLONS, as_plain_decimals
from cmbrl.storage.files import staged_folder
from cmbrl.utils import limits

Lines = dict[int, str]
"""A file's rows by their line numbers. Each is one string, with NUL between its cells."""

NUL = "\0"
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq")
DELIMITERS = "\t;|,"
"""The comma comes last, since a file with any of the others may hold decimal commas."""
CHUNK_CELLS = 500_000
MAX_TOTALS = 5
_TOTALS = re.compile(r"((grand |sub)?totals?|sum|mean|average|median)\W*(\(.*\))?\W*")
_FILLED = re.compile(r"[^\0\s]")
_FORMULA = re.compile(rf"(?!{NUMBER}$)(?:[\t\r]|\s*[=+\-@].)", re.DOTALL)
_BAD_ARCHIVE = (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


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
    suffix, named, delimiter = path.suffix.lower(), [*expected, *verbatim], None
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix == ".xlsx":
            from cmbrl.io.workbooks import read_sheet  # openpyxl is slow to import.

            lines = dict(enumerate(map(NUL.join, read_sheet(path, named, training_notes)), 1))
        else:
            lines, delimiter = _read_csv(path, expected)
    except UnicodeError:
        raise InputError(f"The encoding of {path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except (OSError, LookupError, ParseError, pa.ArrowException, *_BAD_ARCHIVE) as error:
        raise InputError(f"Cannot read {path} as a {suffix} file: {error}") from None
    table = _table_below(_find_header(lines, expected), lines, named, training_notes)
    converted = set(table if numeric is None else _matching(table, numeric))
    for name in converted.difference(_matching(table, verbatim)):
        table[name] = as_plain_decimals(table[name])
    table.attrs[SEMICOLONS] = delimiter == ";"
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


def _read_csv(path: Path, expected: Collection[str]) -> tuple[Lines, str]:
    """Read the lines that are not blank, and give their delimiter too.

    The standard library parses the quoted cells, since pandas and Arrow accept a stray quotation
    mark silently. It is several times slower than Arrow, which splits all other lines later.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    stream = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as file:
        head = list(islice(file, HEAD_ROWS))
        delimiter, padded = _dialect(head, expected)
        numbered = enumerate(map(_without_nul, chain(head, file)), start=1)
        lines = {}
        for number, line in numbered:
            if line.isspace() and delimiter not in line:
                continue
            if '"' not in line and not padded:
                lines[number] = line.rstrip("\r\n").replace(delimiter, NUL)
                continue
            onward = chain([line], (later for _, later in numbered))  # A cell may span lines.
            reader = csv.reader(onward, delimiter=delimiter, skipinitialspace=padded, strict=True)
            try:
                lines[number] = NUL.join(next(reader))
            except csv.Error as error:
                message = f"Line {number} of {path} has a quotation mark out of place ({error})."
                raise InputError(message) from None
    return lines, delimiter


def _without_nul(line: str) -> str:
    if NUL in line:
        raise InputError("The table is not UTF-8 text: it holds NUL. Save it as 'CSV UTF-8'.")
    return line


def _dialect(head: list[str], expected: Collection[str]) -> tuple[str, bool]:
    """Choose the delimiter that finds most expected names, and then gives most rows one width.

    Also say whether the spaces after it only align the columns, and are no part of the cells.
    """

    def score(delimiter: str) -> tuple[int, int]:
        starts = (line[: limits.CELL_CHARACTERS] for line in head)
        rows = [next(csv.reader([start], delimiter=delimiter), []) for start in starts]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        names = max((len(_matching(row, expected)) for row in rows), default=0)
        return names, max(widths.values(), default=0)

    delimiter = max(DELIMITERS, key=score)
    before_quote = any(re.search(f'[{delimiter}] +"[^"]', line) for line in head)
    in_every_row = all(f"{delimiter} " in line for line in head if delimiter in line)
    return delimiter, before_quote or in_every_row


def _matching(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """List the names that are among the wanted ones, in any letter case or spacing."""
    keys = set(map(key_of, wanted))
    return [name for name in names if key_of(name) in keys]


def _filled_cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split(NUL) if cell.strip()]


def _find_header(lines: Lines, expected: Collection[str]) -> int:
    """Find the first wide row that has most of the expected names. A title fills few cells.

    If a header has two rows, the one that gives each column a name of its own is taken.
    """
    filled = (number for number, line in lines.items() if _FILLED.search(line))
    head = {number: _filled_cells(lines[number]) for number in islice(filled, HEAD_ROWS)}
    if not head:
        raise InputError("The table is empty.")
    widest = max(map(len, head.values()))

    def score(number: int) -> tuple[int, int]:
        found = len(set(_matching(head[number], expected)))
        return found, len(set(head[number])) if found else 0

    return max((number for number, cells in head.items() if len(cells) > widest / 2), key=score)


def _table_below(top: int, lines: Lines, named: list[str], notes: list[str] | None) -> pd.DataFrame:
    """Make columns of text from the rows below the header, which is on the line `top`."""
    header = lines[top].split(NUL)
    limits.refuse_above(limits.COLUMNS, len(header), "columns", "Keep the ones that matter.")
    names = _unique_names(header, named)
    rows = list(dropwhile(lambda number: number <= top or lines[number] == lines[top], lines))
    if notes is not None:
        rows = [n for n in rows if lines[n] != lines[top] and _FILLED.search(lines[n])]
        rows = _without_footnotes(rows, lines, notes) if len(header) > 2 else rows
    if not rows:
        raise InputError(f"The table has no rows below its header on line {top}.")

    width, chunks = len(header), []
    for part in np.array_split(rows, len(rows) // max(CHUNK_CELLS // width, 100) + 1):
        text = [_of_width(lines.pop(number), number, width) for number in part.tolist()]
        cells = pc.split_pattern(pa.array(text, pa.large_string()), NUL).flatten()
        columns = [cells.take(np.arange(i, len(cells), width)) for i in range(width)]
        chunks.append(pa.table(columns, names))
    table = pa.concat_tables(chunks).to_pandas().set_axis(pd.Index(rows, name="line"))
    # Spreadsheets pad a table with columns that have neither a name nor a value.
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell.strip()]
    table = table.drop(columns=[name for name in unnamed if not table[name].str.strip().any()])
    return table if notes is None else _without_totals(table, notes)


def _unique_names(header: list[str], required: Collection[str]) -> list[str]:
    """Number blank and repeated names as pandas does, but refuse a repeat of a required name."""
    names = [" ".join(cell.split()) or f"Unnamed: {i}" for i, cell in enumerate(header)]
    taken, repeats = set(names), Counter[str]()
    for position in np.flatnonzero(pd.Index(names).duplicated()):
        name = names[position]
        if f"{name}.1" not in required and _matching([name], required):
            raise InputError(f"Two columns are named {name!r}. Rename or delete one.")
        while names[position] in taken:
            repeats[name] += 1
            names[position] = f"{name}.{repeats[name]}"
        taken.add(names[position])
    return names


def _of_width(line: str, number: int, width: int) -> str:
    """Add or remove empty cells at the end, so that a line is as wide as the header."""
    if (count := line.count(NUL) + 1) <= width:
        return line + NUL * (width - count)
    *cells, beyond = line.split(NUL, width)
    if _FILLED.search(beyond):
        raise InputError(
            f"Line {number} has {count} cells, and the header {width}. "
            "Put quotation marks around a value that holds the separator."
        )
    return NUL.join(cells)


def _without_footnotes(rows: list[int], lines: Lines, notes: list[str]) -> list[int]:
    """Drop the last rows, if they have one cell each and stand below a gap."""
    single = takewhile(lambda i: len(_filled_cells(lines[rows[i]])) == 1, range(-1, -len(rows), -1))
    if below_gap := [i for i in single if rows[i] > rows[i - 1] + 1]:
        notes.append(f"Ignored the footnotes from line {rows[below_gap[-1]]} on.")
        return rows[: below_gap[-1]]
    return rows


def _without_totals(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop the last rows that start with a word such as Total, unless a row above has it too."""
    for _ in range(min(MAX_TOTALS, len(table) - 1)):
        cells = next(column for _, column in table.items() if column.iloc[-1].strip())
        word = key_of(cells.iloc[-1])
        if not _TOTALS.fullmatch(word) or cells.iloc[:-1].str.strip().str.lower().eq(word).any():
            break
        notes.append(f"Ignored line {table.index[-1]}, which is a row of totals.")
        table = table.iloc[:-1]
    return table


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
