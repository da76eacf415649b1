"""Eq. 2: the ELBO and score matching, each with the other's parameters held constant."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from cmbrl.latent.vae import VAE


class Losses(NamedTuple):
    elbo: Tensor
    """-E_q[log p(x|z) + log p(z|y,u) - log q(z|x)], up to log C. Trains encoder and decoder."""
    score_matching: Tensor
    """E_q |grad log q(z|x) - grad log p(z|y,u)|^2. Trains the prior."""
    reconstruction: Tensor
    """The ELBO's first term, the only one that is comparable from step to step."""


def score_matching_loss(score: Tensor, noise: Tensor, std: Tensor) -> Tensor:
    """For z = mean + std * noise, the score of q is -noise / std, so no Hessian is needed."""
    return mse_loss(score, noise / -std.detach(), reduction="sum") / len(score)


def vae_losses(
    vae: VAE, x: Tensor, context: Tensor, generator: torch.Generator, sigma: Tensor | None = None
) -> Losses:
    """Compute both losses as means over the rows. `sigma` takes the place of the decoder's."""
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
    # The prior's gradient in z, and with the constant below its value, but no path to its weights.
    pull = (score.detach() * z).sum()
    log_prior = pull + (log_density.sum() - pull).detach()
    with_entropy = log_prior.add(log_variance.sum(), alpha=0.5)
    return Losses(
        elbo=reconstruction.sub(with_entropy, alpha=1 / len(x)),
        score_matching=score_matching_loss(score, noise, std),
        reconstruction=reconstruction.detach(),
    )
