"""Weighted regressions on the CPU, mostly to adjust some values for the label."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.utils.groups import Groups
from cmbrl.utils.linear import ridge
from cmbrl.utils.rows import Rows

LABEL_BINS = 6
"""Where classes are needed, a number is cut into this many bins of equal size."""


def weights_of(rows: Rows) -> Tensor:
    """Give each row's share of the total weight, in double precision."""
    weight = torch.ones_like(rows.u) if rows.weight is None else rows.weight
    return weight.double() / weight.double().sum()


def bin_borders(y: Tensor, count: int = LABEL_BINS) -> Tensor:
    """Find the quantiles that cut numbers into bins. Ties make fewer bins, and none is empty.

    >>> bin_borders(torch.tensor([0, 0, 0, 0, 1, 2]), 3)
    tensor([0, 1])
    """
    y = y.sort().values
    borders = y[torch.arange(1, count) * len(y) // count].unique()
    if borders[0] == y[-1]:
        return y[y < y[-1]][-1:]
    return borders[borders < y[-1]]


def label_indicators(rows: Rows) -> Tensor:
    """Give an indicator of each class that occurs, or of each bin of a number."""
    y = rows.y.cpu()
    if rows.classes is None:
        y = torch.bucketize(y, bin_borders(y))
    return one_hot(y.unique(return_inverse=True)[1]).float()


def label_columns(rows: Rows) -> Tensor:
    """Give those indicators, and a number itself too."""
    indicators = label_indicators(rows)
    return indicators if rows.classes else torch.cat([indicators, rows.y.cpu()[:, None]], 1)


def coefficients(values: Tensor, given: Tensor, rows: Rows) -> Tensor:
    """Regress `values` on `given` under the rows' weights, without an intercept."""
    root = weights_of(rows).cpu().sqrt()[:, None]
    return ridge(root * given, root * values).to(values)


def within_label(values: Tensor, rows: Rows) -> Tensor:
    """Subtract from each column what the label explains of it."""
    given = label_columns(rows).to(values)
    return values - given @ coefficients(values, given, rows)


def variance_of(values: Tensor, rows: Rows) -> float:
    """Add up the columns' variances, under the rows' weights."""
    weight, values = weights_of(rows).cpu(), values.double()
    return float(weight @ (values - weight @ values).square().sum(1))


def r_squared(values: Tensor, given: Tensor, rows: Rows) -> float:
    """Give the share of the variance of `values` that a regression on `given` explains."""
    weight = weights_of(rows).cpu()
    values, given = (own.double() - weight @ own.double() for own in (values, given))
    total = variance_of(values, rows)
    if total < 1e-12:
        return 0.0
    return variance_of(given @ coefficients(values, given, rows), rows) / total


def correlations(first: Tensor, second: Tensor, rows: Rows) -> Tensor:
    """Correlate centred columns pair by pair, under the rows' weights."""
    root = weights_of(rows).sqrt()[:, None]
    return torch.cosine_similarity(root * first, root * second, dim=0)


def z_scores(first: Tensor, second: Tensor, rows: Rows) -> Tensor:
    """Give those correlations in standard errors. Groups and weights count as fewer rows."""
    weight, products = weights_of(rows), (first * second).double()
    inflation = Groups(rows.group).design_effect(weight[:, None] * (products - weight @ products))
    return correlations(first, second, rows) / (weight.square().sum() * inflation).sqrt()
