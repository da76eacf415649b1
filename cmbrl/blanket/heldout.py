"""The default independence test, which is scored on held-out rows and gives a p-value.

One cross-fitted predictor is trained with random input masks, so it serves every conditioning set
without a refit. Two tests use it, and are combined by Bonferroni's correction:

- Does z_i raise the held-out log-likelihood more than a draw of z_i given C? This sees any kind of
  dependence that the predictor has learnt, such as XOR or a square.
- Do the residuals of y and z_i given C covary? This is Shah and Peters' generalised covariance
  measure, which is stronger for monotone effects and blind to the others.

Both sum the rows of each group first, so that a patient's ten visits count as one patient.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from cmbrl.blanket.conditionals import MaskedOutputs, SubsetRegression, train_masked
from cmbrl.blanket.evidence import Evidence
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.utils.folds import Folds
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

REDUNDANT = 1e-6
"""A latent with less than this share of its variance left, given C, is a function of C."""
MAX_GAIN = 5.0
"""Nats per row. Clipping is symmetric, so the null still holds, and no single row dominates."""
CROSSFIT_VARIANCE = 2.0
"""Each fold is scored by a model of the others, so the folds' gains are correlated. A pair of rows
then counts twice, once in each role, which at most doubles the variance of the mean gain."""


class _Given(NamedTuple):
    """What all tests with one conditioning set share."""

    first_layer: list[Tensor]
    log_prob: Tensor
    y_residual: Tensor
    prediction: Tensor
    """An orthonormal basis of what the predictor adds to a linear fit on the set."""


class HeldOutTest:
    """Tests a latent with the network of `train`, on the rows that each member has not seen."""

    train = staticmethod(train_masked)

    def __init__(self, network: MLP, rows: Rows, folds: Folds, seed: int) -> None:
        self.rows = rows.take(torch.cat(folds.held_out))
        self.seed = seed
        self.likelihood = likelihood_for(rows.classes)
        self.masked = MaskedOutputs(network, self.rows.x, [len(fold) for fold in folds.held_out])
        self.groups = Groups.at_least(MIN_GROUPS, self.rows.group)
        self.regression = SubsetRegression(self.rows.x, self.rows.weight)
        self._given = lru_cache(maxsize=2)(self._fit_given)

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        z_residual = self.regression.latent_residual(latent, given)
        if z_residual.square().sum() <= REDUNDANT * self.regression.gram[latent, latent]:
            return Evidence(0.0, 1.0)
        shared = self._given(given)
        generator = torch_generator(self.seed, "draw", latent, sorted(given))
        unweighted = z_residual / self.regression.root
        real = self.masked.columns[latent]
        values = torch.stack(
            [real, real + (self._draw(unweighted, generator) - unweighted).float()]
        )
        outputs = self.masked.outputs_with(shared.first_layer, latent, values)
        with_real, with_draw = self.likelihood.log_prob(outputs, self.rows.y.expand(2, -1)).double()
        gains = self.rows.weighted((with_real - with_draw).clamp(-MAX_GAIN, MAX_GAIN))
        p_gain = _gain_p_value(self.groups.sums(gains))
        z_residual = z_residual - shared.prediction @ (shared.prediction.T @ z_residual)
        products = self.groups.sums(shared.y_residual * z_residual[:, None])
        statistic = _score_statistic(products)
        p_covariance = float(special.chdtrc(products.shape[1], statistic))
        # For a small effect, each of these is about twice the information.
        if p_gain < p_covariance:
            doubled = gains.mean().item()
        else:
            doubled = statistic / self._effective_rows()
        estimate = self._mean(with_real - shared.log_prob)
        return Evidence(estimate, min(2 * p_gain, 2 * p_covariance, 1.0), doubled / 2)

    def held_out_loss(self, known: frozenset[int]) -> float:
        """Compute the negative log-likelihood of y, given those latents."""
        return -self._mean(self._given(known).log_prob)

    def _effective_rows(self) -> float:
        weight = self.regression.weight
        return len(self.rows) / (1 if weight is None else weight.square().mean().item())

    def _mean(self, values: Tensor) -> float:
        weight = self.regression.weight
        return (values if weight is None else values * weight).mean().item()

    def _draw(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """Shuffle the values, or with weights draw from them."""
        if self.rows.weight is None:
            return values[torch.randperm(len(values), generator=generator)]
        weight = self.rows.weight.cpu()
        return values[torch.multinomial(weight, len(values), True, generator=generator)]

    def _fit_given(self, given: frozenset[int]) -> _Given:
        """Regress y on the given latents and on the network's prediction from them.

        Its residual is then no noisier than that of the better of the two.
        """
        first_layer = self.masked.first_layer(given)
        output = self.masked.outputs(first_layer)
        columns = [part.float() for part in self.likelihood.observed_and_mean(output, self.rows.y)]
        y, mean = self.regression.residuals(torch.cat(columns, 1), given).chunk(2, 1)
        basis, strengths, _ = torch.linalg.svd(mean, full_matrices=False)
        basis = basis * (strengths > REDUNDANT * len(y) ** 0.5)
        log_prob = self.likelihood.log_prob(output, self.rows.y).double()
        return _Given(first_layer, log_prob, y - basis @ (basis.T @ y), basis)


def _gain_p_value(gains: Tensor) -> float:
    """Test whether the mean gain is above zero."""
    spread = (CROSSFIT_VARIANCE * gains.square().sum()).sqrt().item()
    return float(special.ndtr(-gains.sum().item() / spread)) if spread > 0 else 1.0


def _score_statistic(products: Tensor) -> float:
    """Compute a statistic that is chi-squared if every column has a mean of zero."""
    total = products.sum(0)
    statistic = total @ torch.linalg.pinv(products.T @ products, hermitian=True) @ total
    return max(float(statistic), 0)
