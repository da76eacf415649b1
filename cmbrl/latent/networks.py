"""The encoders and decoders. Each kind of input has a pair that suits it."""

import math

import scipy
import torch
from torch import Tensor, nn

from cmbrl.latent.edges import EdgeFeatures, darkest
from cmbrl.nn.mlp import MLP

INITIAL_LOG_VARIANCE = -2.0
CHROMA_WEIGHT = 0.1
"""What differs between channels, pixel by pixel, starts this faint and is learnt this slowly."""
COPY_DEVIATION = 0.3
"""A copy's posterior is this wide, so that the decoder learns what lies between the classes."""
TINT_HIDDEN = 16


class PixelEncoder(nn.Module):
    """Reads brightness, the mean of each channel, and faintly the rest.

    A shape then meets the same weights in every colour, and is learnt once.
    """

    def __init__(self, channels: int, sizes: list[int], context: int, generator: torch.Generator):
        super().__init__()
        self.channels = channels
        inputs, *rest = sizes
        if channels > 1:
            inputs += inputs // channels + channels
        self.network = MLP([inputs + context, *rest], generator)

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        parts = [x]
        if self.channels > 1:
            planes = x.unflatten(1, (self.channels, -1))
            grey = planes.mean(1)
            chroma = CHROMA_WEIGHT * (planes - grey[:, None]).flatten(1)
            parts = [self.channels * grey, self.channels * planes.mean(2), chroma]
        mean, log_variance = self.network(torch.cat([*parts, context], 1)).chunk(2, 1)
        return mean, log_variance + INITIAL_LOG_VARIANCE


class PixelDecoder(nn.Module):
    """Draws one grey image, tints it, and adds a faint image per channel."""

    brightness: Tensor
    """Of the average image above black, which centring took away and a tint has to scale too."""

    def __init__(self, channels: int, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.channels = channels
        *rest, outputs = sizes
        plane = outputs // channels
        self.network = MLP([*rest, outputs + plane * (channels > 1)], generator)
        self.tint = MLP([sizes[0], channels], generator, zero_output=True)
        self.register_buffer("brightness", torch.zeros(plane))

    def start_from(self, x: Tensor) -> None:
        self.brightness.copy_(-darkest(x).view(self.channels, -1).mean(0))

    def forward(self, z: Tensor) -> Tensor:
        planes: Tensor = self.network(z).unflatten(1, (-1, len(self.brightness)))
        if self.channels > 1:
            grey, chroma = planes.split([1, self.channels], 1)
            tinted = torch.addcmul(grey, self.tint(z)[..., None], grey + self.brightness)
            planes = tinted.add(chroma, alpha=CHROMA_WEIGHT)
        return planes.flatten(1)


class PCAEncoder(nn.Module):
    """Holds the posterior of probabilistic PCA, so a bottleneck costs no more than PCA's."""

    linear: Tensor
    log_variance: Tensor

    def __init__(self, inputs: int, latents: int) -> None:
        super().__init__()
        self.register_buffer("linear", torch.zeros(inputs, latents))
        self.register_buffer("log_variance", torch.zeros(latents))

    def start_from(self, loadings: Tensor, noise: float) -> None:
        variances = loadings.square().sum(0) + noise**2
        self.linear.copy_(loadings / variances)
        self.log_variance.copy_((noise**2 / variances).log())


class EdgeEncoder(PCAEncoder):
    """That posterior for an image's `EdgeFeatures`. It is fixed, and the decoder learns to draw."""

    def __init__(self, features: EdgeFeatures, latents: int) -> None:
        super().__init__(features.count, latents)
        self.features = features

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.features(x) @ self.linear, self.log_variance.expand(len(x), -1)


class FeatureEncoder(PCAEncoder):
    """That posterior, and a network that starts at zero and learns what it misses."""

    def __init__(self, sizes: list[int], context: int, generator: torch.Generator) -> None:
        inputs, *rest = sizes
        super().__init__(inputs, rest[-1] // 2)
        self.network = MLP([inputs + context, *rest], generator, zero_output=True)

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.network(torch.cat([x, context], 1)).chunk(2, 1)
        # A latent moves in units of its own uncertainty, so that precise ones are not shaken.
        mean = mean * (0.5 * self.log_variance).exp()
        return torch.addmm(mean, x, self.linear), log_variance + self.log_variance


class FeatureDecoder(nn.Module):
    linear: Tensor

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.network = MLP(sizes, generator, zero_output=True)
        self.register_buffer("linear", torch.zeros(sizes[0], sizes[-1]))

    def forward(self, z: Tensor) -> Tensor:
        return torch.addmm(self.network(z), z, self.linear)


class SmoothMap(nn.Module):
    """A trained linear map plus a SiLU network. Unlike the pair for features, this one turns its
    latents freely, which identifying them takes."""

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.linear = MLP([sizes[0], sizes[-1]], generator)
        self.network = MLP(sizes, generator, smooth=True, zero_output=True)

    def forward(self, z: Tensor) -> Tensor:
        return self.linear(z) + self.network(z)


class SmoothEncoder(nn.Module):
    def __init__(self, sizes: list[int], context: int, generator: torch.Generator) -> None:
        super().__init__()
        self.map = SmoothMap([sizes[0] + context, *sizes[1:]], generator)

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.map(torch.cat([x, context], 1)).chunk(2, 1)
        return mean, log_variance + INITIAL_LOG_VARIANCE


def copy_and_tint_sizes(labels: int, channels: int) -> tuple[int, int]:
    """Count the latents of the copy and of the tint, for a label of that many columns."""
    return max(labels - 1, 1), channels - 1


class LabelCopyEncoder(nn.Module):
    """The encoder of pixels that sees the label, as the paper's does.

    The latents are, in order: a copy of the label, the image's tint, and its shape. Given the copy,
    Eq. 5 finds that no other latent tells y. For a new image, Eq. 7 fills the copy with the label
    under which the decoder draws it best. The decoder's tint cannot read the copy, which keeps
    colour out of that choice.
    """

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
        simplex = scipy.linalg.helmert(labels).T * math.sqrt(labels / copies)
        corners = simplex if labels > 1 else [[1.0]]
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
        self.black.copy_(darkest(x).view_as(self.black))

    def forward(self, z: Tensor) -> Tensor:
        copy, tint, shape = z.split(self.parts, 1)
        grey = self.grey(torch.cat([copy, shape], 1)) - self.black.sum(0)
        shares = self.tint(tint).softmax(1)
        return torch.addcmul(self.black, shares[..., None], grey[:, None]).flatten(1)
