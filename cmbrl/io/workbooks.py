"""Read the data sheet of an .xlsx workbook, with its cells as a person sees them.

This takes openpyxl. The faster python-calamine rounds long identifiers to floats, and reports
neither the active sheet nor a number format such as 00000.
"""

import datetime
import re
import warnings
from collections.abc import Collection
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from cmbrl.errors import InputError, listing
from cmbrl.io.cells import HEAD_ROWS, key_of

_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z]+[0-9]+:[A-Z]+[0-9]+)")
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|([-0 ()/+])')
_ADVICE = "Hide or delete the other sheets, or save the right one as a file of its own."


class _Preview:
    """What the first rows of a sheet show.

    Its `rank` says whether it has rows, a column of numbers or dates, and several columns. A sheet
    of notes has less.
    """

    def __init__(self, sheet: Any) -> None:
        sheet.reset_dimensions()  # Some programs store wrong ones.
        filled = (row for row in sheet.iter_rows(values_only=True) if set(row) - {None})
        rows = list(islice(filled, HEAD_ROWS))
        widths = [len(row) - row.count(None) for row in rows]
        start = next((i for i, width in enumerate(widths) if width > max(widths) / 2), 0)
        header, *body = rows[start:] or [()]
        columns = ([v for v in column if v is not None] for column in zip_longest(*body))
        numbers = any(2 * sum(map(_is_word, column)) < len(column) for column in columns)
        self.title = sheet.title
        self.cells = {key_of(value) for row in rows for value in row}
        self.header = {key_of(name) for name in header if name is not None}
        self.rank = bool(body), numbers, len(self.header) > 1

    def resembles(self, other: "_Preview") -> bool:
        return 2 * len(self.header & other.header) > min(len(self.header), len(other.header))


def read_sheet(path: Path, expected: Collection[str], notes: list[str] | None) -> list[list[str]]:
    """Read the rows of the data sheet, down to its last filled one.

    The `expected` columns never choose the sheet, so that every reading gets the same rows.
    """
    reader = ExcelReader(path, read_only=True, data_only=True)
    with closing(reader.archive):
        reader.read()
        book = reader.wb
        sheets = [_Preview(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if not any(sheet.header for sheet in sheets):
            raise InputError(f"{path} has no visible sheet that is not empty.")
        chosen = _choose_sheet(sheets, getattr(book.active, "title", ""), path, notes)
        for name in expected:
            if having := [s.title for s in sheets if key_of(name) in s.header - chosen.cells]:
                raise InputError(
                    f"The data of {path} seems to be the sheet {chosen.title!r}, but the column "
                    f"{name!r} is in {having[0]!r}. {_ADVICE}"
                )
        # A workbook that is read row by row does not list its merged cells.
        parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
        return _rows(book[chosen.title], _MERGED.findall(reader.archive.read(parts[chosen.title])))


def _choose_sheet(
    sheets: list[_Preview], active: str, path: Path, notes: list[str] | None
) -> _Preview:
    """Take the only table, or else the one that the workbook opens at.

    Programs leave the first sheet open by default, so that does not tell it from others like it.
    """
    best = max(sheets, key=lambda sheet: sheet.rank)
    tables = [s for s in sheets if s.rank[0] and (s.rank == best.rank or s.resembles(best))]
    if len(tables) < 2:
        return best
    chosen = next((sheet for sheet in tables if sheet.title == active), None)
    alike = sum(sheet.resembles(chosen) for sheet in tables if chosen and sheet is not chosen)
    if chosen is None or (alike and chosen is sheets[0]):
        titles = listing(sheet.title for sheet in tables)
        raise InputError(f"The data of {path} could be any of the sheets {titles}. {_ADVICE}")
    if alike:
        report = warnings.warn if notes is None else notes.append
        report(f"Read the sheet that the workbook opens at, and passed over {alike} more like it.")
    return chosen


def _rows(sheet: Any, merged: list[bytes]) -> list[list[str]]:
    """Copy a merged cell to all its rows. A number, unlike a heading, also fills its columns."""
    cells = (cell for row in sheet.iter_rows() for cell in row if cell.value not in (None, ""))
    texts = {(cell.row - 1, cell.column - 1): _as_text(cell) for cell in cells}
    places = np.array(list(texts), dtype=int).reshape(-1, 2)
    grid = np.full(places.max(0, initial=-1) + 1, "", dtype=object)
    grid[tuple(places.T)] = list(texts.values())
    unused = (grid == "").all(0)
    for left, top, right, bottom in map(range_boundaries, map(bytes.decode, merged)):
        if text := texts.get((top - 1, left - 1)):
            grid[top - 1 : bottom, left - 1 : left if _is_word(text) else right] = text
    grid[:, unused] = ""
    return grid.tolist()


def _is_word(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def _as_text(cell: Any) -> str:
    """Spell a cell as it is displayed, but never round it."""
    value = cell.value
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float) and value % 1 == 0:
        return _zero_padded(int(value), cell.number_format)
    return str(value)


def _zero_padded(value: int, number_format: str) -> str:
    """Apply a number format of zeros and fixed text.

    >>> _zero_padded(7, '"P"000'), _zero_padded(12345678, "000-00-0000")
    ('P007', '012-34-5678')
    """
    if "00" not in number_format or value < 0 or _FORMAT_PART.sub("", number_format):
        return str(value)
    parts = _FORMAT_PART.findall(number_format)
    places = sum(bare == "0" for _, _, bare in parts)
    digits = str(value).zfill(places)
    spare = len(digits) - places + 1
    pieces = iter([digits[:spare], *digits[spare:]])
    return "".join(next(pieces, "") if part[2] == "0" else "".join(part) for part in parts)
