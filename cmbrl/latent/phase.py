"""Phase I as a whole: size and train the VAE, drop its idle latents, and identify the others."""

from dataclasses import replace
from typing import NamedTuple

import torch

from cmbrl.latent.networks import FeatureDecoder, FeatureEncoder, PixelDecoder
from cmbrl.latent.parted import PartedDecoder
from cmbrl.latent.priors import CustomPrior
from cmbrl.latent.representation import Representation, posterior
from cmbrl.latent.rest import Rest
from cmbrl.latent.sizing import Survey, architecture_for, identifies, steps_for, wants_identity
from cmbrl.latent.training import diverged, train_vae
from cmbrl.latent.vae import VAE, context_of
from cmbrl.nn.unmixing import Unmixing
from cmbrl.params.schema import LatentParams
from cmbrl.utils.plugins import is_import_path
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

ACTIVE_RATIO = 0.5
"""A latent is active if its mean varies over the rows by this share of its posterior variance."""
SUMMARY_ROWS = 20_000


class Latents(NamedTuple):
    representation: Representation
    rows: Rows | None
    """The training rows' latents. None if the columns themselves serve as latents."""


def fit_latents(rows: Rows, params: LatentParams, seed: int, device: torch.device) -> Latents:
    survey = Survey(rows, seed)
    if wants_identity(rows, params, survey):
        return Latents(Representation.identity(rows.x.shape[1]), None)
    found = _fit_vae(rows, params, survey, seed, device)
    latents = found.training_latents(rows, device)
    if not (identifies(params) and found.count):
        return Latents(found, latents)
    unmixing = Unmixing.fit(latents, seed)
    found = replace(found, unmixing=unmixing)
    z = unmixing.flow(latents.x)
    if rows.hints.channels is None and found.count < rows.x.shape[1]:
        taken = survey.spectrum.directions[:, : found.count].clone()
        rest, scores, predicts = Rest.fit(taken, rows, seed)
        if predicts:
            found, z = replace(found, rest=rest), torch.cat([z, scores], 1)
    return Latents(found, replace(latents, x=z, hints=found.hints_after(rows.hints)))


def _fit_vae(
    rows: Rows, params: LatentParams, survey: Survey, seed: int, device: torch.device
) -> Representation:
    vae = VAE(architecture_for(rows, params, survey), torch_generator(seed, "vae"))
    context = context_of(rows)
    vae.mean_context.copy_(context.mean(0))
    for network in (vae.encoder, vae.decoder):
        if isinstance(network, FeatureEncoder | FeatureDecoder):
            network.start_from(survey.spectrum, vae.architecture.noise)
        elif isinstance(network, PixelDecoder | PartedDecoder):
            network.start_from(rows.x)
    steps = steps_for(rows, params)
    stored_prior = vae.prior
    if is_import_path(params.prior):
        sizes = vae.architecture.latents, context.shape[1]
        vae.prior = CustomPrior(params.prior, *sizes, torch_generator(seed, "prior"))
    curve = train_vae(vae.to(device), rows.x.to(device), context.to(device), steps, params, seed)
    vae.prior = stored_prior

    sample = rows.sample(SUMMARY_ROWS, torch_generator(seed, "latent summary"))
    means, log_variances = posterior(vae, sample, device)
    if not (means.isfinite().all() and log_variances.isfinite().all()):
        raise diverged(steps)
    uncertainty = log_variances.exp().mean(0)
    active = (means.var(0) > ACTIVE_RATIO * uncertainty).nonzero()[:, 0]
    means = means[:, active]
    # Whitening each latent would blow up the faint ones, so they share one factor. Features'
    # latents start white: in units of their uncertainty, they get the inputs' geometry back.
    unit = uncertainty[active].sqrt() if rows.hints.channels is None else torch.ones(len(active))
    scale = unit * (means.var(0) / unit**2).mean().sqrt() if len(active) else unit
    return Representation(vae, active, means.mean(0), scale, curve)
