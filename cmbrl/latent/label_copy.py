"""The networks for pixels when the encoder sees the label, as the paper's does.

The latents are, in order: a copy of the label, the image's tint, and its shape. Given the copy,
Eq. 5 finds that no other latent tells y. For a new image, Eq. 7 fills the copy with the label under
which the decoder draws it best. The decoder's tint cannot read the copy, which keeps colour out of
that choice.
"""

import math

import torch
from scipy.linalg import helmert
from torch import Tensor, nn

from cmbrl.nn.mlp import MLP

COPY_DEVIATION = 0.3
"""A copy's posterior is this wide, so that the decoder learns what lies between the classes."""
TINT_HIDDEN = 16


def copy_and_tint_sizes(labels: int, channels: int) -> tuple[int, int]:
    """Count the latents of the copy and of the tint, for a label of that many columns."""
    return max(labels - 1, 1), channels - 1


class LabelCopyEncoder(nn.Module):
    corners: Tensor
    """Each class's copy: the corners of a simplex around 0. A number is copied as it is."""

    def __init__(
        self, labels: int, channels: int, sizes: list[int], context: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.channels = channels
        inputs, *hidden, outputs = sizes
        copies, tints = copy_and_tint_sizes(labels, channels)
        shapes = outputs // 2 - copies - tints
        self.shape = MLP(
            [inputs // channels + context, *hidden, 2 * shapes], generator, smooth=True
        )
        self.tint = MLP([channels, TINT_HIDDEN, 2 * tints], generator, smooth=True)
        corners = helmert(labels).T * math.sqrt(labels / copies) if labels > 1 else [[1.0]]
        self.register_buffer("corners", torch.tensor(corners, dtype=torch.float).contiguous())

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        planes = x.unflatten(1, (self.channels, -1))
        copy = context[:, : len(self.corners)] @ self.corners
        parts = [
            (copy, torch.full_like(copy, 2 * math.log(COPY_DEVIATION))),
            self.tint(self.channels * planes.mean(2)).tensor_split(2, 1),
            self.shape(torch.cat([planes.sum(1), context], 1)).tensor_split(2, 1),
        ]
        means, log_variances = zip(*parts, strict=True)
        return torch.cat(means, 1), torch.cat(log_variances, 1)


class LabelCopyDecoder(nn.Module):
    """Draws one grey image from the copy and the shape, and shares it out among the channels."""

    black: Tensor
    """Where centring has put black, in each channel and pixel."""

    def __init__(
        self, labels: int, channels: int, sizes: list[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        latents, *hidden, outputs = sizes
        copies, tints = copy_and_tint_sizes(labels, channels)
        self.parts = [copies, tints, latents - copies - tints]
        self.grey = MLP([latents - tints, *hidden, outputs // channels], generator, smooth=True)
        self.tint = MLP([tints, channels], generator)
        self.register_buffer("black", torch.zeros(channels, outputs // channels))

    def start_from(self, x: Tensor) -> None:
        self.black.copy_(x.amin(0).view_as(self.black))

    def forward(self, z: Tensor) -> Tensor:
        copy, tint, shape = z.split(self.parts, 1)
        grey = self.grey(torch.cat([copy, shape], 1)) - self.black.sum(0)
        shares = self.tint(tint).softmax(1)
        return torch.addcmul(self.black, shares[..., None], grey[:, None]).flatten(1)
