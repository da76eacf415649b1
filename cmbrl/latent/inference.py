"""Eq. 7: the latents of a new input, found by optimisation."""

import torch
from torch import Tensor

from cmbrl.latent.vae import VAE
from cmbrl.params.schema import InferenceParams


@torch.enable_grad()
def optimize_latents(vae: VAE, x: Tensor, blanket: Tensor, params: InferenceParams) -> Tensor:
    """argmin_z  -log p(x | z) + lambda_1 |z_blanket|^2 + lambda_2 |z_other|^2,  from q's mean.

    The loss is a sum over rows and Adam works element by element, so a row's result does not
    depend on the other rows of its batch.
    """
    z = vae.encode(x)[0].detach().clone().requires_grad_()
    penalty = torch.full((z.shape[1],), params.spurious_penalty, device=z.device)
    penalty[blanket] = params.blanket_penalty
    optimizer = torch.optim.Adam([z], params.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params.steps)
    for _ in range(params.steps):
        optimizer.zero_grad()
        (vae.reconstruction_loss(x, z).sum() + (penalty * z.square()).sum()).backward()
        optimizer.step()
        schedule.step()
    return z.detach()
