"""Parse numbers written with a decimal comma, thousands, a currency, a unit or a percent sign.

Almost every cell has one possible value. The exception is a point or comma before three digits, as
in 1,234. Such an ambiguous cell is read as it was in training, whatever the other new rows hold.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, partial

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
_NO_CELLS = pd.Series([], dtype="str")
_OTHER_MARK = {".": ",", ",": "."}
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
"""The full-width characters of East Asian keyboards, and the minus sign."""


def has_fraction(numbers: np.ndarray) -> np.ndarray:
    """Mark the numbers that are not whole. NaN is not marked."""
    return np.floor(numbers) < numbers


def as_plain_decimals(text: pd.Series) -> pd.Series | np.ndarray:
    """Convert a column to floats if it holds only numbers with an unambiguous decimal point."""
    start = text[:100]
    has_decimals = (start.str.contains(".", regex=False) & ~start.str.fullmatch(_AMBIGUOUS)).any()
    values = _cast(text) if has_decimals else None
    return text if values is None else values


def _cast(text: pd.Series) -> np.ndarray | None:
    """Convert text that holds only numbers in Python's spelling, which is by far the fastest."""
    try:
        return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _parse_marks(text: pd.Series, unit: str) -> dict[str, np.ndarray]:
    """Parse with each of the two decimal marks. A cell that does not fit one becomes NaN."""
    if (values := _cast(text)) is not None:
        with_comma = np.where(text.str.contains(".", regex=False), np.nan, values)
        thousands = text.str.fullmatch(_AMBIGUOUS).to_numpy()
        with_comma[thousands] = (1_000 * values[thousands]).round()
        return {".": values, ",": with_comma}
    bare = text.str.lower().replace({"true": "1", "false": "0"})
    is_percent = bare.str.endswith("%")
    around = f"{_BOUND}|{_CURRENCY}|[{_SPACE}]*(?:%|{re.escape(unit) or '%'})$"
    bare = bare.str.replace(around, "", regex=True).str.replace(_NEGATIVE, r"-\1\2", regex=True)
    bare = bare.where(bare.str.contains("^[^e]*[0-9]|inf"))
    parsed = {}
    for mark, other in _OTHER_MARK.items():
        grouping = f"[{other}{_GROUPING}]"
        whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+)"
        number = rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?(?:e[+-]?[0-9]+)?|inf|infinity)"
        plain = bare.where(bare.str.fullmatch(number)).str.replace(grouping, "", regex=True)
        numbers = plain.str.replace(",", ".").astype(float)
        parsed[mark] = numbers.mask(is_percent, (numbers / 100).round(14)).to_numpy()
    return parsed


class ParsedNumbers:
    """A column's cells, parsed once with a decimal point and once with a decimal comma.

    Attributes
    ----------
    readings : the values under each decimal mark. They differ only in the ambiguous cells.
    tentative : the values if those cells have a decimal point. They suffice to choose a kind.
    ambiguous : for each mark that is in such cells, those cells.
    evidence : for each mark, a mask of the cells that prove it to be the decimal mark.
    proven : the marks that have such evidence, with the number of its cells.
    used : the marks that occur in the numbers.
    words : the filled cells that are not numbers.
    bounds : the cells like <0.5, which are read as 0.5.
    """

    def __init__(self, cells: pd.Series, unit: str = "") -> None:
        self.cells = cells
        self.words = self.bounds = _NO_CELLS
        self.ambiguous: dict[str, pd.Series] = {}
        kind = cells.dtype.kind
        self.is_text = kind not in "biuf" and (
            kind == "V" or pd.api.types.infer_dtype(cells) not in NUMERIC_TYPES
        )
        if self.is_text:
            self._parse_text(as_value_text(cells), unit)
        else:
            try:
                numbers = np.ascontiguousarray(cells.to_numpy(float, na_value=np.nan))
            except OverflowError:
                raise InputError(f"Column {cells.name!r} holds a number above 1e308.") from None
            self.readings = {".": numbers, ",": numbers}
            self.evidence = {".": has_fraction(numbers)}
            self.used = ["."] if self.evidence["."].any() else []
        self.proven = +Counter({mark: np.count_nonzero(own) for mark, own in self.evidence.items()})

    @cached_property
    def tentative(self) -> pd.Series:
        return pd.Series(self.readings["."], self.cells.index, name=self.cells.name, copy=False)

    def _parse_text(self, written: pd.Series, unit: str) -> None:
        text = written if written.str.isascii().all() else written.str.translate(_TO_ASCII)
        parsed = _parse_marks(text, unit)
        self.readings, self.evidence = {}, {}
        for mark, other in _OTHER_MARK.items():
            fits = ~np.isnan(parsed[mark])
            self.readings[mark] = np.where(fits, parsed[mark], parsed[other])
            self.evidence[mark] = fits & np.isnan(parsed[other])
            if (is_ambiguous := np.abs(parsed[mark]) < np.abs(parsed[other])).any():
                self.ambiguous[mark] = written[is_ambiguous]
        is_number = ~np.isnan(self.readings["."])
        decided = text[self.evidence["."] | self.evidence[","]]
        self.used = [m for m in ",." if m in self.ambiguous or decided.str.contains(f"[{m}]").any()]
        self.words = written[text.notna().to_numpy() & ~is_number]
        self.bounds = written[text.str.contains(_BOUND).to_numpy() & is_number]

    def learn_marks(self, table: "TableMarks") -> dict[str, str]:
        """Give the decimal mark for each mark in this training column.

        {",": "."} says that a comma separates thousands, and {",": ","} that it starts decimals.
        """
        self.refuse_invalid()
        return {mark: self._infer_decimal_mark(mark, table, min_cells=1) for mark in self.used}

    def values(self, table: "TableMarks", marks: Mapping[str, str] | None = None) -> np.ndarray:
        """Give the numbers, and NaN for other cells. New rows need the `marks` of training."""
        self.refuse_invalid()
        marks = self.learn_marks(table) if marks is None else marks
        chosen = set()
        for mark in self.ambiguous:
            proven = self.proven or table.proven(text_only=True)
            if mark in marks and set(proven) == {_OTHER_MARK[marks[mark]]}:
                why = f" In training {marks[mark]!r} was the decimal mark, and here it is not."
                raise self._ambiguity_error(mark, why)
            chosen.add(marks.get(mark) or self._infer_decimal_mark(mark, table, MIN_EVIDENCE))
        if len(chosen) > 1:
            raise self._ambiguity_error(",")
        return self.readings[chosen.pop() if chosen else "."]

    def refuse_invalid(self) -> None:
        """Refuse an infinite number, and a column that has both decimal marks."""
        if (infinite := np.isinf(self.readings["."])).any():
            cell = quote_first(self.cells[infinite])
            raise InputError(f"{cell} is infinite. Correct it or leave it empty.")
        if len(self.proven) > 1:
            raise InputError(
                f"{quote_first(self.cells[self.evidence[',']])} has a decimal comma, and other "
                "cells a decimal point. Use one of the two."
            )

    def _infer_decimal_mark(self, mark: str, table: "TableMarks", min_cells: int) -> str:
        """Infer the decimal mark of cells with `mark` from this column, or else from the table."""
        proven = self.proven or table.proven(text_only=False)
        if len(proven) == 1 and proven.total() >= min_cells:
            return next(iter(proven))
        if mark == table.usual and (set(proven) == {mark} or (mark == "." and not proven)):
            return mark
        raise self._ambiguity_error(mark)

    def _ambiguity_error(self, mark: str, why: str = "") -> InputError:
        return InputError(
            f"{quote_first(self.ambiguous[mark])} could mean thousands or decimals.{why} "
            "Save it with decimal points, no thousands separators, and commas between columns."
        )


class TableMarks:
    """The decimal marks that a whole table proves, for a column that proves none itself."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.usual = "," if table.attrs.get(SEMICOLONS) else "."
        self.proven = cache(partial(_proven_marks, table))


def _proven_marks(table: pd.DataFrame, text_only: bool) -> Counter[str]:
    proven = Counter[str]()
    for _, cells in table.items():
        with suppress(InputError):  # A column of binary data has no mark.
            column = ParsedNumbers(cells)
            if column.tentative.count() > len(column.words) and (column.is_text or not text_only):
                proven += column.proven
    return proven
