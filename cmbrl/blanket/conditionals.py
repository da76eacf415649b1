"""Models that can be conditioned on any subset of the latents, without being fitted again.

The held-out test needs two: a network for y, which is told which latents are known, and a linear
regression. Both are arranged so that the N tests of the fast search share most of their work.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve, Schedule, crossfit, rows_at
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HIDDEN = 64
BLOCK_ROWS = 1_536
"""The rows that pass through the network at once, few enough to stay in a CPU's cache."""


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
    likelihood = likelihood_for(rows.classes)

    def row_loss(network: MLP, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = rows_at(rows.x, batch)
        # Each row has its own masking rate, usually low: most tests know most of the blanket.
        rate = torch.rand((*batch.shape, 1), generator=generator, device=z.device) ** 2
        mask = (_random_bytes(z, generator) - (256 * rate - 1.5).floor()).clamp_(0, 1)
        output = network(masked_input(z, mask))
        return rows.weighted(-likelihood.log_prob(output, rows.y[batch]), batch)

    sizes = [2 * rows.x.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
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

    def __init__(self, network: MLP, z: Tensor, fold_sizes: Sequence[int]) -> None:
        self.network = network
        self.sizes = list(fold_sizes)
        self.columns = z.T.contiguous()
        _, (second, second_bias), (last, last_bias) = network.layers()
        # With few outputs, the transposed product is several times as fast on a CPU.
        self.rest = list(zip(second, second_bias, last.mT.contiguous(), last_bias.mT, strict=True))
        self.on_value, self.on_unknown = network.weights[0].chunk(2, 1)
        self.everything = self._shifted(network.biases[0], slice(None), 1)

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
        return torch.cat([self._finish(part.relu(), k) for k, part in parts])

    def outputs_with(self, first_layer: list[Tensor], latent: int, values: Tensor) -> Tensor:
        """Compute the outputs once that latent is known too, for each row of `values`."""
        found = []
        for k, fold in enumerate(values.split(self.sizes, 1)):
            weight, flag = self.on_value[k, latent], self.on_unknown[k, latent]
            chunks = zip(first_layer[k].split(BLOCK_ROWS), fold.split(BLOCK_ROWS, 1), strict=True)
            for start, value in chunks:
                hidden = torch.addcmul(start - flag, value[..., None], weight).relu_()
                found.append(self._finish(hidden.flatten(0, 1), k).unflatten(0, value.shape))
        return torch.cat(found, 1)

    def _finish(self, hidden: Tensor, fold: int) -> Tensor:
        """Apply that fold's layers after the first."""
        second, second_bias, last, last_bias = self.rest[fold]
        return torch.addmm(last_bias, last, torch.addmm(second_bias, hidden, second).relu_().T).T

    def _shifted(
        self, starts: Tensor | list[Tensor], latents: list[int] | slice, sign: int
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
        """Regress one latent on the given ones, and return its residual in double precision."""
        slopes = self._slopes(self.gram[:, [latent]], given)[:, 0]
        index = self._read(given)
        return self.columns[latent] - slopes[index] @ self.columns[index]

    def residuals(self, values: Tensor, given: frozenset[int]) -> Tensor:
        """Return the residual of each column of `values`, in single precision for speed."""
        rows = self._centred(values).float().contiguous()
        index = self._read(given)
        columns = self._single[index]
        products = self.gram.new_zeros(len(self.gram), len(rows))
        products[index] = (rows @ columns.T).T.double()
        slopes = self._slopes(products, given)[index].T.float().contiguous()
        return torch.addmm(rows, slopes, columns, alpha=-1).T.double()

    def _centred(self, values: Tensor) -> Tensor:
        """Centre and weight the columns, and transpose them."""
        if self.weight is None:
            return (values - values.mean(0)).T
        return (values - (values * self.weight[:, None]).mean(0)).T * self.root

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
        slopes = self._precision @ products
        precision = self._precision[:, others]
        slopes -= precision @ torch.linalg.solve(precision[others], slopes[others])
        slopes[others] = 0
        return slopes
