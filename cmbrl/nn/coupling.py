"""A Gaussian prior p(z | y, u) whose latents depend on each other.

Its precision is S + D(y, u). The diagonal D differs between the cells of (y, u), and the couplings
S are the same in all. That is the paper's non-factorised prior, with T(z) = [z, z z'] and a sparse
lambda. Its normalising constant is known, so it is fitted by maximum likelihood.
"""

import torch
from torch import Tensor

from cmbrl.nn.cells import Cells
from cmbrl.nn.minimize import minimize

STEPS = 150
MAX_UNEXPLAINED = 1 / 3
"""The prior may leave this share of the differences between the cells' covariances."""
LEAST_PRECISION = 0.02
SPARSITY = 0.01
"""Nats for each unit of partial correlation. Where the cells do not decide, latents stay apart."""


def coupled_map(cells: Cells, rows: float) -> Tensor | None:
    """Find the map that makes this prior most likely. None if the prior does not fit the cells.

    Misfit is the Kullback-Leibler divergence from the cells' own covariances, for each degree of
    freedom that is left. Sampling alone gives 1 / (2 rows). It must also be below that of the
    latents as they are, with no couplings. Many latents and few cells would fit by chance.
    """
    count, size = cells.covariances.shape[:2]
    pairs = size * (size - 1) // 2
    free = (count - 3) * pairs
    if free <= 0 or count <= size / 2:
        return None
    own = cells.shares @ cells.covariances.logdet() / 2
    pooled = torch.einsum("c,cij->ij", cells.shares, cells.covariances).logdet() / 2
    allowed = MAX_UNEXPLAINED * (pooled - own) / ((count - 1) * (pairs + size))
    if allowed < 1 / (2 * rows):
        return None
    identity, unit = torch.eye(size).double(), cells.shares.rsqrt()[:, None]

    def misfit(matrix: Tensor, couplings: Tensor, diagonals: Tensor) -> Tensor:
        matrix = matrix / matrix.norm(dim=0)
        covariances = matrix.T @ cells.covariances @ matrix
        loss = gaussian_loss(covariances, precisions(couplings, diagonals * unit))
        return cells.shares @ loss - matrix.slogdet()[1] - size / 2 - own

    def loss(matrix: Tensor, couplings: Tensor, diagonals: Tensor) -> Tensor:
        penalty = coupling_penalty(couplings, cells.shares @ (diagonals * unit))
        return misfit(matrix, couplings, diagonals) + penalty

    start = [identity, 0 * identity, -cells.variances(identity).log() / unit]
    found = minimize(loss, start, STEPS)
    independent = misfit(*start) / (free + 2 * pairs)
    return found[0] if misfit(*found) / free < min(allowed, independent) else None


def precisions(couplings: Tensor, diagonals: Tensor) -> Tensor:
    """Build S + D for each cell, from the upper triangle of S and the logarithms of D."""
    upper = couplings.triu(1)
    return upper + upper.T + torch.diag_embed(diagonals.clamp(max=20).exp())


def coupling_penalty(couplings: Tensor, diagonal: Tensor) -> Tensor:
    """A smoothed L1 norm, given the mean logarithms of D."""
    scale = (-diagonal / 2).exp()
    partial = couplings.triu(1) * torch.outer(scale, scale)
    return SPARSITY * (partial.square() + 1e-3).sqrt().sum()


def gaussian_loss(covariances: Tensor, precisions: Tensor) -> Tensor:
    """Compute each cell's mean negative log-likelihood, up to a constant."""
    return ((precisions * covariances).sum((1, 2)) - log_determinants(precisions)) / 2


def log_determinants(precisions: Tensor) -> Tensor:
    """Near zero the logarithm goes on as a parabola, which leads an optimiser back."""
    values = torch.linalg.eigvalsh(precisions)
    below = (values / LEAST_PRECISION - 1).clamp(max=0)
    return (values.clamp(min=LEAST_PRECISION).log() + below - below.square() / 2).sum(1)
