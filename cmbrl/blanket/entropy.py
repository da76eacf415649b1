"""The paper's statistic, Eq. 3 to 5: I(y; z_i | C) = H(y | C) - H(y | C, z_i)."""

from functools import cache

import torch
from torch import Tensor

from cmbrl.blanket.evidence import Evidence
from cmbrl.nn.crossfit import Curve, Schedule, crossfit
from cmbrl.nn.folds import Folds
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.rows import Rows
from cmbrl.runtime import torch_generator

HIDDEN = 128
OUTER_ROWS = 1_000
INNER_DRAWS = 64
"""Eq. 5 sums over all pairs of rows. Both sums are subsampled."""


class EntropyTest:
    """Averages one predictor p(y | z) over the latents outside C, as other rows have them.

    The estimate can be negative and has no p-value.
    """

    def __init__(self, network: MLP, rows: Rows, folds: Folds, seed: int) -> None:
        self.network, self.likelihood = network, likelihood_for(rows.classes)
        self.z = rows.x[folds.training[0][:OUTER_ROWS]]
        shape = (INNER_DRAWS, len(self.z))
        self.donors = rows.x[
            torch.randint(len(rows), shape, generator=torch_generator(seed, "eq5"))
        ]
        self.entropy = cache(self._entropy)

    @staticmethod
    def train(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
        """The statistic uses the first member. Its held-out fold only stops the training."""
        likelihood = likelihood_for(rows.classes)

        def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
            return -likelihood.log_prob(network(rows.x[batch]), rows.y[batch])

        sizes = [rows.x.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
        start = MLP(sizes, torch_generator(seed, "entropy predictor"), members=folds.count)
        return crossfit(start, row_loss, folds, Schedule("Phase II predictor", max_steps), seed)

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        return Evidence(self.entropy(given) - self.entropy(given | {latent}))

    def _entropy(self, given: frozenset[int]) -> float:
        known = torch.tensor([i in given for i in range(self.z.shape[1])], device=self.z.device)
        outputs = [self.network(torch.where(known, self.z, donor), 0) for donor in self.donors]
        return self.likelihood.mixture_entropy(torch.stack(outputs)).mean().item()
