"""Count the empty cells of each column in each domain, for the report."""

import numpy as np
import pandas as pd

from cmbrl.inputs.reader import Reader, Reading
from cmbrl.utils.rows import Rows

MAX_COLUMNS = 2_048


def empty_cells(reader: Reader, reading: Reading, rows: Rows) -> tuple[pd.DataFrame, pd.Series]:
    """Count by domain the empty cells of the columns that have any, and all the rows."""
    u, size, counts = rows.u.numpy(), len(rows.domains), {}
    for field in reader.fields[:MAX_COLUMNS]:
        if (empty := reading.gaps(field, slice(None))[0]).any():
            counts[field.name] = np.bincount(u[empty], minlength=size)
    return pd.DataFrame(counts, rows.domains), pd.Series(
        np.bincount(u, minlength=size), rows.domains
    )


def missing_by_domain(
    parts: list[tuple[pd.DataFrame, pd.Series]],
) -> dict[str, dict[str, list[int]]]:
    """Add up the counts of the training, validation and unseen rows."""
    empty, rows = (pd.concat(own).groupby(level=0).sum() for own in zip(*parts, strict=True))
    return {
        str(name): {str(domain): [int(n), int(rows[domain])] for domain, n in counts.items() if n}
        for name, counts in empty.items()
    }
