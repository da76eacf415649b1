"""The text of a table's cells, and how a message points at one.

An error may quote any cell. A note is stored and shared, so it quotes only `shared_values`.
"""

from collections.abc import Iterable

import pandas as pd

from cmbrl.inputs.conversion import to_strings
from cmbrl.inputs.names import MISSING, NO_NUMBER, key_of
from cmbrl.utils.privacy import MIN_PEOPLE

MIN_EVIDENCE = 3
"""So many new cells must show a spelling that training never showed, before it is believed."""
EMAIL = r"[^@\s]@[^@\s]+\.[A-Za-z]{2}"


def as_text(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    """Convert cells to stripped text, with NaN for each spelling of "missing"."""
    text = to_strings(cells).str.strip()
    return text.mask(text.str.lower().isin(missing))


def filled_text(cells: pd.Series) -> pd.Series:
    """Convert to text as `as_text` does, with the spellings of "no number" missing too."""
    return as_text(cells, MISSING + NO_NUMBER)


def keys_of(cells: pd.Series) -> pd.Series:
    """Apply `key_of` to each filled cell."""
    return cells.map({value: key_of(value) for value in cells.dropna().unique()})


def shared_values(text: pd.Series, person: pd.Series) -> pd.Series:
    """Count the rows of each value that a model may store, commonest first.

    Those are the values that `MIN_PEOPLE` people have. An e-mail address is always one person's.
    """
    pairs = pd.DataFrame({"value": text.astype("str"), "person": person.loc[text.index]})
    counts = pairs.groupby("value")["person"].agg(["size", "nunique"])
    shared = (counts["nunique"] >= MIN_PEOPLE) & ~counts.index.str.contains(EMAIL)
    return counts["size"][shared].sort_values(ascending=False, kind="stable")


def first_cell(cells: pd.Series) -> str:
    """Quote the first of these cells for an error. A table from a file is indexed by its lines."""
    place = f"{cells.index.name or 'row'} {cells.index[0]}"
    return f"In column {str(cells.name)!r}, {place}, {str(cells.iloc[0])[:60]!r}"


def count_cells(cells: pd.Series) -> str:
    """Count these cells for a note. A frame's own index may name people, and is not quoted."""
    line = f" (first on line {cells.index[0]})" if cells.index.name == "line" else ""
    return f"{len(cells):,} cell{'s' * (len(cells) > 1)}{line}"


def examples(cells: pd.Series) -> str:
    """Quote the few commonest values."""
    values = to_strings(cells).value_counts().index
    return ", ".join(repr(value[:30]) for value in values[:3]) + " and more" * (len(values) > 3)
