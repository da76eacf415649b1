"""The encoders and decoders. Each kind of input has a pair that suits it."""

import torch
from torch import Tensor, nn

from cmbrl.latent.spectrum import Spectrum
from cmbrl.nn.mlp import MLP

INITIAL_LOG_VARIANCE = -2.0
CHROMA_WEIGHT = 0.1
"""What differs between channels, pixel by pixel, starts this faint and is learnt this slowly."""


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
        self.brightness.copy_(-x.amin(0).view(self.channels, -1).mean(0))

    def forward(self, z: Tensor) -> Tensor:
        planes: Tensor = self.network(z).unflatten(1, (-1, len(self.brightness)))
        if self.channels > 1:
            grey, chroma = planes.split([1, self.channels], 1)
            tinted = torch.addcmul(grey, self.tint(z)[..., None], grey + self.brightness)
            planes = tinted.add(chroma, alpha=CHROMA_WEIGHT)
        return planes.flatten(1)


class _LinearPlusNetwork(nn.Module):
    """A fixed linear map, and a network that starts at zero and learns what it misses."""

    linear: Tensor

    def __init__(
        self, shape: tuple[int, int], sizes: list[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.register_buffer("linear", torch.zeros(shape))
        self.network = MLP(sizes, generator, zero_output=True)


class FeatureEncoder(_LinearPlusNetwork):
    """Starts as the posterior of probabilistic PCA, so the bottleneck costs no more than PCA's."""

    log_variance: Tensor

    def __init__(self, sizes: list[int], context: int, generator: torch.Generator) -> None:
        inputs, *rest = sizes
        super().__init__((inputs, rest[-1] // 2), [inputs + context, *rest], generator)
        self.register_buffer("log_variance", torch.zeros(rest[-1] // 2))

    def start_from(self, spectrum: Spectrum, noise: float) -> None:
        loadings = spectrum.loadings(len(self.log_variance), noise)
        variances = loadings.square().sum(0) + noise**2
        self.linear.copy_(loadings / variances)
        self.log_variance.copy_((noise**2 / variances).log())

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.network(torch.cat([x, context], 1)).chunk(2, 1)
        # A latent moves in units of its own uncertainty, so that precise ones are not shaken.
        mean = mean * (0.5 * self.log_variance).exp()
        return torch.addmm(mean, x, self.linear), log_variance + self.log_variance


class FeatureDecoder(_LinearPlusNetwork):
    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__((sizes[0], sizes[-1]), sizes, generator)

    def start_from(self, spectrum: Spectrum, noise: float) -> None:
        self.linear.copy_(spectrum.loadings(len(self.linear), noise).T)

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
