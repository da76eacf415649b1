"""Notes on training rows that would make a model look better than it is."""

import numpy as np
import pandas as pd
import torch

from cmbrl.errors import listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.outliers import zeros_look_missing
from cmbrl.inputs.reader import Reader
from cmbrl.utils.groups import MIN_GROUPS
from cmbrl.utils.rows import Rows

SAMPLE_ROWS = 2_000


def training_notes(rows: Rows, reader: Reader, remarks: dict[int, str]) -> list[str]:
    """List what the user should know about the scaled training rows.

    `remarks` are the scaler's, by column.
    """
    names, groups = reader.names, len(rows.group.unique())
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
    if groups < min(MIN_GROUPS, len(rows)):
        notes.append(
            f"There are only {groups} training groups, so the blanket's tests count rows, and "
            "their p-values are too small."
        )
    return notes


def zero_notes(values: Array, rows: Rows, reader: Reader) -> list[str]:
    """Name the columns whose zeros may stand for "missing", and the domain that has most."""
    if reader.sources is None or rows.hints.channels is not None:
        return []
    notes, sample = [], values[:: len(values) // (10 * SAMPLE_ROWS) + 1]
    for column, name in enumerate(reader.names):
        if zeros_look_missing(sample[:, column]):
            zero = pd.Series(values[:, column] == 0)
            shares = zero.groupby(rows.u.numpy()).mean()
            where = f", and {shares.max():.0%} of those of {rows.domains[shares.idxmax()]!r}"
            notes.append(
                f"Column {name!r} is 0 in {zero.sum():,} training rows{where * (len(shares) > 1)}. "
                "That lies far from its other values, and may be a code for 'missing'. It is read "
                "as a number. If it is missing, empty its cells."
            )
    return notes


def _domain_markers(rows: Rows, sources: list[int]) -> list[int]:
    """List the user's columns that are constant within each domain, and differ between them."""
    domains, first, position = np.unique(rows.u, return_index=True, return_inverse=True)
    if not 2 <= len(domains) <= len(rows) / 2:
        return []
    typical, constant = rows.x[first], torch.arange(rows.x.shape[1])
    for part in torch.arange(len(rows)).split(SAMPLE_ROWS):
        same = rows.x[part[:, None], constant] == typical[:, constant][position[part.numpy()]]
        constant = constant[same.all(0)]
    columns = pd.DataFrame({"constant": False, "differs": (typical != typical[0]).any(0).numpy()})
    columns.loc[constant.numpy(), "constant"] = True
    by_source = columns.groupby(np.array(sources)).agg({"constant": "all", "differs": "any"})
    return list(by_source.index[by_source.all(axis=1)])
