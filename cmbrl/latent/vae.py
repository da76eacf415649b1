"""The encoder q(z | x) or q(z | x, y, u), the Gaussian decoder p(x | z), and their prior."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cmbrl.latent.label_copy import LabelCopyDecoder, LabelCopyEncoder
from cmbrl.latent.networks import (
    FeatureDecoder,
    FeatureEncoder,
    PixelDecoder,
    PixelEncoder,
    SmoothEncoder,
    SmoothMap,
)
from cmbrl.latent.priors import PRIORS, Prior
from cmbrl.storage.records import Json, Trust
from cmbrl.utils.rows import Rows


@dataclass(frozen=True)
class Architecture:
    inputs: int
    context: int
    latents: int
    hidden: int
    noise: float
    prior: str
    """Only training reads the prior, so a user's own is not stored, and never imported again."""
    encoder_sees_context: bool
    channels: int | None
    """None unless the inputs are pixels."""
    smooth: bool
    labels: int = 0
    """The number of the context's columns that hold y, if `LabelCopyEncoder` copies them."""


def context_of(rows: Rows) -> Tensor:
    """Encode (y, u) as one vector per row."""
    y = rows.y[:, None] if rows.classes is None else one_hot(rows.y, rows.classes)
    return torch.cat([y.float(), one_hot(rows.u, len(rows.domains)).float()], 1)


class VAE(nn.Module):
    encoder: PixelEncoder | LabelCopyEncoder | FeatureEncoder | SmoothEncoder
    decoder: PixelDecoder | LabelCopyDecoder | FeatureDecoder | SmoothMap
    mean_context: Tensor

    def __init__(self, architecture: Architecture, generator: torch.Generator) -> None:
        super().__init__()
        self.architecture = a = architecture
        seen = a.context if a.encoder_sees_context else 0
        down = [a.inputs, a.hidden, a.hidden, 2 * a.latents]
        up = [a.latents, a.hidden, a.hidden, a.inputs]
        if a.smooth:
            self.encoder = SmoothEncoder(down, seen, generator)
            self.decoder = SmoothMap(up, generator)
        elif a.channels is None:
            self.encoder = FeatureEncoder(down, seen, generator)
            self.decoder = FeatureDecoder(up, generator)
        elif a.labels:
            self.encoder = LabelCopyEncoder(a.labels, a.channels, down, seen, generator)
            self.decoder = LabelCopyDecoder(a.labels, a.channels, up, generator)
        else:
            self.encoder = PixelEncoder(a.channels, down, seen, generator)
            self.decoder = PixelDecoder(a.channels, up, generator)
        self.prior = PRIORS.get(a.prior, Prior)(a.latents, a.context, generator, a.smooth)
        self.register_buffer("mean_context", torch.zeros(a.context))

    def pack(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        return asdict(self.architecture), self.state_dict()

    @classmethod
    def unpack(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        vae = cls(Architecture(**fields), torch.Generator()).requires_grad_(False)
        vae.load_state_dict(tensors)
        return vae

    def encode(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute the mean and log-variance of q. A new input lacks (y, u), and gets their mean."""
        if not self.architecture.encoder_sees_context:
            context = x[:, :0]
        elif context is None:
            context = self.mean_context.expand(len(x), -1)
        return self.encoder.forward(x, context)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder.forward(z)

    def reconstruction_loss(self, x: Tensor, z: Tensor) -> Tensor:
        """Compute -log p(x | z) for each row, up to a constant."""
        return (self.decode(z) - x).square().sum(-1) / (2 * self.architecture.noise**2)
