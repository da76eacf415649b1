"""One cross-fitted predictor that is told which latents are known, and so serves every set."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cmbrl.nn.crossfit import Curve, Schedule, crossfit, rows_at
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HIDDEN = 64
CHUNK_ROWS = 1_536


def masked_input(z: Tensor, mask: Tensor) -> Tensor:
    """The known latents, and which ones are unknown."""
    return torch.cat([z * mask, (1 - mask).expand_as(z)], -1)


def _random_bytes(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a number from 0 to 255 for each value. One draw of the generator yields eight."""
    words = like.new_empty((*like.shape[:-1], -(-like.shape[-1] // 8)), dtype=torch.int64)
    words.random_(-(2**63), None, generator=generator)
    return words.view(torch.uint8)[..., : like.shape[-1]].float()


def train_masked(rows: Rows, folds: Folds, max_steps: int, seed: int) -> tuple[MLP, Curve]:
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
    """Out-of-fold outputs, for rows that come fold after fold.

    The first layer is linear, so it is reached from the empty set or the full one, whichever is
    nearer, and one more latent adds one outer product. No test pays for all N columns.
    """

    def __init__(self, network: MLP, z: Tensor, fold_sizes: Sequence[int]) -> None:
        self.network, self.sizes = network, list(fold_sizes)
        self.columns = z.T.contiguous()
        _, (second, second_bias), (last, last_bias) = network.layers()
        # With few outputs, the transposed product is several times as fast on a CPU.
        self.rest = list(zip(second, second_bias, last.mT.contiguous(), last_bias.mT, strict=True))
        self.on_value, self.on_unknown = network.weights[0].chunk(2, 1)
        self.everything = self._from(network.biases[0], slice(None), 1)

    def first_layer(self, known: frozenset[int]) -> list[Tensor]:
        unknown = [i for i in range(len(self.columns)) if i not in known]
        flags = self.on_unknown[:, unknown].sum(1, keepdim=True)
        if len(known) <= len(unknown):
            return self._from(self.network.biases[0] + flags, sorted(known), 1)
        starts = [full + flag for full, flag in zip(self.everything, flags, strict=True)]
        return self._from(starts, unknown, -1)

    def outputs(self, first_layer: list[Tensor]) -> Tensor:
        parts = enumerate(first_layer)
        return torch.cat([self._finish(part.relu(), k) for k, part in parts])

    def outputs_with(self, first_layer: list[Tensor], latent: int, values: Tensor) -> Tensor:
        """(variants, rows, outputs) once that latent is known too, for (variants, rows) values."""
        found = []
        for k, fold in enumerate(values.split(self.sizes, 1)):
            weight, flag = self.on_value[k, latent], self.on_unknown[k, latent]
            chunks = zip(first_layer[k].split(CHUNK_ROWS), fold.split(CHUNK_ROWS, 1), strict=True)
            for start, value in chunks:
                hidden = torch.addcmul(start - flag, value[..., None], weight).relu_()
                found.append(self._finish(hidden.flatten(0, 1), k).unflatten(0, value.shape))
        return torch.cat(found, 1)

    def _finish(self, hidden: Tensor, fold: int) -> Tensor:
        """Apply that fold's layers after the first."""
        second, second_bias, last, last_bias = self.rest[fold]
        return torch.addmm(last_bias, last, torch.addmm(second_bias, hidden, second).relu_().T).T

    def _from(
        self, starts: Tensor | list[Tensor], latents: list[int] | slice, sign: int
    ) -> list[Tensor]:
        folds = enumerate(self.columns[latents].split(self.sizes, 1))
        return [
            torch.addmm(starts[k], z.T, self.on_value[k, latents], alpha=sign) for k, z in folds
        ]
