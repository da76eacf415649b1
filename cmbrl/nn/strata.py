"""Stratify rows by label and domain, the (y, u) on which the prior p(z | y, u) conditions."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cmbrl.utils.rows import Rows

LABEL_BINS = 4
"""A number is cut at its quantiles into this many classes."""
PRIOR_ROWS = 10
"""A stratum's mean and covariance are shrunk to the pooled ones, as if by so many rows."""


@dataclass(frozen=True)
class Strata:
    """A partition of the rows, with the covariance of their residuals in each part."""

    index: Tensor
    """Each row's stratum."""
    shares: Tensor
    """Each stratum's share of the weight."""
    covariances: Tensor
    """(strata, columns, columns)."""

    @classmethod
    def of(cls, residuals: Tensor, by: Tensor, weight: Tensor) -> Self:
        index = by.unique(return_inverse=True)[1]
        scaled = (residuals * weight.sqrt()[:, None])[index.argsort(stable=True)]
        sums = torch.stack([part.T @ part for part in scaled.split(index.bincount().tolist())])
        shares = index.bincount(weight)
        prior = PRIOR_ROWS * weight.square().sum()
        covariances = (sums + prior * sums.sum(0)) / (shares + prior)[:, None, None]
        return cls(index, shares, covariances + 1e-6 * torch.eye(residuals.shape[1]))

    def variances(self, matrix: Tensor) -> Tensor:
        """Compute the variances of the latents `residuals @ matrix`, as (strata, latents)."""
        return (self.covariances @ matrix * matrix).sum(1)


def stratum_of(rows: Rows) -> Tensor:
    """Number each combination of class and domain."""
    return label_classes(rows) * len(rows.domains) + rows.u


def residuals_of(rows: Rows) -> Tensor:
    """Subtract the mean given (y, u) from x."""
    weight = weights_of(rows)
    residuals = rows.x.double() - weight @ rows.x.double()
    if rows.classes is None:
        y = rows.y.double() - weight @ rows.y.double()
        slopes = (weight * y) @ residuals / (weight @ y.square()).clamp(min=1e-12)
        residuals = residuals - torch.outer(y, slopes)
    for by in (label_classes(rows), rows.u, stratum_of(rows)):
        residuals = residuals - means_by(by, residuals, weight)
    return residuals


def weights_of(rows: Rows) -> Tensor:
    """Give each row's share of the total weight, in double precision."""
    weight = torch.ones_like(rows.u) if rows.weight is None else rows.weight
    return weight.double() / weight.double().sum()


def label_classes(rows: Rows) -> Tensor:
    """Return each row's class, or for a numeric label its quantile bin."""
    if rows.classes is not None:
        return rows.y
    cuts = rows.y.sort().values[torch.arange(1, LABEL_BINS) * len(rows) // LABEL_BINS]
    return torch.bucketize(rows.y, cuts)


def means_by(index: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """Give each row the mean of those with its index, shrunk towards zero."""
    shares = index.bincount(weight) + PRIOR_ROWS * weight.square().sum()
    sums = values.new_zeros(len(shares), values.shape[1])
    return (sums.index_add_(0, index, values * weight[:, None]) / shares[:, None])[index]
