"""Least squares on any subset of the latents, from one Gram matrix."""

from functools import cached_property

import torch
from torch import Tensor


class SubsetRegression:
    def __init__(self, z: Tensor) -> None:
        self.columns = (z.double() - z.double().mean(0)).T.contiguous()
        gram = self.columns @ self.columns.T
        # The faint ridge lets a subset hold duplicate and constant columns.
        self.gram = gram + torch.diag(1e-8 * gram.diagonal() + 1e-8)

    @cached_property
    def _precision(self) -> Tensor:
        return torch.linalg.inv(self.gram)

    def residuals(self, values: Tensor, given: frozenset[int]) -> Tensor:
        """What those latents and a constant leave of each column of `values`."""
        values = values - values.mean(0)
        others = [i for i in range(len(self.gram)) if i not in given]
        if len(given) <= len(others):
            index = sorted(given)
            columns = self.columns[index]
            weights = torch.linalg.solve(self.gram[index][:, index], columns @ values)
        else:
            # The fit on all latents, moved so that the others' weights are zero.
            columns, precision = self.columns, self._precision[:, others]
            weights = self._precision @ (columns @ values)
            weights -= precision @ torch.linalg.solve(precision[others], weights[others])
            weights[others] = 0
        return values - (weights.T @ columns).T
