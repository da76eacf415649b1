"""What a cell says: nothing, a number, or a name. Spelling and letter case do not matter."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing, unknown_name

MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>")
NO_NUMBER = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing")
"""Missing among numbers or dates, but a category like any other among words."""
NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
_NUMBER = re.compile(NUMBER)


def as_text(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    text = cells.astype("str").str.strip()
    return text.mask(text.str.lower().isin(missing))


def filled_text(cells: pd.Series) -> pd.Series:
    """The text of a column that may hold numbers or dates."""
    return as_text(cells, MISSING + NO_NUMBER)


def as_numbers(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The numbers, with NaN for every other cell, and the filled cells that are no numbers."""
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_complex_dtype(cells):
        return cells.astype(float), cells[:0].astype("str")
    text = filled_text(cells)
    lower = text.str.lower().replace({"true": "1", "false": "0"})
    is_number = lower.str.fullmatch(NUMBER)
    return lower.where(is_number).astype(float), text[text.notna() & ~is_number]


def finite_numbers(cells: pd.Series) -> pd.Series:
    numbers, stray = as_numbers(cells)
    if len(stray):
        raise InputError(f"{first_cell(stray)} is not a number. Correct it or leave it empty.")
    if len(infinite := numbers[np.isinf(numbers)]):
        raise InputError(f"{first_cell(infinite)} is infinite. Correct it or leave it empty.")
    return numbers


def first_cell(cells: pd.Series) -> str:
    """Says where the first of these cells is. A table from a file is indexed by its lines."""
    place = f"{cells.index.name or 'row'} {cells.index[0]}"
    return f"In column {str(cells.name)!r}, {place}, {str(cells.iloc[0])[:60]!r}"


def key_of(value: object) -> str:
    """The same for every spelling of a name or number: `Yes ` and `yes`, or `1.0` and `1`."""
    key = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    # Beyond 15 digits, two identifiers could round to one number.
    is_number = _NUMBER.fullmatch(key) and len(key) <= 15
    return format(float(key), ".15g") if is_number else key


def keys_of(cells: pd.Series) -> pd.Series:
    return cells.map({value: key_of(value) for value in cells.dropna().unique()})


class Names:
    """Finds a name as it is spelt, or else in another letter case or spacing."""

    def __init__(self, kind: str, known: Iterable[str]) -> None:
        self.kind, self.known = kind, list(known)
        self.by_key: dict[str, list[str]] = {}
        for name in self.known:
            self.by_key.setdefault(key_of(name), []).append(name)

    def get(self, name: str) -> str | None:
        alike = self.by_key.get(key_of(name), [])
        if name in alike:
            return name
        if len(alike) > 1:
            raise InputError(f"The {self.kind} {name!r} could be any of {listing(alike)}.")
        return alike[0] if alike else None

    def find(self, name: str) -> str:
        found = self.get(name)
        if found is None:
            raise unknown_name(self.kind, name, self.known)
        return found
