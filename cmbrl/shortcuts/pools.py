"""Which domains are compared. Small ones are pooled, and share a slope but not an intercept."""

import torch
from torch import Tensor

from cmbrl.utils.rows import Rows

MIN_ROWS = 10
"""A domain stands alone if it has this many rows, or groups, outside its largest class."""
MIN_POOLED_ROWS = 5
"""The other domains are tested together if they have this many."""


def subjects(rows: Rows) -> Tensor:
    """Number each domain's groups from 0. In a domain that is one subject, each row is a group."""
    key = rows.u * (int(rows.group.max()) + 1) + rows.group
    distinct, index = key.unique(return_inverse=True)
    counts = (distinct // (int(rows.group.max()) + 1)).bincount()
    own = len(distinct) + torch.arange(len(rows), device=index.device)
    return torch.where(counts[rows.u] > 1, index, own).unique(return_inverse=True)[1]


def pools_of(rows: Rows) -> list[list[int]]:
    """List the domains of each pool. A domain whose label never varies is in none."""
    subject, counts = subjects(rows), {}
    for domain in rows.u.unique().tolist():
        y = rows.y[here := rows.u == domain]
        counts[domain] = len(subject[here][y != y.mode().values].unique())
    pools = [[domain] for domain, count in counts.items() if count >= MIN_ROWS]
    small = [domain for domain, count in counts.items() if 0 < count < MIN_ROWS]
    return pools + [small] * (sum(counts[domain] for domain in small) >= MIN_POOLED_ROWS)
