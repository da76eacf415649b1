"""Phase I as a whole: size and train the VAE, drop its idle latents, and identify the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.wide import WideFeatures
from cmbrl.latent import networks
from cmbrl.latent.edges import MIN_SIDE, is_picture
from cmbrl.latent.priors import CustomPrior
from cmbrl.latent.representation import IdentityRepresentation, Representation, VAERepresentation
from cmbrl.latent.spectrum import Spectrum
from cmbrl.latent.vae import VAE, Architecture, context_of, diverged, posterior, train_vae
from cmbrl.nn.unmixing import Unmixing
from cmbrl.params.schema import Auto, LatentParams
from cmbrl.utils.linear import ridge
from cmbrl.utils.plugins import is_import_path
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

T = TypeVar("T", int, float)

TABLE_COLUMNS, ARRAY_COLUMNS, UNRELATED_COLUMNS = 512, 128, 2_048
"""Up to so many columns are the latents themselves. The last limit holds if they hardly covary."""
PIXEL_NOISE, IDENTIFIED_NOISE = 0.8, 0.5
"""The decoder's sigma. A smaller one keeps more latents active, so that there is room for shapes
beside a shortcut."""
SHAPE_LATENTS, LABEL_COPY_NOISE = 3, 2.4
"""For `LabelCopyEncoder`. A decoder that knew more of the shape would not use the label's copy."""
EDGE_LATENTS, EDGE_ROWS = 48, 5_000
KEPT_VARIANCE = 0.95
MAX_AUTO_LATENTS = 256
IDENTIFIED_LATENTS = 24
"""For features whose spectrum has no gap. With more, one factor splits over several latents."""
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
    spectrum = Spectrum(rows, seed)
    if wants_identity(rows, params, spectrum):
        return Latents(IdentityRepresentation(rows.x.shape[1]))
    representation = _fit_vae(rows, params, spectrum, seed, device)
    latents = representation.training_latents(rows, device)
    if not (params.identify and representation.count):
        return Latents(representation, latents)

    unmixing = Unmixing.fit(latents, seed)
    identified, hints = unmixing.flow(latents.x), rows.hints.after_vae(identified=True)
    if hints.jitter:
        hints = replace(hints, noise=ridge(latents.x, identified, penalty=1).T.tolist())
    latents = replace(latents, x=identified, hints=hints)
    components = None
    if rows.hints.channels is None and representation.count < len(spectrum.variances):
        _, directions = spectrum.components
        components = directions[:, :RESIDUAL_COMPONENTS].clone()
    return Latents(replace(representation, unmixing=unmixing), latents, components)


def _fit_vae(
    rows: Rows, params: LatentParams, spectrum: Spectrum, seed: int, device: torch.device
) -> VAERepresentation:
    architecture = architecture_for(rows, params, spectrum)
    vae = VAE(architecture, torch_generator(seed, "vae"))
    context = context_of(rows)
    vae.mean_context.copy_(context.mean(0))
    if isinstance(vae.decoder, networks.PixelDecoder | networks.LabelCopyDecoder):
        vae.decoder.start_from(rows.x)
    if isinstance(vae.encoder, networks.EdgeEncoder):
        _fit_edge_encoder(vae.encoder, rows, seed)
    elif isinstance(vae.encoder, networks.FeatureEncoder):
        loadings = spectrum.loadings(architecture.latents, architecture.noise)
        vae.encoder.start_from(loadings, architecture.noise)
        vae.decoder.get_buffer("linear").copy_(loadings.T)
    steps = steps_for(rows, params, architecture)
    stored_prior = vae.prior
    if is_import_path(params.prior):
        sizes = architecture.latents, architecture.context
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
    # PCA are white, and measuring them in their uncertainty restores the inputs' geometry.
    is_pca = rows.hints.channels is None or architecture.width
    unit = uncertainty[active].sqrt() if is_pca else torch.ones(len(active))
    scale = unit * (means.var(0) / unit**2).mean().sqrt() if len(active) else unit
    return VAERepresentation(vae, active, means.mean(0), scale, curve)


def _fit_edge_encoder(encoder: networks.EdgeEncoder, rows: Rows, seed: int) -> None:
    """Take the principal components of the edges that outlast small shifts (oriented PCA)."""
    generator, latents = torch_generator(seed, "edges"), len(encoder.log_variance)
    rows = rows.sample(EDGE_ROWS, generator).to(CPU)
    encoder.features.start_from(rows.x)
    steadying = encoder.features.steadying(rows.x, 2 * latents, generator)
    spectrum = Spectrum(rows.with_x(encoder.features(rows.x) @ steadying), seed)
    noise = spectrum.noise_for(latents)
    encoder.start_from(spectrum.loadings(latents, noise), noise)
    encoder.linear.copy_(steadying @ encoder.linear)


def _unless_auto(value: T | Auto, automatic: T) -> T:
    return automatic if isinstance(value, str) else value


def wants_identity(rows: Rows, params: LatentParams, spectrum: Spectrum) -> bool:
    """Decide whether the columns themselves are the latents.

    They are if they are few, or so unrelated that a bottleneck must lose some of them.
    A narrow array has no names to lose, so it is compressed if it is evidently a mixture.
    """
    columns = rows.x.shape[1]
    if rows.hints.keep and params.encoder in ("x", "xyu", "edges"):
        raise InputError(
            "data.keep needs the columns themselves as latents, and a VAE mixes them. "
            "Set latent.encoder to identity."
        )
    if params.encoder != "auto":
        return params.encoder == "identity"
    if rows.hints.keep:
        return True
    is_table = rows.hints.kind == "table"
    if columns <= (TABLE_COLUMNS if is_table else ARRAY_COLUMNS):
        may_mix = params.identify and not is_table and rows.hints.channels is None
        return not (may_mix and spectrum.is_evident_mixture())
    if rows.hints.channels is not None or columns > UNRELATED_COLUMNS:
        return False
    return spectrum.components_for(0.6) > len(spectrum.variances) / 4


def architecture_for(rows: Rows, params: LatentParams, spectrum: Spectrum) -> Architecture:
    """Size the VAE.

    Pixels hold much that does not matter, so they are compressed hard. Features are compressed
    hard only if their latents are identified, since the residual label scores then keep the rest.
    """
    inputs, channels, labels = rows.x.shape[1], rows.hints.channels, 0
    if width := _width_for_edges(rows, params):
        latents, noise = _unless_auto(params.size, EDGE_LATENTS), IDENTIFIED_NOISE
    elif channels is not None and params.encoder == "xyu" and not params.smooth:
        labels, noise = rows.classes or 1, LABEL_COPY_NOISE
        shapes = _unless_auto(params.size, SHAPE_LATENTS)
        latents = shapes + sum(networks.copy_and_tint_sizes(labels, channels))
    elif channels is not None:
        latents = _unless_auto(params.size, 32 if inputs <= 1_024 else 64)
        noise = IDENTIFIED_NOISE if params.identify else PIXEL_NOISE
    else:
        if params.identify:
            needed = spectrum.sources or min(inputs, IDENTIFIED_LATENTS)
        else:
            needed = max(spectrum.components_for(KEPT_VARIANCE), min(inputs, 32))
        latents = _unless_auto(params.size, min(needed, MAX_AUTO_LATENTS))
        noise = spectrum.noise_for(latents)
    return Architecture(
        inputs=inputs,
        context=context_of(rows).shape[1],
        latents=latents,
        hidden=params.hidden,
        noise=_unless_auto(params.noise, noise),
        prior=params.prior,
        encoder_sees_context=params.encoder == "xyu",
        channels=channels,
        smooth=params.smooth,
        labels=labels,
        width=width,
    )


def _width_for_edges(rows: Rows, params: LatentParams) -> int:
    """Give the images' width if their edges are to be read, and otherwise 0."""
    channels, width = rows.hints.channels or 1, rows.hints.width or 1
    suits = is_picture(rows.x.shape[1] // (channels * width), width) and not params.smooth
    if params.encoder == "edges" and not suits:
        raise InputError(
            f"latent.encoder: edges needs the pixels of images, of at least {MIN_SIDE} a side and "
            "at most twice as long as wide, and latent.smooth: false. Leave it at auto."
        )
    return width if suits and params.encoder in ("auto", "edges") else 0


def steps_for(rows: Rows, params: LatentParams, architecture: Architecture) -> int:
    """Choose the number of training steps, which is about eight epochs.

    Features start from PCA, and so need fewer steps than pixels. They need fewer still where the
    unmixing, and not the VAE, rotates their latents. Edges train only the decoder.
    """
    fewest, most = (300, 600) if architecture.width else (1_500, 6_000)
    if rows.hints.channels is None:
        fewest, most = (100, 100) if params.identify else (200, 2_000)
    return _unless_auto(params.steps, min(max(8 * len(rows) // params.batch_size, fewest), most))
