"""The paper's independence test, Eq. 3 to 5: I(y; z_i | C) = H(y | C) - H(y | C, z_i)."""

from functools import cache

import torch
from torch import Tensor

from cmbrl.blanket.evidence import Evidence
from cmbrl.nn.likelihoods import likelihood_for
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
        self.layers = [(weight[0], bias[0]) for weight, bias in network.layers()]
        self.likelihood = likelihood_for(rows.classes)
        self.pool = rows.x
        outer = folds.training[0][:OUTER_ROWS]
        shape = (INNER_DRAWS, len(outer))
        generator = torch_generator(seed, "eq5")
        self.donors = torch.randint(len(rows), shape, generator=generator).to(rows.x.device)
        if rows.weight is not None:
            drawn = torch.multinomial(
                rows.weight.cpu(), self.donors.numel(), True, generator=generator
            )
            self.donors = drawn.view(shape).to(rows.x.device)
            outer = self.donors[0].roll(1)
        self.z = rows.x[outer]
        self.entropy = cache(self._entropy)

    @staticmethod
    def train(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
        """Train p(y | z). The test uses the first member. Held-out rows only stop the training."""
        likelihood = likelihood_for(rows.classes)

        def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
            return rows.weighted(-likelihood.log_prob(network(rows.x[batch]), rows.y[batch]), batch)

        sizes = [rows.x.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
        start = MLP(sizes, torch_generator(seed, "entropy predictor"), members=folds.count)
        return crossfit(start, row_loss, folds, Schedule("Phase II predictor", max_steps), seed)

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        """Compute Eq. 3."""
        return Evidence(self.entropy(given) - self.entropy(given | {latent}))

    def _entropy(self, given: frozenset[int]) -> float:
        """Estimate H(y | C) by Monte Carlo (Eq. 4 and 5)."""
        known = torch.tensor([i in given for i in range(self.z.shape[1])], device=self.z.device)
        (first, first_bias), (second, second_bias), (last, last_bias) = self.layers
        # The first layer is a sum of the row's own part and the donor's, each computed once.
        own = torch.addmm(first_bias, self.z, first * known[:, None])
        donated = self.pool @ (first * ~known[:, None])
        last = last.T.contiguous()
        outputs = []
        for donors in self.donors:
            hidden = donated.index_select(0, donors).add_(own).relu_()
            outputs.append(last @ torch.addmm(second_bias, hidden, second).relu_().T)
        return self.likelihood.mixture_entropy(torch.stack(outputs).mT + last_bias).mean().item()
