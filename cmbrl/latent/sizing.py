"""Choose the encoder, its size and its steps where the parameters say `auto`."""

from functools import cached_property
from typing import TypeVar

from cmbrl.errors import InputError
from cmbrl.latent.label_copy import copy_and_tint_sizes
from cmbrl.latent.spectrum import Spectrum, count_sources, is_evident_mixture
from cmbrl.latent.vae import Architecture, context_of
from cmbrl.params.schema import Auto, LatentParams
from cmbrl.utils.rows import Rows

T = TypeVar("T", int, float)

TABLE_COLUMNS, ARRAY_COLUMNS, UNRELATED_COLUMNS = 512, 128, 2_048
"""Up to so many columns are the latents themselves. The last limit holds if they hardly covary."""
PIXEL_NOISE, IDENTIFIED_NOISE = 0.8, 0.5
"""The decoder's sigma. A smaller one keeps more latents active, so that there is room for shapes
beside a shortcut."""
SHAPE_LATENTS, LABEL_COPY_NOISE = 3, 2.4
"""For `LabelCopyEncoder`. A decoder that knew more of the shape would not use the label's copy."""
PRIOR_RATE, LABEL_COPY_PRIOR_RATE = 0.001, 0.00001
"""With a copied label the prior learns slowly. Eq. 7 does not read it, and so would lose whatever
it learnt of the classes' shapes."""
KEPT_VARIANCE = 0.95
MAX_AUTO_LATENTS = 256
IDENTIFIED_LATENTS = 24
"""For features whose spectrum has no gap. With more, one factor splits over several latents."""


def _unless_auto(value: T | Auto, automatic: T) -> T:
    return automatic if isinstance(value, str) else value


class Survey:
    """What Phase I reads from the rows before it trains. Each part is computed when first read."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self.rows, self.seed = rows, seed

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum.of(self.rows, self.seed)

    @cached_property
    def sources(self) -> int | None:
        return count_sources(self.rows, self.spectrum, self.seed)


def identifies(params: LatentParams) -> bool:
    """Whether the VAE's latents are unmixed afterwards."""
    return params.identify is not False


def wants_identity(rows: Rows, params: LatentParams, survey: Survey) -> bool:
    """Decide whether the columns themselves are the latents.

    They are if they are few, or so unrelated that a bottleneck must lose some of them.
    A narrow array has no names to lose, so it is compressed if it is evidently a mixture.
    """
    columns = rows.x.shape[1]
    if rows.hints.keep and params.encoder in ("x", "xyu"):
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
        may_mix = identifies(params) and not is_table and rows.hints.channels is None
        return not (may_mix and is_evident_mixture(survey.spectrum, survey.sources))
    if rows.hints.channels is not None or columns > UNRELATED_COLUMNS:
        return False
    return survey.spectrum.components_for(0.6) > len(survey.spectrum.variances) / 4


def architecture_for(rows: Rows, params: LatentParams, survey: Survey) -> Architecture:
    """Size the VAE.

    Pixels hold much that does not matter, so they are compressed hard. Features are compressed
    hard only if their latents are identified, since the residual label scores then keep the rest.
    """
    inputs, channels, labels = rows.x.shape[1], rows.hints.channels, 0
    if channels is not None and params.encoder == "xyu" and not params.smooth:
        labels, noise = rows.classes or 1, LABEL_COPY_NOISE
        latents = _unless_auto(params.size, SHAPE_LATENTS) + sum(
            copy_and_tint_sizes(labels, channels)
        )
    elif channels is not None:
        latents = _unless_auto(params.size, 32 if inputs <= 1_024 else 64)
        noise = IDENTIFIED_NOISE if identifies(params) else PIXEL_NOISE
    else:
        if identifies(params):
            needed = survey.sources or min(inputs, IDENTIFIED_LATENTS)
        else:
            needed = max(survey.spectrum.components_for(KEPT_VARIANCE), min(inputs, 32))
        latents = _unless_auto(params.size, min(needed, MAX_AUTO_LATENTS))
        # Well below the faintest component that has a latent, so that it stays active.
        noise = max(0.5 * survey.spectrum.variances[:latents][-1].sqrt().item(), 0.05)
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
    )


def prior_rate_for(architecture: Architecture, params: LatentParams) -> float:
    rate = LABEL_COPY_PRIOR_RATE if architecture.labels else PRIOR_RATE
    return _unless_auto(params.prior_learning_rate, rate)


def steps_for(rows: Rows, params: LatentParams) -> int:
    """Choose the number of training steps, which is about eight epochs.

    Features start from PCA, and so need fewer steps than pixels. They need fewer still where the
    unmixing, and not the VAE, rotates their latents.
    """
    fewest, most = 1_500, 6_000
    if rows.hints.channels is None:
        fewest, most = (100, 100) if identifies(params) else (200, 2_000)
    return _unless_auto(params.steps, min(max(8 * len(rows) // params.batch_size, fewest), most))
