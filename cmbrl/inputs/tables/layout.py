"""Find the table among a file's rows: below any title and, in training, above any totals."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice

import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.inputs.names import key_of
from cmbrl.utils import limits

Line = tuple[int, list[str]]
"""A row's line number and cells."""
Body = tuple[Sequence[int], list[pa.ChunkedArray]]
"""The line numbers of a table's rows, and its columns."""

HEAD_ROWS = 50
CHUNK_CELLS = 200_000
TOTALS = re.compile(r"((grand |sub)?totals?|sum|mean|average|median)\W*(\(.*\))?\W*")
MAX_TOTALS = 5


def names_found(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    keys = set(map(key_of, wanted))
    return [name for name in names if key_of(name) in keys]


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def columns_below_header(
    lines: Iterable[Line],
    expected: Collection[str],
    verbatim: Collection[str],
    training_notes: list[str] | None,
    read_at_once: Callable[[Line], Body | None] = lambda header: None,
) -> dict[str, pd.Series]:
    """Read columns of text, indexed by line number. `read_table` explains the arguments.

    `read_at_once` may give the rows below a header by a faster way, if none is to be passed over.
    """
    lines = dropwhile(lambda line: not _filled(line[1]), lines)
    head = list(islice(lines, HEAD_ROWS))
    widest = max((len(_filled(cells)) for _, cells in head), default=0)
    candidates = [i for i, (_, cells) in enumerate(head) if len(_filled(cells)) > widest / 2]
    if not candidates:
        raise InputError("The table is empty.")

    def merit(i: int) -> tuple[int, int]:
        """Of a header in two rows, the one that names every column is taken."""
        cells = _filled(head[i][1])
        found = len(set(names_found(cells, expected)))
        return found, len(set(cells)) if found else 0

    at = max(candidates, key=merit)
    header = head[at][1]
    limits.refuse_above(limits.COLUMNS, len(header), "columns", "Keep the ones that matter.")

    below = chain(head[at + 1 :], lines)
    numbers, columns = read_at_once(head[at]) or _read_by_row(below, header, training_notes)
    if not numbers:
        raise InputError(f"The table has no rows below its header on line {head[at][0]}.")
    index = pd.Index(numbers, name="line")
    table = {}
    for name, cells in zip(_unique(header, [*expected, *verbatim]), columns, strict=True):
        table[name] = pd.Series(cells, index, dtype="str", name=name)
    # Spreadsheets pad a table with columns that have neither a name nor a value.
    unnamed = [name for name, cell in zip(table, header, strict=True) if not cell.strip()]
    for name in unnamed:
        if not table[name].str.strip().any():
            del table[name]
    return table if training_notes is None else _without_totals(table, training_notes)


def _read_by_row(lines: Iterator[Line], header: list[str], notes: list[str] | None) -> Body:
    body = _rows(dropwhile(lambda line: line[1] == header, lines), len(header))
    if notes is not None:
        body = _data_rows(body, header, notes)
    numbers: list[int] = []
    chunks: list[list[pa.Array]] = []
    while chunk := list(islice(body, max(CHUNK_CELLS // len(header), 100))):
        numbers += (number for number, _ in chunk)
        columns = zip(*(cells for _, cells in chunk), strict=True)
        chunks.append([pa.array(column, pa.large_string()) for column in columns])
    return numbers, [pa.chunked_array(parts) for parts in zip(*chunks, strict=True)]


def _rows(lines: Iterator[Line], width: int) -> Iterator[Line]:
    """Make each line as wide as the header. Only a blank line, without separators, is no row."""
    for number, cells in lines:
        if len(cells) < min(width, 2) and not _filled(cells):
            continue
        if len(cells) > width and _filled(cells[width:]):
            raise InputError(
                f"Line {number} has {len(cells)} cells, and the header {width}. "
                "Put quotation marks around a value that holds the separator."
            )
        yield number, cells if len(cells) == width else (cells + [""] * width)[:width]


def _data_rows(rows: Iterator[Line], header: list[str], notes: list[str]) -> Iterator[Line]:
    """Pass over empty rows, repeats of the header, and footnotes below a gap at the end."""
    previous = None
    footnotes: list[Line] = []
    for number, cells in rows:
        if cells == header or not any(map(str.strip, cells)):
            continue
        set_apart = footnotes or (previous is not None and number > previous + 1)
        if set_apart and len(header) > 2 and len(_filled(cells)) == 1:
            footnotes.append((number, cells))
            continue
        yield from footnotes  # More data follows, so they were rows after all.
        footnotes.clear()
        previous = number
        yield number, cells
    if footnotes:
        notes.append(f"Passed over the footnotes from line {footnotes[0][0]} on.")


def _without_totals(table: dict[str, pd.Series], notes: list[str]) -> dict[str, pd.Series]:
    """Drop last rows that start with a word such as Total, unless that is one of its categories."""
    index = next(iter(table.values())).index
    end = len(index)
    while end > max(len(index) - MAX_TOTALS, 1):
        cells = next(column for column in table.values() if column.iloc[end - 1].strip())
        word = key_of(cells.iloc[end - 1])
        if (
            not TOTALS.fullmatch(word)
            or (cells.iloc[: end - 1].str.strip().str.lower() == word).any()
        ):
            break
        end -= 1
    notes += [f"Passed over line {number}, which is a row of totals." for number in index[end:]]
    return {name: column.iloc[:end] for name, column in table.items()}


def _unique(header: list[str], expected: Collection[str]) -> list[str]:
    """Blank and repeated names are numbered, as pandas would."""
    names = [" ".join(cell.split()) or f"Unnamed: {i}" for i, cell in enumerate(header)]
    taken, seen = set(names), Counter[str]()
    for position, name in enumerate(list(names)):
        if seen[name] and f"{name}.1" not in expected and names_found([name], expected):
            raise InputError(f"Two columns are named {name!r}. Rename or delete one.")
        while seen[name] and names[position] in taken:
            names[position] = f"{name}.{seen[name]}"
            seen[name] += names[position] in taken
        taken.add(names[position])
        seen[name] += 1
    return names
