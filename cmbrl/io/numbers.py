"""Parse numbers written with a decimal comma, thousands, a currency, a unit or a percent sign.

Almost every cell has one possible value. The exception is a point or comma before three digits, as
in 1,234. Such an ambiguous cell is read as it was in training, whatever the other new rows hold.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.io.cells import MIN_EVIDENCE, as_value_text, quote_first

SEMICOLONS = "cmbrl.semicolons"
"""The key in a frame's `attrs` that says whether its file had semicolons between the columns."""
NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
"""What `pandas.api.types.infer_dtype` calls a column of numbers."""

_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_SPACE = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPING = _SPACE + "'\N{RIGHT SINGLE QUOTATION MARK}"
_CURRENCY = f"[{_SPACE}]*[$€£¥₹][{_SPACE}]*"
_BOUND = f"^(?:[<>]=?|[≤≥])[{_SPACE}]*"
_NEGATIVE = r"^\((.*)\)$|^(.*[.,][0-9]+)-$"
"""As accountants write it: (3.25) or 3.25-. A whole number such as 65- may be a range."""
_OTHER_MARK = {".": ",", ",": "."}
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
"""The full-width characters of East Asian keyboards, and the minus sign."""


def has_fraction(numbers: np.ndarray) -> np.ndarray:
    """Mark the numbers that are not whole. NaN is not marked."""
    return np.floor(numbers) < numbers


def as_plain_decimals(text: pd.Series) -> pd.Series:
    """Convert a column to floats if it holds only numbers with an unambiguous decimal point."""
    start = text[:100]
    if not (start.str.contains(".", regex=False) & ~start.str.fullmatch(_AMBIGUOUS)).any():
        return text
    values = _cast(text)
    return text if values is None else values


def _cast(text: pd.Series) -> pd.Series | None:
    """Convert text that holds only numbers in Python's spelling, which is by far the fastest."""
    try:
        values = pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return pd.Series(values, text.index, name=text.name)


def _parse_with(mark: str, text: pd.Series) -> pd.Series:
    """Parse with this decimal mark. A cell that does not fit it becomes NaN."""
    thousands = f"[{_OTHER_MARK[mark]}{_GROUPING}]"
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{3}})+)"
    fits = text.str.fullmatch(rf"[+-]?{whole}(?:[{mark}][0-9]*)?(?:e[+-]?[0-9]+)?")
    fits &= text.str.contains("^[^e]*[0-9]")
    plain = text.where(fits | text.str.fullmatch("[+-]?inf(?:inity)?"))
    return plain.str.replace(thousands, "", regex=True).str.replace(",", ".").astype(float)


class ParsedNumbers:
    """A column's cells, parsed once with a decimal point and once with a decimal comma.

    Attributes
    ----------
    readings : the values under each decimal mark. They differ only in the `ambiguous` cells.
    evidence : for each mark, a mask of the cells that prove it to be the decimal mark.
    used : the marks that occur in the numbers.
    words : the filled cells that are not numbers.
    bounds : the cells like <0.5, which are read as 0.5.
    """

    def __init__(self, cells: pd.Series, unit: str = "") -> None:
        self.cells = cells
        self.words = self.ambiguous = self.bounds = pd.Series([], dtype="str")
        kind = cells.dtype.kind
        self.is_text = kind not in "biuf" and (
            kind == "V" or pd.api.types.infer_dtype(cells) not in NUMERIC_TYPES
        )
        if self.is_text:
            self._parse_text(as_value_text(cells), unit)
            return
        try:
            numbers = np.ascontiguousarray(cells.to_numpy(float, na_value=np.nan))
        except OverflowError:
            raise InputError(f"Column {cells.name!r} holds a number above 1e308.") from None
        values = pd.Series(numbers, cells.index, name=cells.name, copy=False)
        self.readings = {".": values, ",": values}
        self.evidence = {".": has_fraction(numbers)}
        self.used = list(self.proven)

    def _parse_text(self, text: pd.Series, unit: str) -> None:
        if (values := _cast(text)) is not None:
            ambiguous = text.str.fullmatch(_AMBIGUOUS)
            self.readings = {".": values, ",": values.mask(ambiguous, (1_000 * values).round())}
            self.evidence = {".": text.str.contains(".", regex=False) & ~ambiguous}
            self.used = ["."] if self.proven or ambiguous.any() else []
            self.ambiguous = text[ambiguous]
            return
        bare = text.str.lower().replace({"true": "1", "false": "0"})
        if not bare.str.isascii().all():
            bare = bare.str.translate(_TO_ASCII)
        is_bound = bare.str.contains(_BOUND)
        is_percent = bare.str.endswith("%")
        around = f"{_BOUND}|{_CURRENCY}|[{_SPACE}]*(?:%|{re.escape(unit) or '%'})$"
        bare = bare.str.replace(around, "", regex=True)
        bare = bare.str.replace(_NEGATIVE, r"-\1\2", regex=True)
        parsed = {mark: _parse_with(mark, bare) for mark in _OTHER_MARK}
        self.readings, self.evidence = {}, {}
        for mark, other in _OTHER_MARK.items():
            values = parsed[mark].fillna(parsed[other])
            self.readings[mark] = values.mask(is_percent, (values / 100).round(14))
            self.evidence[mark] = parsed[mark].notna() & parsed[other].isna()
        is_number = self.tentative.notna()
        self.used = [m for m in ",." if bare[is_number].str.contains(m, regex=False).any()]
        self.words = text[text.notna() & ~is_number]
        self.bounds = text[is_bound & is_number]
        self.ambiguous = bare[bare.str.fullmatch(_AMBIGUOUS)]

    @property
    def tentative(self) -> pd.Series:
        """The values if ambiguous cells have a decimal point. They suffice to choose a kind."""
        return self.readings["."]

    @cached_property
    def proven(self) -> Counter[str]:
        """The marks that some cells prove to be the decimal mark, with the number of such cells."""
        return +Counter({mark: int(np.count_nonzero(mask)) for mark, mask in self.evidence.items()})

    def learn_marks(self, table: "TableMarks") -> dict[str, str]:
        """Give the decimal mark for each mark in this training column.

        {",": "."} says that a comma separates thousands, and {",": ","} that it starts decimals.
        """
        return {mark: self._infer_decimal_mark(mark, table, min_cells=1) for mark in self.used}

    def values(self, table: "TableMarks", marks: Mapping[str, str] | None = None) -> pd.Series:
        """Give the numbers, and NaN for other cells. New rows need the `marks` of training."""
        self._refuse_both_marks()
        marks = self.learn_marks(table) if marks is None else marks
        chosen = set()
        for mark in _OTHER_MARK:
            if self.ambiguous.empty or self._ambiguous_with(mark).empty:
                continue
            if mark not in marks:
                chosen.add(self._infer_decimal_mark(mark, table, MIN_EVIDENCE))
            elif set(self.proven or table.in_text) == {_OTHER_MARK[marks[mark]]}:
                why = f" In training {marks[mark]!r} was the decimal mark, and here it is not."
                raise self._ambiguity_error(mark, why)
            else:
                chosen.add(marks[mark])
        if len(chosen) > 1:
            raise self._ambiguity_error(",")
        self.refuse_infinite()
        return self.readings[chosen.pop() if chosen else "."]

    def refuse_infinite(self) -> None:
        if (infinite := np.isinf(self.tentative.to_numpy())).any():
            cell = quote_first(self.cells[infinite])
            raise InputError(f"{cell} is infinite. Correct it or leave it empty.")

    def _infer_decimal_mark(self, mark: str, table: "TableMarks", min_cells: int) -> str:
        """Infer the decimal mark of cells with `mark` from this column, or else from the table."""
        self._refuse_both_marks()
        proven = self.proven or table.in_all
        usual = "," if table.has_semicolons else "."
        if len(proven) == 1:
            ((decimal, count),) = proven.items()
            if count >= min_cells or decimal == mark == usual:
                return decimal
        if mark == usual == "." and "," not in proven:
            return "."
        raise self._ambiguity_error(mark)

    def _ambiguous_with(self, mark: str) -> pd.Series:
        return self.ambiguous[self.ambiguous.str.contains(mark, regex=False)]

    def _ambiguity_error(self, mark: str, why: str = "") -> InputError:
        return InputError(
            f"{quote_first(self._ambiguous_with(mark))} could mean thousands or decimals.{why} "
            "Save it with decimal points, no thousands separators, and commas between columns."
        )

    def _refuse_both_marks(self) -> None:
        if len(self.proven) > 1:
            raise InputError(
                f"{quote_first(self.cells[self.evidence[',']])} has a decimal comma, and other "
                "cells a decimal point. Use one of the two."
            )


class TableMarks:
    """The decimal marks that a whole table proves, for a column that proves none itself."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.has_semicolons = bool(table.attrs.get(SEMICOLONS))

    @cached_property
    def in_all(self) -> Counter[str]:
        return self._count(text_only=False)

    @cached_property
    def in_text(self) -> Counter[str]:
        return self._count(text_only=True)

    def _count(self, text_only: bool) -> Counter[str]:
        proven = Counter[str]()
        for _, cells in self.table.items():
            with suppress(InputError):  # A column of binary data has no mark.
                column = ParsedNumbers(cells)
                is_numeric = column.tentative.count() > len(column.words)
                if is_numeric and (column.is_text or not text_only):
                    proven += column.proven
        return proven
