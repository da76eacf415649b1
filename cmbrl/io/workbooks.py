"""Read the data sheet of an .xlsx workbook, with its cells as a person sees them.

This takes openpyxl. The faster python-calamine rounds long identifiers to floats, and reports
neither the active sheet nor a number format such as 00000.
"""

import datetime
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from cmbrl.errors import InputError, listing
from cmbrl.io.cells import key_of
from cmbrl.io.layout import HEAD_ROWS, Line

_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z]+[0-9]+:[A-Z]+[0-9]+)")
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|([-0 ()/+])')
_ADVICE = "Hide or delete the other sheets, or save the right one as a file of its own."


@dataclass(frozen=True)
class _Sheet:
    """What the first rows of a sheet show."""

    title: str
    header: set[str]
    rank: tuple[bool, bool, bool]
    """Whether it has rows, a column of numbers or dates, and several columns. Notes have less."""

    @classmethod
    def of(cls, sheet: Any) -> "_Sheet":
        filled = (row for row in sheet.iter_rows(values_only=True) if set(row) - {None})
        rows = list(islice(filled, HEAD_ROWS))
        widths = [len(row) - row.count(None) for row in rows]
        start = next((i for i, width in enumerate(widths) if width > max(widths) / 2), 0)
        header, *body = rows[start:] or [()]
        columns = ([v for v in column if v is not None] for column in zip_longest(*body))
        numbers = any(2 * sum(not _is_word(v) for v in column) > len(column) for column in columns)
        names = {key_of(name) for name in header if name is not None}
        return cls(sheet.title, names, (bool(body), numbers, len(names) > 1))

    def resembles(self, other: "_Sheet") -> bool:
        return 2 * len(self.header & other.header) > min(len(self.header), len(other.header))


def workbook_lines(path: Path, expected: Collection[str], notes: list[str]) -> Iterator[Line]:
    """Yield the rows of the data sheet, down to its last filled one.

    The `expected` columns never choose the sheet, so that every reading gets the same rows.
    """
    reader = ExcelReader(path, read_only=True, data_only=True)
    with closing(reader.archive):
        reader.read()
        book = reader.wb
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible:
            sheet.reset_dimensions()  # Some programs store wrong ones.
        sheets = [_Sheet.of(sheet) for sheet in visible]
        if not sheets:
            raise InputError(f"{path} has no visible sheet.")
        chosen = _choose_sheet(sheets, getattr(book.active, "title", ""), path, notes)
        top = islice(book[chosen.title].iter_rows(values_only=True), HEAD_ROWS)
        seen = {key_of(value) for row in top for value in row}
        for name in expected:
            having = [sheet for sheet in sheets if key_of(name) in sheet.header - seen]
            if having:
                raise InputError(
                    f"The data of {path} seems to be the sheet {chosen.title!r}, but the column "
                    f"{name!r} is in {having[0].title!r}. {_ADVICE}"
                )
        # A workbook that is read row by row does not list its merged cells.
        parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
        merged = _MERGED.findall(reader.archive.read(parts[chosen.title]))
        yield from _lines(book[chosen.title], [range_boundaries(area.decode()) for area in merged])


def _choose_sheet(sheets: list[_Sheet], active: str, path: Path, notes: list[str]) -> _Sheet:
    """Take the only table, or else the one that the workbook opens at.

    Programs leave the first sheet open by default, so that does not tell it from others like it.
    """
    best = max(sheets, key=lambda sheet: sheet.rank)
    tables = [s for s in sheets if s.rank == best.rank or (s.rank[0] and s.resembles(best))]
    chosen = best if len(tables) == 1 else next((s for s in tables if s.title == active), None)
    alike = [s.title for s in tables if chosen and s is not chosen and s.resembles(chosen)]
    if not best.rank[0]:
        return best
    if chosen is None or (alike and chosen is sheets[0]):
        titles = listing(sheet.title for sheet in tables)
        raise InputError(f"The data of {path} could be any of the sheets {titles}. {_ADVICE}")
    if alike:
        others = f"{len(alike)} other{'s' * (len(alike) > 1)} like it"
        notes.append(f"Read the sheet that the workbook opens at, and passed over {others}.")
    return chosen


def _lines(sheet: Any, merged: list[tuple[int, int, int, int]]) -> Iterator[Line]:
    """Copy a merged cell to all its rows. A number, unlike a heading, also fills its columns."""
    waiting = sorted(merged, key=lambda area: area[1], reverse=True)
    covering: list[tuple[range, int, str]] = []
    used, last = set[int](), 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_as_text(cell) for cell in row]
        while waiting and waiting[-1][1] <= number:
            left, _, right, bottom = waiting.pop()
            if left <= len(cells) and cells[left - 1]:
                end = left if isinstance(row[left - 1].value, str) else right
                covering.append((range(left - 1, end), bottom, cells[left - 1]))
        covering = [area for area in covering if area[1] >= number]
        for columns, _, text in covering:
            cells += [""] * (columns.stop - len(cells))
            for column in used.intersection(columns):
                cells[column] = text
        if any(cells):
            used.update(column for column, text in enumerate(cells) if text)
            yield from ((empty, ["", ""]) for empty in range(last + 1, number))
            yield number, cells
            last = number


def _is_word(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def _as_text(cell: Any) -> str:
    """Spell a cell as it is displayed, but never round it."""
    value = cell.value
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value)
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and value % 1 == 0:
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
