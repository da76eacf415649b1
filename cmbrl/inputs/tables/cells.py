"""The text of a table's cells, and how a message points at one."""

from collections.abc import Iterable

import pandas as pd

from cmbrl.inputs.names import key_of

MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>")
NO_NUMBER = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing")
"""Missing among numbers or dates, but a category like any other among words."""
MIN_EVIDENCE = 3
"""So many new cells must show a spelling that training never showed, before it is believed."""


def as_text(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    """Convert cells to stripped text, with NaN for each spelling of "missing"."""
    text = cells.astype("str").str.strip()
    return text.mask(text.str.lower().isin(missing))


def filled_text(cells: pd.Series) -> pd.Series:
    """Convert to text as `as_text` does, with the spellings of "no number" missing too."""
    return as_text(cells, MISSING + NO_NUMBER)


def first_cell(cells: pd.Series) -> str:
    """Say where the first of these cells is. A table from a file is indexed by its lines."""
    place = f"{cells.index.name or 'row'} {cells.index[0]}"
    return f"In column {str(cells.name)!r}, {place}, {str(cells.iloc[0])[:60]!r}"


def keys_of(cells: pd.Series) -> pd.Series:
    """Apply `key_of` to each filled cell."""
    return cells.map({value: key_of(value) for value in cells.dropna().unique()})


def examples(cells: pd.Series) -> str:
    """Quote the few commonest values."""
    values = cells.value_counts().index
    return ", ".join(repr(str(value)[:30]) for value in values[:3]) + " and more" * (
        len(values) > 3
    )
