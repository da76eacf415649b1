"""Least squares on any subset of the latents, from one Gram matrix."""

from functools import cached_property

import torch
from torch import Tensor


class SubsetRegression:
    """With weights, each row of a residual comes multiplied by `root`, the root of its weight."""

    def __init__(self, z: Tensor, weight: Tensor | None = None) -> None:
        self.weight = weight if weight is None else weight / weight.mean()
        self.root = 1.0 if self.weight is None else self.weight.sqrt()
        self.columns = self._centred(z.double()).contiguous()
        gram = self.columns @ self.columns.T
        # The faint ridge lets a subset hold duplicate and constant columns.
        self.gram = gram + torch.diag(1e-8 * gram.diagonal() + 1e-8)
        self._single = self.columns.float()

    @cached_property
    def _precision(self) -> Tensor:
        return torch.linalg.inv(self.gram)

    def latent_residual(self, latent: int, given: frozenset[int]) -> Tensor:
        """What those latents and a constant leave of another one, to double precision."""
        weights = self._weights(self.gram[:, [latent]], given)[:, 0]
        index = self._read(given)
        return self.columns[latent] - weights[index] @ self.columns[index]

    def residuals(self, values: Tensor, given: frozenset[int]) -> Tensor:
        """What they leave of each column of `values`, to single precision, which is faster."""
        rows, index = self._centred(values).float().contiguous(), self._read(given)
        columns, products = self._single[index], self.gram.new_zeros(len(self.gram), len(rows))
        products[index] = (rows @ columns.T).T.double()
        weights = self._weights(products, given)[index].T.float().contiguous()
        return torch.addmm(rows, weights, columns, alpha=-1).T.double()

    def _centred(self, values: Tensor) -> Tensor:
        """Give a row for each column."""
        if self.weight is None:
            return (values - values.mean(0)).T
        return (values - (values * self.weight[:, None]).mean(0)).T * self.root

    def _read(self, given: frozenset[int]) -> list[int] | slice:
        """Copying many columns out costs more than reading all of them in place."""
        return sorted(given) if 3 * len(given) < len(self.gram) else slice(None)

    def _weights(self, products: Tensor, given: frozenset[int]) -> Tensor:
        """From each latent's products with the values. Those outside the set get zero."""
        others = [i for i in range(len(self.gram)) if i not in given]
        if len(given) <= len(others):
            index, weights = sorted(given), torch.zeros_like(products)
            weights[index] = torch.linalg.solve(self.gram[index][:, index], products[index])
            return weights
        # The fit on all latents, moved so that the others' weights are zero.
        weights, precision = self._precision @ products, self._precision[:, others]
        weights -= precision @ torch.linalg.solve(precision[others], weights[others])
        weights[others] = 0
        return weights
