"""The default test: held out, conditional, and with a p-value.

One cross-fitted predictor is trained with random input masks, so it serves every conditioning set
without a refit. Two tests read it, and the smaller p-value is doubled:

- Does z_i raise the held-out log-likelihood more than a draw of z_i given C? This sees any kind of
  dependence that the predictor has learnt, such as XOR or a square.
- Do the residuals of y and z_i given C covary? This is Shah and Peters' generalised covariance
  measure, which is stronger for monotone effects and blind to the others.
"""

from functools import lru_cache

import torch
from scipy import stats
from torch import Tensor

from cmbrl.blanket.evidence import Evidence
from cmbrl.data.rows import Rows
from cmbrl.nn.crossfit import Curve, Folds, Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.runtime import torch_stream

HIDDEN = 128
REDUNDANT = 1e-6
"""A latent with less than this share of its variance left, given C, is a function of C."""
MAX_GAIN = 5.0
"""Nats per row. Clipping is symmetric, so the null still holds, and no single row dominates."""
CROSSFIT_VARIANCE = 2.0
"""Each fold is scored by a model of the others, so the folds' gains are correlated. A pair of rows
then counts twice, once in each role, which at most doubles the variance of the mean gain."""


def _masked(z: Tensor, mask: Tensor) -> Tensor:
    """The predictor's input: the known latents, and which ones are unknown."""
    return torch.cat([z * mask, (1 - mask).expand_as(z)], -1)


class HeldOutTest:
    def __init__(self, network: MLP, rows: Rows, folds: Folds, seed: int) -> None:
        self.network, self.rows, self.folds, self.seed = network, rows, folds, seed
        self.likelihood = likelihood_for(rows.classes)
        self.centred = rows.x.double() - rows.x.double().mean(0)
        self.gram = self.centred.T @ self.centred
        # Consecutive tests share one of their two sets.
        self._output = lru_cache(maxsize=8)(lambda known: self._predict(rows.x, known))

    @staticmethod
    def train(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
        likelihood = likelihood_for(rows.classes)

        def row_loss(network: MLP, batch: Tensor, stream: torch.Generator) -> Tensor:
            z = rows.x[batch]
            draw = torch.rand((*batch.shape, z.shape[-1] + 1), generator=stream, device=z.device)
            # Each row has its own masking rate, usually low: most tests know most of the blanket.
            mask = (draw[..., 1:] > draw[..., :1] ** 2).float()
            return -likelihood.log_prob(network(_masked(z, mask)), rows.y[batch])

        sizes = [2 * rows.x.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
        stream = torch_stream(seed, "masked predictor")
        start = MLP(sizes, stream, members=folds.count, zero_output=True)
        return crossfit(start, row_loss, folds, Schedule("Phase II predictor", max_steps), seed)

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        output = self._output(given)
        y_residual = self.likelihood.residual(output, self.rows.y).double()
        # Whatever of y's residual C still explains linearly is only noise to the covariance test.
        residuals = self._residuals(torch.cat([self.centred[:, [latent]], y_residual], 1), given)
        z_residual, y_residual = residuals[:, 0], residuals[:, 1:]
        if z_residual.square().sum() <= REDUNDANT * self.gram[latent, latent]:
            return Evidence(0.0, 1.0)

        known = given | {latent}
        stream = torch_stream(self.seed, "draw", latent, sorted(given))
        permuted = z_residual[torch.randperm(len(z_residual), generator=stream)]
        drawn = self.rows.x.clone()
        drawn[:, latent] += permuted - z_residual
        with_real, with_draw, without = (
            self.likelihood.log_prob(outputs, self.rows.y).double()
            for outputs in (self._output(known), self._predict(drawn, known), output)
        )
        p_gain = _gain_p_value(with_real - with_draw)
        p_covariance = _covariance_p_value(y_residual * z_residual[:, None])
        return Evidence((with_real - without).mean().item(), min(2 * p_gain, 2 * p_covariance, 1.0))

    def held_out_loss(self, known: frozenset[int]) -> float:
        return -self.likelihood.log_prob(self._output(known), self.rows.y).mean().item()

    def _predict(self, z: Tensor, known: frozenset[int]) -> Tensor:
        mask = z.new_tensor([i in known for i in range(z.shape[1])])
        return out_of_fold(self.network, lambda rows: _masked(z[rows], mask), self.folds)

    def _residuals(self, values: Tensor, given: frozenset[int]) -> Tensor:
        """What least squares on the given latents leaves of each column."""
        values = values - values.mean(0)
        index = torch.tensor(sorted(given), dtype=torch.long, device=values.device)
        gram = self.gram[index][:, index]
        # The faint ridge lets C hold duplicate and constant columns.
        gram = gram + torch.diag(1e-9 * gram.diagonal() + 1e-12)
        weights = values.new_zeros(len(self.gram), values.shape[1])
        weights[index] = torch.linalg.solve(gram, (self.centred.T @ values)[index])
        return values - self.centred @ weights


def _gain_p_value(gains: Tensor) -> float:
    """One-sided: is the mean gain above zero?"""
    gains = gains.clamp(-MAX_GAIN, MAX_GAIN)
    spread = (CROSSFIT_VARIANCE * gains.square().sum()).sqrt().item()
    return float(stats.norm.sf(gains.sum().item() / spread)) if spread > 0 else 1.0


def _covariance_p_value(products: Tensor) -> float:
    """The score test that every column of `products` has mean zero."""
    total = products.sum(0)
    statistic = total @ torch.linalg.pinv(products.T @ products, hermitian=True) @ total
    return float(stats.chi2.sf(statistic.item(), len(total)))
