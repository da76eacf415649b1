"""Eq. 1: minimise the sum of the two losses."""

import math

import torch
from torch import Tensor

from cmbrl.errors import TrainingError
from cmbrl.latent.losses import Losses, vae_losses
from cmbrl.latent.vae import VAE
from cmbrl.nn.crossfit import Curve
from cmbrl.params.schema import LatentParams
from cmbrl.progress import progress
from cmbrl.runtime import torch_stream

CURVE_POINTS = 100
WARM_UP_SHARE = 0.1


def one_cycle(done: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then half a cosine."""
    return min(done / WARM_UP_SHARE, 1) * 0.5 * (1 + math.cos(math.pi * done))


def train_vae(
    vae: VAE, x: Tensor, context: Tensor, steps: int, params: LatentParams, seed: int
) -> Curve:
    """Train in place, on the device of `x`. The host reads the losses once per curve point."""
    stream = torch_stream(seed, "vae batches", device=x.device)
    prior = list(vae.prior.parameters())
    networks = [p for name, p in vae.named_parameters() if not name.startswith("prior.")]
    optimizer = torch.optim.AdamW(
        [
            {"params": networks, "lr": params.learning_rate},
            {"params": prior, "lr": params.prior_learning_rate},
        ],
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: one_cycle((t + 0.5) / steps))
    curve: Curve = []
    recent: list[Tensor] = []
    for step in progress(range(1, steps + 1), "Phase I: VAE"):
        rows = torch.randint(len(x), (params.batch_size,), generator=stream, device=x.device)
        losses = vae_losses(vae, x[rows], context[rows], stream)
        optimizer.zero_grad()
        (losses.elbo + losses.score_matching).backward()
        optimizer.step()
        schedule.step()
        recent.append(torch.stack(losses).detach())
        if len(recent) * CURVE_POINTS >= steps or step == steps:
            means = dict(zip(Losses._fields, torch.stack(recent).mean(0).tolist(), strict=True))
            if not all(map(math.isfinite, means.values())):
                raise diverged(step)
            curve.append({"step": step, **means})
            recent.clear()
    vae.requires_grad_(False)
    return curve


def diverged(step: int) -> TrainingError:
    return TrainingError(
        f"The VAE's loss became NaN or infinite by step {step}. Lower latent.learning_rate or "
        "latent.prior_learning_rate, or raise latent.noise."
    )
