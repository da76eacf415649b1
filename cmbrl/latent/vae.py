"""The VAE and its training: the two losses of Eq. 2, and the minimisation of their sum (Eq. 1)."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, one_hot

from cmbrl.errors import TrainingError
from cmbrl.latent import networks
from cmbrl.latent.edges import EdgeFeatures
from cmbrl.latent.priors import PRIORS, Prior
from cmbrl.nn.optimizers import AdamW, one_cycle
from cmbrl.nn.training import CHUNK_ROWS, Curve, replayed, resumable_steps
from cmbrl.params.schema import LatentParams
from cmbrl.storage.records import Json, Trust
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import no_denormals, torch_generator

CURVE_POINTS = 100
WEIGHT_DECAY = 0.01
ANNEALED = 0.7
"""The share of the steps after which sigma has its final value."""
PRIOR_RATE, LABEL_COPY_PRIOR_RATE = 0.001, 0.00001
"""With a copied label the prior learns slowly. Eq. 7 does not read it, and so would lose whatever
it learnt of the classes' shapes."""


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
    width: int = 0
    """The images' width, if `EdgeEncoder` reads them."""


def context_of(rows: Rows) -> Tensor:
    """Encode (y, u) as one vector per row."""
    y = rows.y[:, None] if rows.classes is None else one_hot(rows.y, rows.classes)
    return torch.cat([y.float(), one_hot(rows.u, len(rows.domains)).float()], 1)


class VAE(nn.Module):
    """The encoder q(z | x) or q(z | x, y, u), the Gaussian decoder p(x | z), and their prior."""

    encoder: nn.Module
    decoder: nn.Module
    mean_context: Tensor

    def __init__(self, architecture: Architecture, generator: torch.Generator) -> None:
        super().__init__()
        self.architecture = a = architecture
        seen = a.context if a.encoder_sees_context else 0
        down = [a.inputs, a.hidden, a.hidden, 2 * a.latents]
        up = [a.latents, a.hidden, a.hidden, a.inputs]
        if a.smooth:
            self.encoder = networks.SmoothEncoder(down, seen, generator)
            self.decoder = networks.SmoothMap(up, generator)
        elif a.channels is None:
            self.encoder = networks.FeatureEncoder(down, seen, generator)
            self.decoder = networks.FeatureDecoder(up, generator)
        elif a.labels:
            self.encoder = networks.LabelCopyEncoder(a.labels, a.channels, down, seen, generator)
            self.decoder = networks.LabelCopyDecoder(a.labels, a.channels, up, generator)
        elif a.width:
            shape = a.channels, a.inputs // (a.channels * a.width), a.width
            self.encoder = networks.EdgeEncoder(EdgeFeatures(shape), a.latents)
            self.decoder = networks.PixelDecoder(a.channels, up, generator)
        else:
            self.encoder = networks.PixelEncoder(a.channels, down, seen, generator)
            self.decoder = networks.PixelDecoder(a.channels, up, generator)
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
        return self.encoder(x, context)


def posterior(vae: VAE, rows: Rows, device: torch.device) -> tuple[Tensor, Tensor]:
    """Compute the means and log-variances of q, and return them on the CPU."""
    chunks = zip(rows.x.split(CHUNK_ROWS), context_of(rows).split(CHUNK_ROWS), strict=True)
    parts = [torch.stack(vae.encode(x.to(device), given.to(device))).cpu() for x, given in chunks]
    means, log_variances = torch.cat(parts, 1)
    return means, log_variances


class Losses(NamedTuple):
    elbo: Tensor
    """-E_q[log p(x|z) + log p(z|y,u) - log q(z|x)], up to log C. Trains encoder and decoder."""
    score_matching: Tensor
    """E_q |grad log q(z|x) - grad log p(z|y,u)|^2. Trains the prior."""
    reconstruction: Tensor
    """The ELBO's first term, the only one that is comparable from step to step."""


def score_matching_loss(score: Tensor, noise: Tensor, std: Tensor) -> Tensor:
    """Compare the prior's score with that of q, which at z = mean + std * noise is -noise / std."""
    return mse_loss(score, noise / -std.detach(), reduction="sum") / len(score)


def vae_losses(
    vae: VAE, x: Tensor, context: Tensor, generator: torch.Generator, sigma: Tensor | None = None
) -> Losses:
    """Compute both losses as means over the rows. Each holds the other's parameters constant.

    `sigma` takes the place of the decoder's.
    """
    mean, log_variance = vae.encode(x, context)
    std = (0.5 * log_variance).exp()
    noise = torch.randn(mean.shape, generator=generator, device=mean.device)
    if vae.architecture.smooth:
        # Each row is drawn twice, with opposite noise. That cancels most of the variance of score
        # matching, whose target grows as the posterior narrows.
        x, context, mean, std, log_variance = (
            values.repeat(2, 1) for values in (x, context, mean, std, log_variance)
        )
        noise = torch.cat([noise, -noise])
    z = torch.addcmul(mean, std, noise)
    log_density, score = vae.prior(z.detach(), context)
    deviation = vae.architecture.noise if sigma is None else sigma
    reconstruction = mse_loss(vae.decoder(z), x, reduction="sum") / (2 * len(x) * deviation**2)
    # log_prior has the prior's value and its gradient in z, but no gradient in the prior's weights.
    pull = (score.detach() * z).sum()
    log_prior = pull + (log_density.sum() - pull).detach()
    with_entropy = log_prior.add(log_variance.sum(), alpha=0.5)
    return Losses(
        elbo=reconstruction.sub(with_entropy, alpha=1 / len(x)),
        score_matching=score_matching_loss(score, noise, std),
        reconstruction=reconstruction.detach(),
    )


@no_denormals()
def train_vae(
    vae: VAE, x: Tensor, context: Tensor, steps: int, params: LatentParams, seed: int
) -> Curve:
    """Train in place, on the device of `x`. The host reads the losses once per curve point."""
    generator = torch_generator(seed, "vae batches", device=x.device)
    done = torch.arange(1, steps + 1) / steps
    sigmas = vae.architecture.noise * params.annealing ** (1 - done / ANNEALED).clamp(min=0)
    prior_rate = params.prior_learning_rate
    if prior_rate == "auto":
        prior_rate = LABEL_COPY_PRIOR_RATE if vae.architecture.labels else PRIOR_RATE
    peaks = torch.tensor([params.learning_rate, prior_rate])
    # Each step looks up its row of two rates and sigma, so no Python number changes between steps.
    plan = torch.cat([one_cycle(steps)[:, None] * peaks, sigmas[:, None]], 1).to(x.device)
    now, taken = plan[:1].clone(), x.new_zeros(1, dtype=torch.long)
    rates, sigma = now[0, :2], now[0, 2]
    networks = [*vae.encoder.parameters(), *vae.decoder.parameters()]
    optimizer = AdamW([networks, vae.prior.parameters()], rates, WEIGHT_DECAY)
    span = math.ceil(steps / CURVE_POINTS)
    history = x.new_zeros(steps, len(Losses._fields))
    saved = nn.ModuleList([vae])
    saved.register_buffer("history", history)
    saved.register_buffer("taken", taken)

    def step() -> None:
        torch.index_select(plan, 0, taken, out=now)
        rows = torch.randint(len(x), (params.batch_size,), generator=generator, device=x.device)
        batch = x.index_select(0, rows), context.index_select(0, rows)
        losses = vae_losses(vae, *batch, generator, sigma)
        (losses.elbo + losses.score_matching).backward()
        optimizer.step()
        history.index_copy_(0, taken, torch.stack(losses).detach()[None])
        taken.add_(1)

    take = replayed(step, generator)
    for number in resumable_steps("Phase I: VAE", steps, saved, optimizer, generator):
        take()
        if (number % span == 0 or number == steps) and not history.isfinite().all():
            raise diverged(number)
    vae.requires_grad_(False)
    curve: Curve = []
    for point, part in enumerate(history.cpu().split(span), start=1):
        means = dict(zip(Losses._fields, part.mean(0).tolist(), strict=True))
        curve.append({"step": min(point * span, steps), **means})
    return curve


def diverged(step: int) -> TrainingError:
    return TrainingError(
        f"The VAE's loss became NaN or infinite by step {step}. Lower latent.learning_rate or "
        "latent.prior_learning_rate, or raise latent.noise."
    )
