"""The principal components of the training inputs, which size the VAE and give it a start."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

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
        """How many components hold that share of the variance."""
        return int((self.variances.cumsum(0) < share * self.variances.sum()).sum()) + 1

    def loadings(self, latents: int, noise: float) -> Tensor:
        """W of probabilistic PCA, x = W z + noise. Components fainter than the noise are zero."""
        strength = (self.variances[:latents] - noise**2).clamp(min=0).sqrt()
        return pad(self.directions[:, :latents] * strength, (0, latents - len(strength)))
