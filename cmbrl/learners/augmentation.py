"""Data augmentation for the network: noise on the latents, or mixup.

Nearby latents of pixels decode to like images, so noise keeps the network from learning noisy
labels by heart. The latents of features are many and their rows few, so there it sees mixtures of
two rows (Zhang et al.), which keep it near linear between them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cmbrl.nn.crossfit import rows_at
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.rows import Rows

Loss = Callable[[Any, Tensor], Tensor]
"""Maps a network's output for some rows, and their numbers, to a loss for each."""


def augmented(
    loss: Loss, rows: Rows, params: PredictorParams
) -> Callable[[nn.Module, Tensor, torch.Generator], Tensor]:
    """Make a `row_loss` for `crossfit` that disturbs the rows in training, and not in scoring."""
    jitter = rows.hints.jitter if params.jitter == "auto" else params.jitter
    mixup = rows.hints.mixup if params.blend == "auto" else params.blend

    def row_loss(network: nn.Module, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = rows_at(rows.x, batch)
        if network.training and jitter:
            z.add_(torch.randn(z.shape, generator=generator, device=z.device), alpha=jitter)
        if not (network.training and mixup):
            return loss(network(z), batch)
        # The other row's share is below a half, usually far below, and `mixup` on average.
        share = (
            torch.rand(batch.shape, generator=generator, device=z.device) ** (0.5 / mixup - 1) / 2
        )
        output = network(z.lerp(z.roll(1, 1), share[..., None]))
        return loss(output, batch).lerp(loss(output, batch.roll(1, 1)), share)

    return row_loss
