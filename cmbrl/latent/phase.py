"""Phase I as a whole: size and train the VAE, drop its idle latents, and identify the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cmbrl.inputs.wide import WideFeatures
from cmbrl.latent.label_copy import LabelCopyDecoder
from cmbrl.latent.networks import FeatureDecoder, FeatureEncoder, PixelDecoder
from cmbrl.latent.priors import CustomPrior
from cmbrl.latent.representation import (
    IdentityRepresentation,
    Representation,
    VAERepresentation,
    posterior,
)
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
RESIDUAL_COMPONENTS = 1_024
"""The residual label scores read at most so many principal components."""


@dataclass(frozen=True)
class Latents:
    """The product of Phase I."""

    representation: Representation
    rows: Rows | None = None
    """The training rows' latents. None if they would only repeat the rows."""
    components: Tensor | None = None
    """The inputs' principal directions, if identified latents hold only the first of them."""

    def residual_features(self, parts: Sequence[Rows]) -> list[WideFeatures]:
        """Give what the latents leave of these rows' inputs, for Phase III's label scores."""
        if self.components is None:
            return []
        matrix = torch.cat([part.x.cpu() @ self.components for part in parts]).numpy()
        basis, encoded = self.components.numpy(), self.representation.count
        return [WideFeatures("rest", None, matrix, basis=basis, encoded=encoded)]


def fit_latents(rows: Rows, params: LatentParams, seed: int, device: torch.device) -> Latents:
    """Learn the latents of the training rows, unless their columns will do."""
    survey = Survey(rows, seed)
    if wants_identity(rows, params, survey):
        return Latents(IdentityRepresentation(rows.x.shape[1]))
    representation = _fit_vae(rows, params, survey, seed, device)
    latents = representation.training_latents(rows, device)
    if not (identifies(params) and representation.count):
        return Latents(representation, latents)

    unmixing = Unmixing.fit(latents, seed)
    latents = replace(latents, x=unmixing.flow(latents.x), hints=rows.hints.after_vae(True))
    components = None
    if rows.hints.channels is None and representation.count < len(survey.spectrum.variances):
        components = survey.spectrum.directions[:, :RESIDUAL_COMPONENTS].clone()
    return Latents(replace(representation, unmixing=unmixing), latents, components)


def _fit_vae(
    rows: Rows, params: LatentParams, survey: Survey, seed: int, device: torch.device
) -> VAERepresentation:
    vae = VAE(architecture_for(rows, params, survey), torch_generator(seed, "vae"))
    context = context_of(rows)
    vae.mean_context.copy_(context.mean(0))
    for network in (vae.encoder, vae.decoder):
        if isinstance(network, FeatureEncoder | FeatureDecoder):
            network.start_from(survey.spectrum, vae.architecture.noise)
        elif isinstance(network, PixelDecoder | LabelCopyDecoder):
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
    # Whitening each latent would blow up the faint ones, so all share one factor. The latents of
    # features start white, and measuring them in their uncertainty restores the inputs' geometry.
    unit = uncertainty[active].sqrt() if rows.hints.channels is None else torch.ones(len(active))
    scale = unit * (means.var(0) / unit**2).mean().sqrt() if len(active) else unit
    return VAERepresentation(vae, active, means.mean(0), scale, curve)
