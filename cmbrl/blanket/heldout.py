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

from cmbrl.blanket.search import Evidence
from cmbrl.nn.likelihoods import log_likelihood
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve, Schedule, crossfit, rows_at
from cmbrl.utils.folds import Folds
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.outputs import observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HIDDEN = 64
REDUNDANT = 1e-6
"""A latent with less than this share of its variance left, given C, is a function of C."""
MAX_GAIN = 5.0
"""Nats per row. Clipping is symmetric, so the null still holds, and no single row dominates."""
CROSSFIT_VARIANCE = 2.0
"""Each fold is scored by a model of the others, so the folds' gains are correlated. A pair of rows
then counts twice, once in each role, which at most doubles the variance of the mean gain."""


def masked_input(z: Tensor, mask: Tensor) -> Tensor:
    """Join the known latents with an indicator of each unknown one."""
    return torch.cat([z * mask, (1 - mask).expand_as(z)], -1)


def _random_bytes(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a number from 0 to 255 for each value, with an eighth as many draws as torch.rand."""
    words = like.new_empty((*like.shape[:-1], -(-like.shape[-1] // 8)), dtype=torch.int64)
    words.random_(-(2**63), None, generator=generator)
    return words.view(torch.uint8)[..., : like.shape[-1]].float()


def train_masked(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
    """Train p(y | known latents) on each fold, with a random set of latents masked in each row."""

    def row_loss(network: MLP, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = rows_at(rows.x, batch)
        # Each row has its own masking rate, usually low: most tests know most of the blanket.
        rate = torch.rand((*batch.shape, 1), generator=generator, device=z.device) ** 2
        mask = (_random_bytes(z, generator) - (256 * rate - 1.5).floor()).clamp_(0, 1)
        output = network(masked_input(z, mask))
        return rows.weighted(-log_likelihood(output, rows.y[batch]), batch)

    sizes = [2 * rows.x.shape[1], HIDDEN, HIDDEN, rows.classes or 2]
    generator = torch_generator(seed, "masked predictor")
    start = MLP(sizes, generator, members=folds.count, zero_output=True)
    rate = min(0.15 / sizes[0] ** 0.5, 0.02)  # A wider layer needs smaller steps.
    schedule = Schedule("Phase II predictor", max_steps, 256, rate, patience=100)
    return crossfit(start, row_loss, folds, schedule, seed)


class MaskedOutputs:
    """The masked network's out-of-fold outputs, for rows that are sorted by fold.

    The first layer is linear, so a set of known latents is computed from the empty set or the full
    one, whichever is nearer. One more latent then adds one outer product.
    """

    def __init__(self, network: MLP, z: Tensor, fold_sizes: list[int]) -> None:
        self.network, self.sizes = network, fold_sizes
        self.columns = z.T.contiguous()
        self.on_value, self.on_unknown = network.weights[0].chunk(2, 1)
        self.everything = self._shifted(network.biases[0], list(range(z.shape[1])), 1)

    def first_layer(self, known: frozenset[int]) -> list[Tensor]:
        """Compute each fold's first layer, before its activation."""
        unknown = [i for i in range(len(self.columns)) if i not in known]
        flags = self.on_unknown[:, unknown].sum(1, keepdim=True)
        if len(known) <= len(unknown):
            return self._shifted(self.network.biases[0] + flags, sorted(known), 1)
        starts = [full + flag for full, flag in zip(self.everything, flags, strict=True)]
        return self._shifted(starts, unknown, -1)

    def outputs(self, first_layer: list[Tensor]) -> Tensor:
        parts = enumerate(first_layer)
        return torch.cat([self.network.after_first_layer(part.clone(), k) for k, part in parts])

    def outputs_with(self, first_layer: list[Tensor], latent: int, values: Tensor) -> Tensor:
        """Compute the outputs once that latent is known too, and has those values."""
        found = []
        for k, own in enumerate(values.split(self.sizes)):
            part = first_layer[k] - self.on_unknown[k, latent]
            part.addcmul_(own[:, None], self.on_value[k, latent])
            found.append(self.network.after_first_layer(part, k))
        return torch.cat(found)

    def _shifted(
        self, starts: Tensor | list[Tensor], latents: list[int], sign: int
    ) -> list[Tensor]:
        """Add those latents' part of the first layer to each fold's start, or subtract it."""
        folds = enumerate(self.columns[latents].split(self.sizes, 1))
        return [
            torch.addmm(starts[k], z.T, self.on_value[k, latents], alpha=sign) for k, z in folds
        ]


class SubsetRegression:
    """Least squares on any subset of the latents, from one Gram matrix.

    With weights, each row of a residual is multiplied by `root`, the square root of its weight.
    """

    def __init__(self, z: Tensor, weight: Tensor | None = None) -> None:
        self.weight = z.new_ones(len(z)) if weight is None else weight / weight.mean()
        self.root = self.weight.sqrt()
        self.columns = self._centred(z.double())
        gram = self.columns @ self.columns.T
        # The faint ridge lets a subset hold duplicate and constant columns.
        self.gram = gram + torch.diag(1e-8 * gram.diagonal() + 1e-8)
        self.precision = torch.linalg.inv(self.gram)
        self._single = self.columns.float()

    def latent_residual(self, latent: int, given: frozenset[int]) -> Tensor:
        """Regress one latent on the given ones, and return its residual."""
        slopes = self._slopes(self.gram[:, [latent]], given)[:, 0]
        index = self._read(given)
        return self.columns[latent] - slopes[index] @ self.columns[index]

    def residuals(self, values: Tensor, given: frozenset[int]) -> Tensor:
        """Return the residual of each column of `values`, in single precision for speed."""
        centred, index = self._centred(values), self._read(given)
        columns = self._single[index]
        products = self.gram.new_zeros(len(self.gram), len(centred))
        products[index] = (centred @ columns.T).T.double()
        slopes = self._slopes(products, given)[index].T.float().contiguous()
        return torch.addmm(centred, slopes, columns, alpha=-1).T.double()

    def _centred(self, values: Tensor) -> Tensor:
        """Centre and weight the columns, and transpose them."""
        return ((values - (values * self.weight[:, None]).mean(0)).T * self.root).contiguous()

    def _read(self, given: frozenset[int]) -> list[int] | slice:
        """Choose the columns to multiply. Copying many out costs more than using all in place."""
        return sorted(given) if 3 * len(given) < len(self.gram) else slice(None)

    def _slopes(self, products: Tensor, given: frozenset[int]) -> Tensor:
        """Solve the normal equations for the given latents. The others get a coefficient of 0."""
        others = [i for i in range(len(self.gram)) if i not in given]
        if len(given) <= len(others):
            index = sorted(given)
            slopes = torch.zeros_like(products)
            slopes[index] = torch.linalg.solve(self.gram[index][:, index], products[index])
            return slopes
        # The fit on all latents, moved so that the others' slopes are zero.
        slopes = self.precision @ products
        precision = self.precision[:, others]
        slopes -= precision @ torch.linalg.solve(precision[others], slopes[others])
        slopes[others] = 0
        return slopes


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
        drawn = real + (self._draw(unweighted, generator) - unweighted).float()
        outputs = [self.masked.outputs_with(shared.first_layer, latent, z) for z in (real, drawn)]
        with_real, with_draw = (log_likelihood(output, self.rows.y).double() for output in outputs)
        gains = self.rows.weighted((with_real - with_draw).clamp(-MAX_GAIN, MAX_GAIN))
        p_gain = _gain_p_value(self.groups.sums(gains))
        z_residual = z_residual - shared.prediction @ (shared.prediction.T @ z_residual)
        products = self.groups.sums(shared.y_residual * z_residual[:, None])
        statistic = _score_statistic(products)
        p_covariance = float(special.chdtrc(products.shape[1], statistic))
        # For a small effect, each of these is about twice the information.
        weight = self.regression.weight
        effective_rows = len(weight) / weight.square().mean().item()
        doubled = gains.mean().item() if p_gain < p_covariance else statistic / effective_rows
        estimate = ((with_real - shared.log_prob) * weight).mean().item()
        return Evidence(estimate, min(2 * p_gain, 2 * p_covariance, 1.0), doubled / 2)

    def held_out_loss(self, known: frozenset[int]) -> float:
        """Compute the negative log-likelihood of y, given those latents."""
        return -(self._given(known).log_prob * self.regression.weight).mean().item()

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
        y, mean = self.rows.y[:, None], output[:, :1]
        if classes := self.rows.classes:  # The other classes determine the last.
            y, mean = observed(self.rows.y, classes)[:, :-1], output.T.softmax(0)[:-1].T
        y, mean = self.regression.residuals(torch.cat([y, mean], 1), given).chunk(2, 1)
        basis, strengths, _ = torch.linalg.svd(mean, full_matrices=False)
        basis = basis * (strengths > REDUNDANT * len(y) ** 0.5)
        log_prob = log_likelihood(output, self.rows.y).double()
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
