"""Find the table among a file's rows: below any title, and without blank rows or footnotes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

import pandas as pd
import pyarrow as pa

from cmbrl import limits
from cmbrl.errors import InputError
from cmbrl.tables.cells import key_of

Line = tuple[int, list[str]]
"""A row's line number and cells."""

HEAD_ROWS = 50
CHUNK_CELLS = 200_000
TOTALS = {"total", "totals", "grand total", "subtotal", "sum"}


def names_found(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    keys = set(map(key_of, wanted))
    return [name for name in names if key_of(name) in keys]


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def columns_below_header(lines: Iterable[Line], expected: Collection[str]) -> dict[str, pd.Series]:
    """Columns of text, indexed by line number."""
    filled = (line for line in lines if any(map(str.strip, line[1])))
    head = list(islice(filled, HEAD_ROWS))
    widest = max((len(_filled(cells)) for _, cells in head), default=0)
    candidates = [i for i, (_, cells) in enumerate(head) if len(_filled(cells)) > widest / 2]
    if not candidates:
        raise InputError("The table is empty.")
    at = max(candidates, key=lambda i: len(set(names_found(_filled(head[i][1]), expected))))
    header = head[at][1]
    limits.refuse_above(limits.COLUMNS, len(header), "columns", "Keep the ones that matter.")

    numbers: list[int] = []
    chunks: list[list[pa.Array]] = []
    body = _body(chain(head[at + 1 :], filled), header)
    while chunk := list(islice(body, max(CHUNK_CELLS // len(header), 100))):
        numbers += (number for number, _ in chunk)
        columns = zip(*(cells for _, cells in chunk), strict=True)
        chunks.append([pa.array(column, pa.large_string()) for column in columns])
    if not numbers:
        raise InputError(f"The table has no rows below its header on line {head[at][0]}.")
    index = pd.Index(numbers, name="line")
    table = {}
    for name, parts in zip(_unique(header, expected), zip(*chunks, strict=True), strict=True):
        table[name] = pd.Series(pa.chunked_array(parts), index, dtype="str", name=name)
    # Spreadsheets pad a table with columns that have neither a name nor a value.
    unnamed = [name for name, cell in zip(table, header, strict=True) if not cell.strip()]
    for name in unnamed:
        if not table[name].str.strip().any():
            del table[name]
    return table


def _body(lines: Iterator[Line], header: list[str]) -> Iterator[Line]:
    """The rows of data, each as wide as the header."""
    width, previous = len(header), None
    footnotes: list[Line] = []
    for number, cells in lines:
        if cells == header:
            continue
        if len(cells) > width and _filled(cells[width:]):
            raise InputError(
                f"Line {number} has {len(cells)} cells, and the header {width}. "
                "Put quotation marks around a value that holds the separator."
            )
        line = number, cells if len(cells) == width else (cells + [""] * width)[:width]
        set_apart = footnotes or (previous is not None and number > previous[0] + 1)
        if set_apart and width > 2 and len(_filled(cells)) == 1:
            footnotes.append(line)
            continue
        yield from footnotes  # More data follows, so they were rows after all.
        footnotes.clear()
        yield (previous := line)
    if previous and key_of(_filled(previous[1])[0]).rstrip(":") in TOTALS:
        raise InputError(f"Line {previous[0]} is a row of totals, not of data. Delete it.")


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
