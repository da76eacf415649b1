"""While it trains, the predictor sees a VAE's latents disturbed. Columns are left as they are.

Nearby latents of pixels decode to like images, so noise keeps the network from learning noisy
labels by heart. The latents of features are many and their rows few, so there it sees blends of
two rows (Zhang et al.'s mixup), which keep it near linear between them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cmbrl.data.rows import Rows
from cmbrl.params.schema import PredictorParams

PIXEL_JITTER = 0.25
FEATURE_BLEND = 0.1


def augmented(
    loss: Callable[[Any, Tensor], Tensor], rows: Rows, params: PredictorParams
) -> Callable[[nn.Module, Tensor, torch.Generator], Tensor]:
    """A `row_loss` for `crossfit`, from the loss of a network's output for some row numbers."""
    jitter = PIXEL_JITTER * rows.pixel_latents if params.jitter == "auto" else params.jitter
    blend = FEATURE_BLEND * rows.feature_latents if params.blend == "auto" else params.blend

    def row_loss(network: nn.Module, batch: Tensor, stream: torch.Generator) -> Tensor:
        z = rows.x[batch]
        if network.training and jitter:
            z.add_(torch.randn(z.shape, generator=stream, device=z.device), alpha=jitter)
        if not (network.training and blend):
            return loss(network(z), batch)
        # The other row's share is below a half, usually far below, and `blend` on average.
        share = torch.rand(batch.shape, generator=stream, device=z.device) ** (0.5 / blend - 1) / 2
        output = network(z.lerp(z.roll(1, 1), share[..., None]))
        return loss(output, batch).lerp(loss(output, batch.roll(1, 1)), share)

    return row_loss
