"""Train the VAE: the two losses of Eq. 2, and the minimisation of their sum (Eq. 1)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from cmbrl.errors import TrainingError
from cmbrl.latent.sizing import prior_rate_for
from cmbrl.latent.vae import VAE
from cmbrl.nn.checkpoint import resumable_steps
from cmbrl.nn.cuda_graphs import replayed
from cmbrl.nn.optimizers import adamw, one_cycle, take_step
from cmbrl.nn.training import Curve
from cmbrl.params.schema import LatentParams
from cmbrl.utils.runtime import no_denormals, torch_generator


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
    reconstruction = mse_loss(vae.decode(z), x, reduction="sum") / (2 * len(x) * deviation**2)
    # log_prior has the prior's value and its gradient in z, but no gradient in the prior's weights.
    pull = (score.detach() * z).sum()
    log_prior = pull + (log_density.sum() - pull).detach()
    with_entropy = log_prior.add(log_variance.sum(), alpha=0.5)
    return Losses(
        elbo=reconstruction.sub(with_entropy, alpha=1 / len(x)),
        score_matching=score_matching_loss(score, noise, std),
        reconstruction=reconstruction.detach(),
    )


CURVE_POINTS = 100
WEIGHT_DECAY = 0.01
ANNEALED = 0.7
"""The share of the steps after which sigma has its final value."""


@no_denormals()
def train_vae(
    vae: VAE, x: Tensor, context: Tensor, steps: int, params: LatentParams, seed: int
) -> Curve:
    """Train in place, on the device of `x`. The host reads the losses once per curve point."""
    generator = torch_generator(seed, "vae batches", device=x.device)
    done = torch.arange(1, steps + 1) / steps
    sigmas = vae.architecture.noise * params.annealing ** (1 - done / ANNEALED).clamp(min=0)
    peaks = torch.tensor([params.learning_rate, prior_rate_for(vae.architecture, params)])
    # Each step looks up its row of two rates and sigma, so no Python number changes between steps.
    plan = torch.cat([one_cycle(steps)[:, None] * peaks, sigmas[:, None]], 1).to(x.device)
    now, taken = plan[:1].clone(), x.new_zeros(1, dtype=torch.long)
    rates, sigma = now[0, :2], now[0, 2]
    networks = [*vae.encoder.parameters(), *vae.decoder.parameters()]
    optimizer = adamw([networks, vae.prior.parameters()], rates, WEIGHT_DECAY)
    span = math.ceil(steps / CURVE_POINTS)
    ends = [*range(span, steps, span), steps]
    totals = x.new_zeros(len(ends), len(Losses._fields))
    saved = nn.ModuleList([vae])
    saved.register_buffer("totals", totals)
    saved.register_buffer("taken", taken)

    def step() -> None:
        torch.index_select(plan, 0, taken, out=now)
        rows = torch.randint(len(x), (params.batch_size,), generator=generator, device=x.device)
        batch = x.index_select(0, rows), context.index_select(0, rows)
        losses = vae_losses(vae, *batch, generator, sigma)
        (losses.elbo + losses.score_matching).backward()
        take_step(optimizer)
        with torch.no_grad():
            totals.index_add_(0, taken // span, torch.stack(losses)[None])
        taken.add_(1)

    take = replayed(step, generator)
    for number in resumable_steps("Phase I: VAE", steps, saved, optimizer, generator):
        take()
        if number == ends[point := (number - 1) // span] and not totals[point].isfinite().all():
            raise diverged(number)
    vae.requires_grad_(False)
    return [
        {"step": end, **dict(zip(Losses._fields, (total / (end - start)).tolist(), strict=True))}
        for start, end, total in zip([0, *ends], ends, totals.cpu(), strict=False)
    ]


def diverged(step: int) -> TrainingError:
    return TrainingError(
        f"The VAE's loss became NaN or infinite by step {step}. Lower latent.learning_rate or "
        "latent.prior_learning_rate, or raise latent.noise."
    )
