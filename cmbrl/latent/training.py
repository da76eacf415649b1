"""Eq. 1: minimise the sum of the two losses."""

import math

import torch
from torch import Tensor, nn

from cmbrl.errors import TrainingError
from cmbrl.latent.losses import Losses, vae_losses
from cmbrl.latent.vae import VAE
from cmbrl.nn.checkpoint import resumable_steps
from cmbrl.nn.crossfit import Curve
from cmbrl.nn.schedule import adamw, one_cycle, take_step
from cmbrl.params.schema import LatentParams
from cmbrl.runtime import no_denormals, torch_generator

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
    networks = [*vae.encoder.parameters(), *vae.decoder.parameters()]
    optimizer = adamw([networks, vae.prior.parameters()], WEIGHT_DECAY)
    rates = [params.learning_rate, params.prior_learning_rate]
    span = math.ceil(steps / CURVE_POINTS)
    ends = [*range(span, steps, span), steps]
    totals = x.new_zeros(len(ends), len(Losses._fields))
    saved = nn.ModuleList([vae])
    saved.register_buffer("totals", totals)

    for step in resumable_steps("Phase I: VAE", steps, saved, optimizer, generator):
        rows = torch.randint(len(x), (params.batch_size,), generator=generator, device=x.device)
        sigma = vae.architecture.noise * params.annealing ** max(1 - step / steps / ANNEALED, 0)
        losses = vae_losses(vae, x[rows], context[rows], generator, sigma)
        (losses.elbo + losses.score_matching).backward()
        take_step(optimizer, [rate * one_cycle(step, steps) for rate in rates])
        point = (step - 1) // span
        totals[point] += torch.stack(losses).detach()
        if step == ends[point] and not totals[point].isfinite().all():
            raise diverged(step)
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
