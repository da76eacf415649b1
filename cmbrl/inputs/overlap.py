"""Find rows that are not independent of the training rows: copies, and people who return."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.conversion import is_sparse
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.images.decode import file_bytes
from cmbrl.inputs.labels import domain_names
from cmbrl.inputs.names import Names
from cmbrl.inputs.splits import group_numbers
from cmbrl.inputs.tables.identifiers import is_identifier, is_row_number
from cmbrl.params.schema import DataParams
from cmbrl.utils.privacy import MIN_PEOPLE

CHANCE_MATCHES = 0.1
"""Equal rows are copies if chance would give a table fewer than this many such pairs."""
COMMON_SHARE = 0.01
"""Inputs that more than this share of the rows have, and five rows at least, are merely common."""


def copy_numbers(dataset: Dataset, seen: Array, params: DataParams, numeric: bool) -> Array:
    """Give a row and its copies one number, and -1 to a row whose inputs anyone might have.

    Two patients may well give the same three answers, but not the same six measurements, text or
    image. Only the `seen` rows decide which is which. A `numeric` label counts as a measurement.
    """
    x = dataset.x
    if isinstance(x, pd.DataFrame):
        x = _without_identifiers(x, dataset.ignored, seen)
    label = [dataset.y] * numeric
    key = _numbered([_row_hashes(x), *label])
    size = np.bincount(key[seen], minlength=key.max() + 1)
    limit = max(MIN_PEOPLE - 1, COMMON_SHARE * len(seen))
    is_copied = (np.bincount(key) > 1) & (size > 0) & (size <= limit)
    if is_copied.any() and not (isinstance(x, ImageFiles) or params.text):
        log_chance = _log_frequency(x, label, seen, size[key[seen]])
        is_copied[key[seen][log_chance > np.log(CHANCE_MATCHES / len(seen) ** 2)]] = False
    return np.where(is_copied[key], key, -1)


def _without_identifiers(table: pd.DataFrame, ignored: Sequence[str], seen: Array) -> pd.DataFrame:
    """A copy may have a number of its own, which the model does not read."""
    table = table.rename(columns=str)
    table = table.drop(columns=list(map(Names("column", table.columns).find, ignored)))
    kept = []
    for position, (_, cells) in enumerate(table.items()):
        with suppress(TypeError, InputError):  # Lists and binary data, which no reader takes.
            hash(tuple(cells.iloc[:100]))
            is_count = cells.dtype.kind in "iu" and is_row_number(cells.iloc[seen].dropna())
            kept += [position] * (not is_count and not is_identifier(cells.iloc[seen[:10_000]]))
    return table.iloc[:, kept]


def _numbered(columns: Sequence[Any]) -> Array:
    """Give rows the same number if they agree in all these columns."""
    key = np.zeros(len(columns[0]), dtype=np.int64)
    for values in columns:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        key, rows = pd.factorize(key * len(distinct) + codes)
        if len(rows) == len(key):
            break
    return key


def _row_hashes(x: Any) -> Array:
    if isinstance(x, pd.DataFrame):
        return _numbered([np.zeros(len(x)), *_columns(x)])
    if isinstance(x, ImageFiles):
        contents: Iterator[bytes] = map(file_bytes, x.paths)
    elif is_sparse(x):
        x = x.sorted_indices()
        spans = map(slice, x.indptr[:-1], x.indptr[1:])
        contents = (x.indices[span].tobytes() + x.data[span].tobytes() for span in spans)
    else:
        contents = (row.tobytes() for row in x)
    return np.array([hashlib.sha256(content).digest() for content in contents], dtype=object)


def _columns(x: Any) -> list[Any]:
    if isinstance(x, pd.DataFrame):
        return [cells for _, cells in x.items()]
    return list(x.reshape(len(x), -1).T)


def _log_frequency(x: Any, label: list[Array], seen: Array, size: Array) -> Array:
    """Estimate how likely a new row is to equal each seen one, were the columns independent.

    A row's own copies, which number `size` with it, do not make its values look common.
    """

    def log_share(count: Array, size: Array) -> Array:
        return np.log((count - size + CHANCE_MATCHES) / len(seen))

    found = np.zeros(len(seen))
    if is_sparse(x):
        filled = x[seen].tocoo()
        cell = _numbered([filled.col, filled.data])
        found += np.bincount(
            filled.row, log_share(np.bincount(cell)[cell], size[filled.row]), len(seen)
        )
    for values in [*([] if is_sparse(x) else _columns(x)), *label]:
        cell = _numbered([values])[seen]
        found += log_share(np.bincount(cell)[cell], size)
    return found


@dataclass(frozen=True)
class Unseen:
    """The rows of the test domains, by what training has seen of them."""

    scored: Array
    """The positions of those that give the headline score."""
    returning: Array
    """Among periods, those of people who are in training. They get a score of their own."""
    set_aside: dict[str, int]
    """How many `copies` and `returning` rows are not `scored`, and of how many `people`."""
    has_returning: bool
    """Whether the `scored` include returning people, since the periods have too few others."""


def unseen_rows(dataset: Dataset, seen: Array, copies: Array, in_time: bool) -> Unseen:
    """Set aside the rows of the test domains that training has, or whose people it has."""
    rows = np.setdiff1d(np.arange(len(dataset.y)), seen)
    person, domain = group_numbers(dataset.group, len(dataset.y)), domain_names(dataset)[rows]
    returns = np.isin(person[rows], person[seen])
    is_copy = (copies[rows] >= 0) & ~returns
    new_people = pd.Series(person[rows]).where(~returns & ~is_copy).groupby(domain).nunique()
    has_returning = bool(in_time and returns.any() and new_people.min() < MIN_PEOPLE)
    returns &= not has_returning
    scored = ~returns & ~is_copy
    for name in sorted(set(domain) - set(domain[scored])):
        raise InputError(_nothing_unseen(name, by_people=returns[domain == name].any()))
    counts = {
        "copies": int(is_copy.sum()),
        "returning": int(returns.sum()),
        "people": len(np.unique(person[rows][returns])),
    }
    return Unseen(rows[scored], rows[returns & in_time], counts, has_returning)


def _nothing_unseen(domain: str, by_people: bool) -> str:
    if not by_people:
        return (
            f"Every row of the test domain {domain!r} is a copy of a training row, so its score "
            "would say nothing about new rows. Remove the copies, or test on another domain."
        )
    return (
        f"Every group of the test domain {domain!r} is in the training domains too, so its score "
        "would say nothing about new people. Keep each group in one domain. If each domain "
        "numbers its own people, put the domain's name before the number. If the domains are "
        "periods, add --time-ordered."
    )
