"""Read the data sheet of an .xlsx workbook, with its cells as a person sees them.

python-calamine reads the cells. It reports neither the active sheet nor number formats, so those
come from openpyxl.
"""

import re
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from cmbrl.errors import InputError, listing
from cmbrl.io.cells import key_of
from cmbrl.io.layout import HEAD_ROWS, Line, filled, find_header

_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|([-0 ()/+])')
_ADVICE = "Hide or delete the other sheets, or save the right one as a file of its own."


class _Sheet:
    """A sheet, and what its first rows say about it."""

    def __init__(self, cells: CalamineSheet) -> None:
        self.cells = cells
        self.name = cells.name
        head = [row for row in cells.to_python(nrows=HEAD_ROWS) if any(v != "" for v in row)]
        text = [list(map(_as_text, row)) for row in head]
        start = find_header(text) if any(map(filled, text)) else len(text)
        body = head[start + 1 :]
        self.top_keys = set(map(key_of, chain(*text)))
        self.header = set(map(key_of, filled(text[start]))) if body else set()
        has_numbers = any(map(_is_mostly_numbers, zip(*body, strict=True)))
        self.rank = (bool(body), has_numbers, len(self.header) > 1)
        """A table of data ranks above a sheet of notes or a codebook."""

    def resembles(self, other: "_Sheet") -> bool:
        return 2 * len(self.header & other.header) > min(len(self.header), len(other.header))


def workbook_lines(path: Path, expected: Collection[str]) -> tuple[list[Line], str]:
    """Read the rows of the data sheet. Also returns a note for the user, which may be empty.

    The `expected` columns never choose the sheet, so that every reading gets the same rows.
    """
    from openpyxl import load_workbook  # Slow to import.

    with CalamineWorkbook.from_path(path) as book:
        wanted = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [s.name for s in book.sheets_metadata if (s.typ, s.visible) == wanted]
        sheets = [_Sheet(book.get_sheet_by_name(name, load_merged_cells=True)) for name in names]
    if not sheets:
        raise InputError(f"{path} has no visible sheet.")
    with closing(load_workbook(path, read_only=True, data_only=True)) as styled:
        sheet, note = _choose_sheet(sheets, getattr(styled.active, "title", ""), path)
        for name in expected:
            if having := [s.name for s in sheets if key_of(name) in s.header - sheet.top_keys]:
                raise InputError(
                    f"The data of {path} seems to be the sheet {sheet.name!r}, but the column "
                    f"{name!r} is in {having[0]!r}. {_ADVICE}"
                )
        values = sheet.cells.to_python(skip_empty_area=False, preserve_errors=True)
        rows = [list(map(_as_text, row)) for row in values]
        if rows:
            _apply_zero_padding(rows, styled[sheet.name])
    _fill_merged_cells(rows, values, sheet.cells)
    while rows and not any(rows[-1]):
        rows.pop()
    return list(enumerate(rows, start=1)), note


def _choose_sheet(sheets: list[_Sheet], active: str, path: Path) -> tuple[_Sheet, str]:
    """Take the only table, or else the active one.

    The first sheet is active by default, so that does not single it out among similar ones.
    """
    best = max(sheets, key=lambda sheet: sheet.rank)
    tables = [sheet for sheet in sheets if sheet.rank == best.rank or sheet.resembles(best)]
    if len(tables) == 1 or not best.header:
        return best, ""
    for chosen in (sheet for sheet in tables if sheet.name == active):
        similar = sum(sheet is not chosen and sheet.resembles(chosen) for sheet in tables)
        if not similar:
            return chosen, ""
        if chosen is not sheets[0]:
            return chosen, f"Read the sheet that the workbook opens at, of {similar + 1} like it."
    names = listing(sheet.name for sheet in tables)
    raise InputError(f"The data of {path} could be any of the sheets {names}. {_ADVICE}")


def _is_mostly_numbers(column: tuple[object, ...]) -> bool:
    """Whether most filled cells are numbers, dates, or text without letters."""
    values = [value for value in column if value != ""]
    words = sum(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)
    return words < len(values) / 2


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.value if isinstance(value, CellError) else str(value)


def _fill_merged_cells(
    rows: list[list[str]], values: list[list[Any]], sheet: CalamineSheet
) -> None:
    """Copy a merged cell to all its rows. A number, unlike a heading, also fills its columns."""
    used = [any(column) for column in zip(*rows, strict=True)]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if top >= len(rows) or left >= len(used):
            continue
        last = left if isinstance(values[top][left], str) else min(right, len(used) - 1)
        for row in rows[top : bottom + 1]:
            for column in filter(used.__getitem__, range(left, last + 1)):
                row[column] = rows[top][left]


def _apply_zero_padding(rows: list[list[str]], styled: Any) -> None:
    """Show identifiers as their number format does. Most sheets have none, and are not scanned."""
    styled.reset_dimensions()  # Some programs store wrong ones.
    if not any(map(_is_zero_padded, chain(*styled.iter_rows(max_row=HEAD_ROWS)))):
        return
    for cell in filter(_is_zero_padded, chain.from_iterable(styled.iter_rows())):
        rows[cell.row - 1][cell.column - 1] = _zero_padded(int(cell.value), cell.number_format)


def _is_zero_padded(cell: Any) -> bool:
    is_whole = type(cell.value) in (int, float) and cell.value >= 0 and cell.value % 1 == 0
    return is_whole and "00" in cell.number_format and not _FORMAT_PART.sub("", cell.number_format)


def _zero_padded(value: int, number_format: str) -> str:
    """Apply a number format of zeros and fixed text.

    >>> _zero_padded(7, '"P"000'), _zero_padded(12345678, "000-00-0000")
    ('P007', '012-34-5678')
    """
    parts = _FORMAT_PART.findall(number_format)
    places = sum(bare == "0" for _, _, bare in parts)
    digits = str(value).zfill(places)
    spare = len(digits) - places + 1
    pieces = iter([digits[:spare], *digits[spare:]])
    return "".join(next(pieces, "") if part[2] == "0" else "".join(part) for part in parts)
