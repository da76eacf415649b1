"""The text in a table's cells: missing values, matching of names, and quoting for messages.

An error may quote any cell. A note is stored with the model and shared, so it only counts them.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property

import pandas as pd

from cmbrl.errors import InputError, listing, unknown_name

MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>")
NO_NUMBER = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing")
"""These are missing values among numbers or dates, and ordinary categories among words."""
NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
MAX_DIGITS = 15
"""Longer numbers are compared as text, since two of them could round to the same float."""
HEAD_ROWS = 50
"""A table's header is looked for in this many rows."""
MIN_EVIDENCE = 3
"""How many new cells must show a format that training did not have, before it is accepted."""


def to_strings(cells: pd.Series) -> pd.Series:
    """Convert each filled cell to text, unchanged. Bytes must be UTF-8."""
    if cells.dtype == "str":
        return cells
    nested = isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind in "OSV"
    if nested or isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    try:
        return cells.astype("str")
    except UnicodeError:
        raise InputError(
            f"{str(cells.name)!r} holds bytes that are not UTF-8 text. Decode them, as "
            "read_sas(encoding=...) and Series.str.decode do, or leave them out."
        ) from None


def as_text(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    """Convert cells to stripped text, with NaN for each spelling of "missing"."""
    text = to_strings(cells).str.strip()
    return text.mask(text.str.lower().isin(missing))


def as_value_text(cells: pd.Series) -> pd.Series:
    """Convert cells that should hold numbers or dates to text. `-` and `none` are missing too."""
    return as_text(cells, MISSING + NO_NUMBER)


def key_of(value: object) -> str:
    """Normalise a name, so that all its spellings compare equal.

    >>> key_of("Yes "), key_of(1.0), key_of("2024-03-15 00:00:00")
    ('yes', '1', '2024-03-15')
    """
    key = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return key[:-2] if re.fullmatch(r"-?[0-9]+\.0", key) else key.removesuffix(" 00:00:00")


def keys_of(cells: pd.Series) -> pd.Series:
    """Apply `key_of` to each filled cell."""
    return cells.map({value: key_of(value) for value in cells.dropna().unique()})


class Names:
    """Looks up a name as it is spelt, or else in another case or spacing, or as the same number.

    >>> Names("column", ["Age", "dose"]).find(" age")
    'Age'
    """

    def __init__(self, kind: str, known: Iterable[str]) -> None:
        self.kind = kind
        self.known = list(known)
        self._exact = set(self.known)

    @cached_property
    def by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.known:
            found.setdefault(key_of(name), []).append(name)
        return found

    def get(self, name: str) -> str | None:
        """Return the known name that matches, or None."""
        if name in self._exact:
            return name
        matches = self.by_key.get(key := key_of(name), [])
        if not matches and (number := _as_number(key)) is not None:
            matches = [known for known in self.known if _as_number(key_of(known)) == number]
        if len(matches) > 1:
            raise InputError(f"The {self.kind} {name!r} could be any of {listing(matches)}.")
        return matches[0] if matches else None

    def find(self, name: str) -> str:
        """Return the known name that matches, or raise an error that lists them."""
        found = self.get(name)
        if found is None:
            raise unknown_name(self.kind, name, self.known)
        return found


def _as_number(key: str) -> float | None:
    return float(key) if len(key) <= MAX_DIGITS and re.fullmatch(NUMBER, key) else None


def quote_first(cells: pd.Series) -> str:
    """Quote the first of these cells for an error. A table from a file is indexed by its lines."""
    place = f"{cells.index.name or 'row'} {cells.index[0]}"
    return f"In column {str(cells.name)!r}, {place}, {str(cells.iloc[0])[:60]!r}"
