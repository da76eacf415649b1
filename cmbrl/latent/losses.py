"""Eq. 2: the ELBO and score matching, each with the other's parameters held constant."""

from typing import NamedTuple

import torch
from torch import Tensor

from cmbrl.latent.priors import Prior
from cmbrl.latent.vae import VAE


class Losses(NamedTuple):
    elbo: Tensor
    """-E_q[log p(x|z) + log p(z|y,u) - log q(z|x)], up to log C. Trains encoder and decoder."""
    score_matching: Tensor
    """E_q |grad log q(z|x) - grad log p(z|y,u)|^2. Trains the prior."""
    reconstruction: Tensor
    """The ELBO's first term, the only one that is comparable from step to step."""


def log_density_and_score(prior: Prior, z: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """log p(z | y, u) as a constant, and its gradient in z as a function of the prior alone."""
    z = z.detach().requires_grad_()
    log_density = prior(context)(z)
    (score,) = torch.autograd.grad(log_density.sum(), z, create_graph=True)
    return log_density.detach(), score


def score_matching_loss(score: Tensor, noise: Tensor, std: Tensor) -> Tensor:
    """For z = mean + std * noise, the score of q is -noise / std, so no Hessian is needed."""
    return (score + noise / std.detach()).square().sum(-1).mean()


def vae_losses(
    vae: VAE, x: Tensor, context: Tensor, generator: torch.Generator, sigma: float | None = None
) -> Losses:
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
    z = mean + std * noise
    log_density, score = log_density_and_score(vae.prior, z, context)
    # This has the prior's value and its gradient in z, but no path to the prior's parameters.
    log_prior = log_density + (score.detach() * (z - z.detach())).sum(-1)
    entropy = 0.5 * log_variance.sum(-1)
    reconstruction = vae.reconstruction_loss(x, z, sigma)
    return Losses(
        elbo=(reconstruction - log_prior - entropy).mean(),
        score_matching=score_matching_loss(score, noise, std),
        reconstruction=reconstruction.detach().mean(),
    )
