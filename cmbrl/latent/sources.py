"""Count the sources that the columns mix, where their spectrum shows it."""

import torch
from torch import Tensor

from cmbrl.latent.spectrum import Spectrum
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_SOURCES, MAX_NONLINEAR = 48, 16
"""Up to the second number, a gap is sought even where nonlinear components fill it."""
GAP = 4.0
"""The least ratio of the last source's variance to that of any direction that the sources leave."""
FAINT = 1e-3
"""Below this share of the first component's variance, a gap counts for nothing."""
MIN_SHARE, EVIDENT_SHARE = 0.6, 0.9
"""Of the variance: that of all the columns for the first, and of each one for the second."""
SAMPLE_ROWS, RANDOM_FEATURES = 4_000, 400


def count_sources(rows: Rows, spectrum: Spectrum, seed: int) -> int | None:
    """Find the widest gap in the spectrum. None if there is no clear one.

    A nonlinear mixture has more components than sources. Those are functions of the sources, so
    only what a regression on the sources leaves of them counts against a gap.
    """
    generator, variances = torch_generator(seed, "sources"), spectrum.variances
    x, floor = rows.sample(SAMPLE_ROWS, generator).x.cpu(), FAINT * variances[0]
    gaps: dict[int | None, float] = {None: GAP}
    for count in range(2, min(MAX_SOURCES, len(rows) // 10, len(variances) - 1) + 1):
        last, following = variances[count - 1], variances[count].clamp(min=floor)
        may_hide = count <= min(MAX_NONLINEAR, len(variances) / 8)
        has_gap = may_hide or last >= GAP**0.5 * following
        if has_gap and variances[:count].sum() >= MIN_SHARE * variances.sum():
            components = x @ spectrum.directions[:, : 3 * count]
            sources = components[:, :count] / variances[:count].sqrt()
            left = _unexplained(components[:, count:], sources, generator)
            gaps[count] = float(last / left.max().clamp(floor, following))
    return max(gaps, key=gaps.__getitem__)


def is_evident_mixture(spectrum: Spectrum, sources: int | None) -> bool:
    """Whether every column is a mixture of at most half as many sources, and little else."""
    if sources is None or sources > len(spectrum.directions) / 2:
        return False
    parts = spectrum.directions.square() * spectrum.variances
    explained = parts[:, :sources].sum(1) >= EVIDENT_SHARE * parts.sum(1) - 1e-6
    last, following = spectrum.variances[sources - 1 : sources + 1]
    return bool(explained.all() and last >= GAP * following)


def _unexplained(targets: Tensor, given: Tensor, generator: torch.Generator) -> Tensor:
    """Compute each target's held-out squared error, for a regression on random features."""
    width = min(RANDOM_FEATURES, len(given) // 4)
    weights = torch.randn(given.shape[1], width, generator=generator) / given.shape[1] ** 0.5
    features = (given @ weights + torch.randn(width, generator=generator)).tanh().double()
    (seen, held), (known, unknown) = (
        own.tensor_split([3 * len(own) // 4]) for own in (features, targets.double())
    )
    slopes = torch.linalg.solve(seen.T @ seen + 0.01 * torch.eye(width), seen.T @ known)
    return (held @ slopes - unknown).square().mean(0).float()
