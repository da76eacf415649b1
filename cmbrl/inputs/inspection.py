"""Inspect the rows for what the user should know: odd columns, suspect zeros and empty cells."""

import numpy as np
import pandas as pd

from cmbrl.errors import listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Reader, Reading
from cmbrl.utils.groups import MIN_GROUPS
from cmbrl.utils.rows import Rows

SAMPLE_ROWS = 20_000
MAX_COUNTED_COLUMNS = 2_048


def training_notes(rows: Rows, reader: Reader, remarks: dict[int, str]) -> list[str]:
    """List what the user should know about the scaled training rows.

    `remarks` are the scaler's, by column.
    """
    names = reader.names
    columns: dict[str, list[str]] = {}
    for column, remark in remarks.items():
        columns.setdefault(remark, []).append(names[column])
    notes = [f"In column {listing(found)}, {remark}" for remark, found in columns.items()]
    if reader.sources is not None and (markers := _domain_markers(rows, reader.sources)):
        given = reader.given_names or names
        notes.append(
            f"One value in each domain, so it merely repeats the domain, and says little in a "
            f"new one: {listing(given[source] for source in markers)}. Consider data.drop."
        )
    if (groups := len(rows.group.unique())) < min(MIN_GROUPS, len(rows)):
        notes.append(
            f"There are only {groups} training groups, so the blanket's tests count rows, and "
            "their p-values are too small."
        )
    return notes


def zero_notes(values: Array, rows: Rows, reader: Reader) -> list[str]:
    """Name the columns whose zeros may stand for "missing", and the domain that has most."""
    if reader.sources is None or rows.hints.channels is not None:
        return []
    notes = []
    sample = values[:: len(values) // SAMPLE_ROWS + 1]
    for column, name in enumerate(reader.names):
        if _zeros_look_missing(sample[:, column]):
            zero = pd.Series(values[:, column] == 0)
            shares = zero.groupby(rows.u.numpy()).mean()
            worst = f", and {shares.max():.0%} of those of {rows.domains[shares.idxmax()]!r}"
            where = worst if len(shares) > 1 else ""
            notes.append(
                f"Column {name!r} is 0 in {zero.sum():,} training rows{where}. "
                "That lies far from its other values, and may be a code for 'missing'. It is read "
                "as a number. If it is missing, empty its cells."
            )
    return notes


def _domain_markers(rows: Rows, sources: list[int]) -> list[int]:
    """List the user's columns that are constant within each domain, and differ between them."""
    if not 2 <= len(rows.u.unique()) <= len(rows) / 2:
        return []
    by_domain = pd.DataFrame(rows.x.numpy(), copy=False).groupby(rows.u.numpy())
    low, high = by_domain.min(), by_domain.max()
    is_constant = (low == high).all().groupby(np.array(sources)).all()
    differs = (low.min() < low.max()).groupby(np.array(sources)).any()
    return list(is_constant.index[is_constant & differs])


def _zeros_look_missing(values: Array) -> bool:
    """Whether zero lies far below many other values, as a cholesterol level of 0 does."""
    if np.count_nonzero(values == 0) < 2:
        return False
    rest = values[(values != 0) & ~np.isnan(values)]
    if len(np.unique(rest)) <= 10:
        return False
    return bool(rest.min() > rest.std() / 2 and rest.mean() > 3 * rest.std())


def empty_cells(reader: Reader, reading: Reading, rows: Rows) -> tuple[pd.DataFrame, pd.Series]:
    """Count each domain's empty cells, in the columns that have any, and each domain's rows."""
    u, domains, counts = rows.u.numpy(), rows.domains, {}
    for field in reader.fields[:MAX_COUNTED_COLUMNS]:
        if (empty := reading.gaps(field, slice(None))[0]).any():
            counts[field.name] = np.bincount(u[empty], minlength=len(domains))
    return pd.DataFrame(counts, domains), pd.Series(np.bincount(u, minlength=len(domains)), domains)


def missing_by_domain(
    parts: list[tuple[pd.DataFrame, pd.Series]],
) -> dict[str, dict[str, list[int]]]:
    """Add up several results of `empty_cells`, as [empty, rows] by column and domain."""
    empty, rows = (pd.concat(own).groupby(level=0).sum() for own in zip(*parts, strict=True))
    return {
        str(name): {str(domain): [int(n), int(rows[domain])] for domain, n in counts.items() if n}
        for name, counts in empty.items()
    }
