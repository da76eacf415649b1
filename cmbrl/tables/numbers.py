"""Numbers as spreadsheets write them: decimal commas, thousands, percentages and currencies."""

from collections.abc import Collection

import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.tables.cells import as_numbers, filled_text, first_cell

_SPACE = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPING = _SPACE + "'\N{RIGHT SINGLE QUOTATION MARK}"
_CURRENCY = f"[{_SPACE}]*[$€£¥₹][{_SPACE}]*"
_OTHER = {".": ",", ",": "."}
_EITHER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
"""One mark before three digits may part the thousands or the decimals."""


def _written_with(mark: str) -> str:
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_GROUPING}][0-9]{{3}})+)"
    return rf"[+-]?{whole}(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?"


class _Column:
    """A column's cells without what surrounds their digits, and the decimal marks that fit them."""

    def __init__(self, cells: pd.Series) -> None:
        self.cells = cells
        text = filled_text(cells).str.replace("\N{MINUS SIGN}", "-")
        self.percent = text.str.endswith("%")
        text = text.str.replace(f"{_CURRENCY}|[{_SPACE}]*%$", "", regex=True)
        self.bare = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        digits = self.bare.str.contains("^[^eE]*[0-9]")
        self.fits = {mark: digits & self.bare.str.fullmatch(_written_with(mark)) for mark in _OTHER}
        numeric = (self.fits["."] | self.fits[","]).sum() > 0.5 * text.count()
        self.marks = {
            mark
            for mark, other in _OTHER.items()
            if numeric and (self.fits[mark] & ~self.fits[other]).any()
        }

    def respelt(self, marks_of_file: set[str], point_by_default: bool) -> pd.Series:
        """Each number in Python's spelling, and every other cell as it was."""
        if len(self.marks) > 1:
            commas = self.cells[self.fits[","] & ~self.fits["."]]
            raise InputError(
                f"{first_cell(commas)} has a decimal comma, and other cells a decimal point. "
                "Use one of the two."
            )
        marks = self.marks or marks_of_file
        if len(marks) != 1:
            unclear = self.bare.str.fullmatch(_EITHER)
            if point_by_default and "," not in marks:
                unclear &= self.bare.str.contains(",")
            if unclear.any():
                raise InputError(
                    f"{first_cell(self.cells[unclear])} could mean thousands or decimals. "
                    "Save the table without thousands separators, and with commas between columns."
                )
        mark = "," if marks == {","} else "."
        plain = self.bare.str.replace(f"[{_OTHER[mark]}{_GROUPING}]", "", regex=True)
        plain = plain.str.replace(",", ".").where(self.fits[mark])
        if self.percent.any():
            plain = plain.mask(self.percent, (plain.astype(float) / 100).round(14).astype("str"))
        return plain.fillna(self.cells)


def _plainly_numbers(cells: pd.Series) -> pd.Series | None:
    """The fast path, for a full column whose first cells show a decimal point."""
    start = cells[:100]
    if not (start.str.contains(".", regex=False) & ~start.str.fullmatch(_EITHER)).any():
        return None
    try:
        return pd.Series(pa.array(cells).cast(pa.float64()).to_numpy(), cells.index)
    except pa.ArrowInvalid:
        return None


def read_numbers(
    table: dict[str, pd.Series], *, keep_text: Collection[str], point_by_default: bool
) -> None:
    """Respell the numbers in columns of text, in place. A column of nothing else becomes floats.

    Where a column does not show which mark is the decimal one, the rest of the file decides.
    """
    marks: set[str] = set()
    undecided = []

    def settle(name: str, column: _Column) -> None:
        text = column.respelt(marks, point_by_default)
        numbers, stray = as_numbers(text)
        # A column of `none` alone holds a category.
        table[name] = text if name in keep_text or len(stray) or not numbers.count() else numbers

    for name in list(table):
        if name not in keep_text and (numbers := _plainly_numbers(table[name])) is not None:
            table[name] = numbers
            marks.add(".")
            continue
        column = _Column(table[name])
        marks |= column.marks
        if column.marks or not column.bare.str.fullmatch(_EITHER).any():
            settle(name, column)
        else:
            undecided.append(name)
    for name in undecided:
        settle(name, _Column(table[name]))
