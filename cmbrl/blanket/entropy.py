"""The paper's independence test, Eq. 3 to 5: I(y; z_i | C) = H(y | C) - H(y | C, z_i)."""

from functools import cache

import torch
from torch import Tensor

from cmbrl.blanket.search import Evidence
from cmbrl.nn.likelihoods import log_likelihood, mixture_entropy
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve, Schedule, crossfit
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HIDDEN = 128
OUTER_ROWS = 1_000
INNER_DRAWS = 64
"""Eq. 5 sums over all pairs of rows. Both sums are subsampled."""


class EntropyTest:
    """Estimates the conditional mutual information from one predictor p(y | z).

    p(y | C) is that predictor's mean, with the latents outside C taken from other rows (donors).
    The estimate can be negative and has no p-value.
    """

    def __init__(self, network: MLP, rows: Rows, folds: Folds, seed: int) -> None:
        self.network, self.rows = network, rows
        generator = torch_generator(seed, "eq5")
        outer = folds.training[0][:OUTER_ROWS]
        shape = (INNER_DRAWS, len(outer))
        donors = torch.randint(len(rows), shape, generator=generator)
        if rows.weight is not None:
            drawn = torch.multinomial(rows.weight.cpu(), donors.numel(), True, generator=generator)
            donors = drawn.view(shape)
            outer = donors[0].roll(1)
        self.z, self.donors = rows.x[outer], donors.to(rows.x.device)
        self.entropy = cache(self._entropy)

    @staticmethod
    def train(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
        """Train p(y | z). The test uses the first member. Held-out rows only stop the training."""

        def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
            return rows.weighted(-log_likelihood(network(rows.x[batch]), rows.y[batch]), batch)

        sizes = [rows.x.shape[1], HIDDEN, HIDDEN, rows.classes or 2]
        start = MLP(sizes, torch_generator(seed, "entropy predictor"), members=folds.count)
        return crossfit(start, row_loss, folds, Schedule("Phase II predictor", max_steps), seed)

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        """Compute Eq. 3."""
        return Evidence(self.entropy(given) - self.entropy(given | {latent}))

    def _entropy(self, given: frozenset[int]) -> float:
        """Estimate H(y | C) by Monte Carlo (Eq. 4 and 5)."""
        known = torch.tensor([i in given for i in range(self.z.shape[1])], device=self.z.device)
        weight, bias = self.network.weights[0][0], self.network.biases[0][0]
        # The first layer is a sum of the row's own part and the donor's, each computed once.
        own = torch.addmm(bias, self.z, weight * known[:, None])
        donated = self.rows.x @ (weight * ~known[:, None])
        first_layers = (donated.index_select(0, donors).add_(own) for donors in self.donors)
        outputs = torch.stack([self.network.after_first_layer(part, 0) for part in first_layers])
        return mixture_entropy(outputs, self.rows.classes).mean().item()
