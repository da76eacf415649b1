"""The principal components of the training inputs, and the number of sources that they mix.

They size the VAE, and give it its starting weights.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.utils.linear import ridge
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_ROWS = 20_000
MAX_ROWS_IF_WIDE = 4_096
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


class Spectrum:
    """Each part is computed when it is first read, so pixels and narrow tables cost nothing."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self.rows, self.seed = rows, seed

    @cached_property
    def components(self) -> tuple[Tensor, Tensor]:
        """The variances, largest first, and the directions, with a column per variance."""
        limit = MAX_ROWS_IF_WIDE if self.rows.x.shape[1] > MAX_ROWS_IF_WIDE else MAX_ROWS
        x = self.rows.sample(limit, torch_generator(self.seed, "spectrum")).x.cpu()
        # The smaller of the two Gram matrices has the same eigenvalues.
        wide = x.shape[1] > len(x)
        values, vectors = torch.linalg.eigh(((x @ x.T) if wide else (x.T @ x)).double())
        values, vectors = values.flip(0).clamp(min=1e-9).float(), vectors.flip(1).float()
        return values / len(x), x.T @ vectors / values.sqrt() if wide else vectors

    @property
    def variances(self) -> Tensor:
        return self.components[0]

    def components_for(self, share: float) -> int:
        """Count the components that hold that share of the variance."""
        return int((self.variances.cumsum(0) < share * self.variances.sum()).sum()) + 1

    def noise_for(self, latents: int) -> float:
        """Choose a noise well below the faintest component with a latent, so that it is active."""
        return max(0.5 * self.variances[:latents][-1].sqrt().item(), 0.05)

    def loadings(self, latents: int, noise: float) -> Tensor:
        """Give W of probabilistic PCA, x = W z + noise. Components below the noise are zero."""
        variances, directions = self.components
        strength = (variances[:latents] - noise**2).clamp(min=0).sqrt()
        return pad(directions[:, :latents] * strength, (0, latents - len(strength)))

    @cached_property
    def sources(self) -> int | None:
        """Count the sources by the widest gap in the spectrum. None if there is no clear gap.

        A nonlinear mixture has more components than sources. Those are functions of the sources,
        so only what a regression on the sources leaves of them counts against a gap.
        """
        generator = torch_generator(self.seed, "sources")
        variances, directions = self.components
        x, floor = self.rows.sample(SAMPLE_ROWS, generator).x.cpu(), FAINT * variances[0]
        gaps: dict[int | None, float] = {None: GAP}
        for count in range(2, min(MAX_SOURCES, len(self.rows) // 10, len(variances) - 1) + 1):
            last, following = variances[count - 1], variances[count].clamp(min=floor)
            may_hide = count <= min(MAX_NONLINEAR, len(variances) / 8)
            has_gap = may_hide or last >= GAP**0.5 * following
            if has_gap and variances[:count].sum() >= MIN_SHARE * variances.sum():
                components = x @ directions[:, : 3 * count]
                sources = components[:, :count] / variances[:count].sqrt()
                left = _unexplained(components[:, count:], sources, generator)
                gaps[count] = float(last / left.max().clamp(floor, following))
        return max(gaps, key=gaps.__getitem__)

    def is_evident_mixture(self) -> bool:
        """Whether every column is a mixture of at most half as many sources, and little else."""
        (variances, directions), sources = self.components, self.sources
        if sources is None or sources > len(directions) / 2:
            return False
        parts = directions.square() * variances
        explained = parts[:, :sources].sum(1) >= EVIDENT_SHARE * parts.sum(1) - 1e-6
        last, following = variances[sources - 1 : sources + 1]
        return bool(explained.all() and last >= GAP * following)


def _unexplained(targets: Tensor, given: Tensor, generator: torch.Generator) -> Tensor:
    """Compute each target's held-out squared error, for a regression on random features."""
    width = min(RANDOM_FEATURES, len(given) // 4)
    weights = torch.randn(given.shape[1], width, generator=generator) / given.shape[1] ** 0.5
    features = (given @ weights + torch.randn(width, generator=generator)).tanh().double()
    cut = 3 * len(given) // 4
    slopes = ridge(features[:cut], targets[:cut], penalty=0.01)
    return (features[cut:] @ slopes - targets[cut:]).square().mean(0).float()
