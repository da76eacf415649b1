"""Parse numbers written with a decimal comma, thousands, a currency, a unit or a percent sign.

Almost every cell shows by itself what it means. The exception is one mark before three digits, as
in 1,234. It means what it meant in training, and other rows never change that.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.tables.cells import MIN_EVIDENCE, filled_text, first_cell

SEMICOLONS = "cmbrl.semicolons"
"""The key in a frame's `attrs` that says that its file had semicolons between the columns."""
UNCLEAR = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
FEW_VALUES = 10
_SPACE = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPING = _SPACE + "'\N{RIGHT SINGLE QUOTATION MARK}"
_CURRENCY = f"[{_SPACE}]*[$€£¥₹][{_SPACE}]*"
_BOUND = f"^(?:[<>]=?|[≤≥])[{_SPACE}]*"
_NEGATIVE = r"^\((.*)\)$|^(.*[.,][0-9]+)-$"
"""As accounts write it: (3.25) or 3.25-. A whole number such as 65- may be a range or a grade."""
_OTHER = {".": ",", ",": "."}
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
"""The full-width characters of East Asian keyboards, and the minus sign."""
_WORDS = {"true": "1", "false": "0"}
_NO_CELLS = pd.Series([], dtype="str")
_NUMERIC_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")

Marks = Mapping[str, str]
"""For each mark that a column held in training, the column's decimal mark.

{",": "."} thus says that a comma parted thousands, and {",": ","} that it parted decimals.
"""


def _written_with(mark: str) -> str:
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_GROUPING}][0-9]{{3}})+)"
    return rf"[+-]?{whole}(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?"


def cast(text: pd.Series) -> pd.Series | None:
    """Convert text that holds only numbers in Python's spelling, which is much the fastest way."""
    try:
        values = pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return pd.Series(values, text.index, name=text.name)


def count_distinct(values: pd.Series) -> int:
    """Count the distinct values, exactly only while they are few."""
    found = values.iloc[:1_000].nunique()
    return int(found if found > 2 * FEW_VALUES else values.nunique())


def has_fraction(numbers: Array) -> Array:
    return np.floor(numbers) < numbers


class NumberCells:
    """A column's cells, read as numbers as far as each shows its own meaning."""

    def __init__(self, cells: pd.Series, unit: str = "") -> None:
        self.cells = cells
        self.words = self.unclear = self.bounds = _NO_CELLS
        """The filled cells that are no numbers, that have two readings, and that are like <0.5."""
        self.shown = Counter[str]()
        """How many cells show each mark to be the decimal one."""
        kind = cells.dtype.kind
        self.is_text = kind not in "biuf" and (
            kind == "V" or pd.api.types.infer_dtype(cells) not in _NUMERIC_OBJECTS
        )
        if not self.is_text:
            try:
                numbers = np.ascontiguousarray(cells.to_numpy(float, na_value=np.nan))
            except OverflowError:
                raise InputError(f"Column {cells.name!r} holds a number above 1e308.") from None
            values = pd.Series(numbers, cells.index, name=cells.name, copy=False)
            self._read_plainly(values, has_fraction(numbers))
            return
        text = filled_text(cells)
        if (values := cast(text)) is not None:
            unclear = text.str.fullmatch(UNCLEAR)
            self._read_plainly(values, text.str.contains(".", regex=False) & ~unclear)
            self.unclear = text[unclear]
            self.readings[","] = values.mask(unclear, (1_000 * values).round())
            self.used.update(["."] if unclear.any() else [])
        else:
            self._read_spellings(text, unit)

    def _read_plainly(self, values: pd.Series, with_point: Array) -> None:
        self.readings = {".": values, ",": values}
        """The values under each decimal mark. They differ in the unclear cells alone."""
        self.shown += Counter({".": np.count_nonzero(with_point)})
        self.used = set(self.shown)
        """The marks that occur."""

    def _read_spellings(self, text: pd.Series, unit: str) -> None:
        bare = text.str.lower().replace(_WORDS)
        if not bare.str.isascii().all():
            bare = bare.str.translate(_TO_ASCII)
        bound, percent = bare.str.contains(_BOUND), bare.str.endswith("%")
        around = f"{_BOUND}|{_CURRENCY}|[{_SPACE}]*(?:%|{re.escape(unit) or '%'})$"
        bare = bare.str.replace(around, "", regex=True)
        bare = bare.str.replace(_NEGATIVE, r"-\1\2", regex=True)
        digits, found = bare.str.contains("^[^e]*[0-9]"), {}
        for mark, other in _OTHER.items():
            fits = digits & bare.str.fullmatch(_written_with(mark))
            plain = bare.where(fits | bare.str.fullmatch("[+-]?inf(?:inity)?"))
            plain = plain.str.replace(f"[{other}{_GROUPING}]", "", regex=True).str.replace(",", ".")
            values = plain.astype(float)
            found[mark] = values.mask(percent, (values / 100).round(14))
        self.readings = {mark: found[mark].fillna(found[other]) for mark, other in _OTHER.items()}
        self.only = {
            mark: found[mark].notna() & found[other].isna() for mark, other in _OTHER.items()
        }
        self.shown += Counter({mark: int(cells.sum()) for mark, cells in self.only.items()})
        is_number = self.readings["."].notna()
        self.used = {
            mark for mark in _OTHER if bare[is_number].str.contains(mark, regex=False).any()
        }
        self.words, self.bounds = text[text.notna() & ~is_number], text[bound & is_number]
        self.unclear = bare[bare.str.fullmatch(UNCLEAR)]

    @property
    def rough(self) -> pd.Series:
        """The values with a point as the decimal mark of unclear cells, for choosing a kind."""
        return self.readings["."]

    def learn_marks(self, table: "TableSpelling") -> dict[str, str]:
        """Settle what the marks in this training column mean."""
        self._refuse_both_marks()
        if self.shown:
            return dict.fromkeys(sorted(self.used), next(iter(self.shown)))
        return {mark: self._infer(mark, table, evidence=1) for mark in sorted(self.used)}

    def values(self, marks: Marks, table: "TableSpelling") -> pd.Series:
        """Give the numbers, with NaN for every other cell."""
        self._refuse_both_marks()
        decimal = {
            self._confirm(mark, marks[mark], table) if mark in marks else self._infer(mark, table)
            for mark in _OTHER
            if len(self.unclear) and len(self._unclear_with(mark))
        }
        if len(decimal) > 1:
            raise self._unclear(",")
        self.refuse_infinite()
        return self.readings[decimal.pop() if decimal else "."]

    def refuse_infinite(self) -> None:
        if (infinite := np.isinf(self.rough.to_numpy())).any():
            cell = first_cell(self.cells[infinite])
            raise InputError(f"{cell} is infinite. Correct it or leave it empty.")

    def _unclear_with(self, mark: str) -> pd.Series:
        return self.unclear[self.unclear.str.contains(mark, regex=False)]

    def _confirm(self, mark: str, decimal: str, table: "TableSpelling") -> str:
        """Use training's decimal mark, unless the new cells plainly have the other."""
        if set(self.shown or table.in_text()) == {_OTHER[decimal]}:
            raise self._unclear(
                mark, f" In training {decimal!r} was the decimal mark, and here not."
            )
        return decimal

    def _infer(self, mark: str, table: "TableSpelling", evidence: int = MIN_EVIDENCE) -> str:
        """Choose the decimal mark for cells with a mark that training never showed."""
        shown = self.shown or table.in_all()
        usual = "," if table.semicolons else "."
        if len(shown) == 1:
            ((decimal, count),) = shown.items()
            if count >= evidence or decimal == mark == usual:
                return decimal
        if mark == usual == "." and "," not in shown:
            return "."
        raise self._unclear(mark)

    def _unclear(self, mark: str, why: str = "") -> InputError:
        return InputError(
            f"{first_cell(self._unclear_with(mark))} could mean thousands or decimals.{why} "
            "Save it with decimal points, no thousands separators, and commas between columns."
        )

    def _refuse_both_marks(self) -> None:
        if len(self.shown) > 1:
            raise InputError(
                f"{first_cell(self.cells[self.only[',']])} has a decimal comma, and other cells a "
                "decimal point. Use one of the two."
            )


class TableSpelling:
    """The decimal marks that a whole table shows, for a column that shows none itself."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table, self.semicolons = table, bool(table.attrs.get(SEMICOLONS))
        self.in_text: Callable[[], Counter[str]] = cache(lambda: self._shown(text_only=True))
        self.in_all: Callable[[], Counter[str]] = cache(lambda: self._shown(text_only=False))

    def _shown(self, text_only: bool) -> Counter[str]:
        shown = Counter[str]()
        for _, cells in self.table.items():
            with suppress(InputError):  # A column of binary data shows no mark.
                column = NumberCells(cells)
                if column.rough.count() > len(column.words) and (column.is_text or not text_only):
                    shown += column.shown
        return shown
