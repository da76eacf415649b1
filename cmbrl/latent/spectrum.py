"""The principal components of the training inputs, and the number of sources that they mix.

They size the VAE, and give it its starting weights.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.utils.linear import ridge
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_ROWS = 20_000
MAX_ROWS_IF_WIDE = 4_096


@dataclass(frozen=True)
class Spectrum:
    variances: Tensor
    """Largest first."""
    directions: Tensor
    """A column per variance."""

    @classmethod
    def of(cls, rows: Rows, seed: int) -> Self:
        limit = MAX_ROWS_IF_WIDE if rows.x.shape[1] > MAX_ROWS_IF_WIDE else MAX_ROWS
        x = rows.sample(limit, torch_generator(seed, "spectrum")).x.cpu()
        # The smaller of the two Gram matrices has the same eigenvalues.
        wide = x.shape[1] > len(x)
        values, vectors = torch.linalg.eigh(((x @ x.T) if wide else (x.T @ x)).double())
        values, vectors = values.flip(0).clamp(min=1e-9).float(), vectors.flip(1).float()
        return cls(values / len(x), x.T @ vectors / values.sqrt() if wide else vectors)

    def components_for(self, share: float) -> int:
        """Count the components that hold that share of the variance."""
        return int((self.variances.cumsum(0) < share * self.variances.sum()).sum()) + 1

    def loadings(self, latents: int, noise: float) -> Tensor:
        """Give W of probabilistic PCA, x = W z + noise. Components below the noise are zero."""
        strength = (self.variances[:latents] - noise**2).clamp(min=0).sqrt()
        return pad(self.directions[:, :latents] * strength, (0, latents - len(strength)))


MAX_SOURCES, MAX_NONLINEAR = 48, 16
"""Up to the second number, a gap is sought even where nonlinear components fill it."""
GAP = 4.0
"""The least ratio of the last source's variance to that of any direction that the sources leave."""
FAINT = 1e-3
"""Below this share of the first component's variance, a gap counts for nothing."""
MIN_SHARE, EVIDENT_SHARE = 0.6, 0.9
"""The sources hold the first share of all variance. In an evident mixture they also hold the second
share of each column's."""
SAMPLE_ROWS, RANDOM_FEATURES = 4_000, 400


def count_sources(rows: Rows, spectrum: Spectrum, seed: int) -> int | None:
    """Count the sources by the widest gap in the spectrum. None if there is no clear gap.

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
    cut = 3 * len(given) // 4
    slopes = ridge(features[:cut], targets[:cut], penalty=0.01)
    return (features[cut:] @ slopes - targets[cut:]).square().mean(0).float()
