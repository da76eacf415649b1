"""Find the table among a file's lines: below any title and, in training, above any totals."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, dropwhile, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cmbrl.errors import InputError
from cmbrl.io.cells import key_of
from cmbrl.utils import limits

Line = tuple[int, list[str]]
"""A row's line number and cells."""

HEAD_ROWS = 50
"""The header is looked for in this many rows."""
CHUNK_CELLS = 200_000
TOTALS = re.compile(r"((grand |sub)?totals?|sum|mean|average|median)\W*(\(.*\))?\W*")
MAX_TOTALS = 5


def matching_names(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """List the names that are among the wanted ones, in any letter case or spacing."""
    keys = set(map(key_of, wanted))
    return [name for name in names if key_of(name) in keys]


def find_table(
    lines: Iterable[Line],
    expected: Collection[str],
    verbatim: Collection[str],
    training_notes: list[str] | None,
) -> pd.DataFrame:
    """Read columns of text, indexed by line number. `read_table` explains the arguments."""
    lines = dropwhile(lambda line: not filled(line[1]), lines)
    head = list(islice(lines, HEAD_ROWS))
    if not head:
        raise InputError("The table is empty.")
    position = find_header([cells for _, cells in head], expected)
    header_line, header = head[position]
    limits.refuse_above(limits.COLUMNS, len(header), "columns", "Keep the ones that matter.")
    names = _unique_names(header, [*expected, *verbatim])

    below = dropwhile(lambda line: line[1] == header, chain(head[position + 1 :], lines))
    rows = _of_equal_width(below, len(header))
    if training_notes is not None:
        rows = _data_rows(rows, header, training_notes)
    table = _as_frame(rows, names)
    if table.empty:
        raise InputError(f"The table has no rows below its header on line {header_line}.")
    # Spreadsheets pad a table with columns that have neither a name nor a value.
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell.strip()]
    table = table.drop(columns=[name for name in unnamed if not table[name].str.strip().any()])
    return table if training_notes is None else _without_totals(table, training_notes)


def filled(cells: list[str]) -> list[str]:
    """List the cells that are not blank, stripped."""
    return [cell.strip() for cell in cells if cell.strip()]


def find_header(rows: list[list[str]], expected: Collection[str] = ()) -> int:
    """Find the first wide row that has most of the expected names. A title fills few cells.

    If a header has two rows, the one that gives each column a name of its own is taken.
    """
    rows = [filled(cells) for cells in rows]
    widest = max(map(len, rows))

    def score(position: int) -> tuple[int, int]:
        found = len(set(matching_names(rows[position], expected)))
        return found, len(set(rows[position])) if found else 0

    return max((i for i, cells in enumerate(rows) if len(cells) > widest / 2), key=score)


def _unique_names(header: list[str], expected: Collection[str]) -> list[str]:
    """Number blank and repeated names as pandas does, but refuse a repeat of an expected name."""
    given = [" ".join(cell.split()) or f"Unnamed: {i}" for i, cell in enumerate(header)]
    taken = set(given)
    repeats: dict[str, int] = {}
    names = []
    for name in given:
        unique = name
        if name in repeats and f"{name}.1" not in expected and matching_names([name], expected):
            raise InputError(f"Two columns are named {name!r}. Rename or delete one.")
        while name in repeats and unique in taken:
            repeats[name] += 1
            unique = f"{name}.{repeats[name]}"
        repeats.setdefault(name, 0)
        taken.add(unique)
        names.append(unique)
    return names


def _of_equal_width(lines: Iterator[Line], width: int) -> Iterator[Line]:
    """Make each line as wide as the header. A blank line without delimiters is dropped."""
    for number, cells in lines:
        if len(cells) == width:
            yield number, cells
        elif filled(cells[width:]):
            raise InputError(
                f"Line {number} has {len(cells)} cells, and the header {width}. "
                "Put quotation marks around a value that holds the separator."
            )
        elif len(cells) > 1 or filled(cells):
            yield number, (cells + [""] * width)[:width]


def _data_rows(rows: Iterator[Line], header: list[str], notes: list[str]) -> Iterator[Line]:
    """Drop empty rows, repeats of the header, and single cells below a gap at the end."""
    previous = None
    footnotes: list[Line] = []
    for number, cells in rows:
        if cells == header or not any(map(str.strip, cells)):
            continue
        below_gap = footnotes or (previous is not None and number > previous + 1)
        if below_gap and len(header) > 2 and len(filled(cells)) == 1:
            footnotes.append((number, cells))
            continue
        yield from footnotes  # More data follows, so they were rows after all.
        footnotes.clear()
        previous = number
        yield number, cells
    if footnotes:
        notes.append(f"Ignored the footnotes from line {footnotes[0][0]} on.")


def _as_frame(rows: Iterator[Line], names: list[str]) -> pd.DataFrame:
    """Collect rows into columns of Arrow strings, a chunk at a time.

    Each row goes to Arrow as one string with NULs between its cells. That is twice as fast as
    converting the cells one by one.
    """
    width = len(names)
    joined = ((number, "\0".join(cells)) for number, cells in rows)
    numbers: list[int] = []
    columns: dict[str, list[pa.Array]] = {name: [] for name in names}
    while chunk := dict(islice(joined, max(CHUNK_CELLS // width, 100))):
        cells = pc.split_pattern(pa.array(chunk.values(), pa.large_string()), "\0").flatten()
        if len(cells) != len(chunk) * width:
            raise InputError("The table is not UTF-8 text: it holds NUL. Save it as 'CSV UTF-8'.")
        numbers.extend(chunk)
        for position, parts in enumerate(columns.values()):
            parts.append(cells.take(np.arange(position, len(cells), width)))
    table = pa.table(
        {n: pa.chunked_array(parts, pa.large_string()) for n, parts in columns.items()}
    )
    return table.to_pandas().set_axis(pd.Index(numbers, name="line"))


def _without_totals(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop the last rows that start with a word such as Total, unless a row above has it too."""
    end = len(table)
    while end > max(len(table) - MAX_TOTALS, 1):
        cells = next(column for _, column in table.items() if column.iloc[end - 1].strip())
        word = key_of(cells.iloc[end - 1])
        if not TOTALS.fullmatch(word):
            break
        if (cells.iloc[: end - 1].str.strip().str.lower() == word).any():
            break
        end -= 1
    notes.extend(
        f"Ignored line {number}, which is a row of totals." for number in table.index[end:]
    )
    return table.iloc[:end]
