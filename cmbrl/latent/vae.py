"""The encoder q(z | x) or q(z | x, y, u), the Gaussian decoder p(x | z), and their prior."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cmbrl.data.rows import Rows
from cmbrl.latent.priors import PRIORS
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PriorName

INITIAL_LOG_VARIANCE = -2.0


@dataclass(frozen=True)
class Architecture:
    inputs: int
    context: int
    latents: int
    hidden: int
    noise: float
    prior: PriorName
    encoder_sees_context: bool


def context_of(rows: Rows) -> Tensor:
    """(y, u) as one vector per row."""
    y = rows.y[:, None] if rows.classes is None else one_hot(rows.y, rows.classes)
    return torch.cat([y.float(), one_hot(rows.u, len(rows.domains)).float()], 1)


class VAE(nn.Module):
    mean_context: Tensor

    def __init__(self, architecture: Architecture, generator: torch.Generator) -> None:
        super().__init__()
        self.architecture = a = architecture
        seen = a.inputs + (a.context if a.encoder_sees_context else 0)
        self.encoder = MLP([seen, a.hidden, a.hidden, 2 * a.latents], generator)
        self.decoder = MLP([a.latents, a.hidden, a.hidden, a.inputs], generator)
        self.prior = PRIORS[a.prior](a.latents, a.context, generator)
        self.register_buffer("mean_context", torch.zeros(a.context))

    def encode(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of q. A new input has no (y, u), and gets their average."""
        if self.architecture.encoder_sees_context:
            known = self.mean_context.expand(len(x), -1) if context is None else context
            x = torch.cat([x, known], 1)
        mean, log_variance = self.encoder(x).chunk(2, -1)
        return mean, log_variance + INITIAL_LOG_VARIANCE

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(z)

    def reconstruction_loss(self, x: Tensor, z: Tensor) -> Tensor:
        """-log p(x | z) for each row, up to a constant."""
        return (self.decode(z) - x).square().sum(-1) / (2 * self.architecture.noise**2)
