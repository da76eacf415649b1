"""A Gaussian prior p(z | y, u) whose latents depend on each other, and the map to them.

Its precision is S + D(y, u). The diagonal D differs between the strata of (y, u), and the couplings
S are the same in all. That is the paper's non-factorised prior, with T(z) = [z, z z'] and a sparse
lambda. Its normalising constant is known, so it is fitted by maximum likelihood.

`coupled_map` finds a linear map. `fit_flow` then undoes a mildly nonlinear mixing: with more strata
than latents, the prior identifies such a map too, as in the paper's Theorem 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import scipy
import torch
from torch import Tensor

from cmbrl.nn.optimizers import AdamW, one_cycle
from cmbrl.utils.groups import sums_by
from cmbrl.utils.rows import Rows

LABEL_BINS = 4
"""A number is cut at its quantiles into this many classes."""
PRIOR_ROWS = 10
"""A stratum's mean and covariance are shrunk to the pooled ones, as if by so many rows."""


@dataclass(frozen=True)
class Strata:
    """A partition of the rows, with the covariance of their residuals in each part."""

    index: Tensor
    """Each row's stratum."""
    shares: Tensor
    """Each stratum's share of the weight."""
    covariances: Tensor
    """(strata, columns, columns)."""

    @classmethod
    def of(cls, residuals: Tensor, by: Tensor, weight: Tensor) -> Self:
        index = by.unique(return_inverse=True)[1]
        scaled = (residuals * weight.sqrt()[:, None])[index.argsort(stable=True)]
        sums = torch.stack([part.T @ part for part in scaled.split(index.bincount().tolist())])
        shares = index.bincount(weight)
        prior = PRIOR_ROWS * weight.square().sum()
        covariances = (sums + prior * sums.sum(0)) / (shares + prior)[:, None, None]
        return cls(index, shares, covariances + 1e-6 * torch.eye(residuals.shape[1]))

    def variances(self, matrix: Tensor) -> Tensor:
        """Compute the variances of the latents `residuals @ matrix`, as (strata, latents)."""
        return (self.covariances @ matrix * matrix).sum(1)


def stratum_of(rows: Rows) -> Tensor:
    """Number each combination of class and domain."""
    return label_classes(rows) * len(rows.domains) + rows.u


def residuals_of(rows: Rows) -> Tensor:
    """Subtract the mean given (y, u) from x."""
    weight = weights_of(rows)
    residuals = rows.x.double() - weight @ rows.x.double()
    if rows.classes is None:
        y = rows.y.double() - weight @ rows.y.double()
        slopes = (weight * y) @ residuals / (weight @ y.square()).clamp(min=1e-12)
        residuals = residuals - torch.outer(y, slopes)
    for by in (label_classes(rows), rows.u, stratum_of(rows)):
        residuals = residuals - means_by(by, residuals, weight)
    return residuals


def weights_of(rows: Rows) -> Tensor:
    """Give each row's share of the total weight, in double precision."""
    weight = torch.ones_like(rows.u) if rows.weight is None else rows.weight
    return weight.double() / weight.double().sum()


def label_classes(rows: Rows) -> Tensor:
    """Return each row's class, or for a numeric label its quantile bin."""
    if rows.classes is not None:
        return rows.y
    cuts = rows.y.sort().values[torch.arange(1, LABEL_BINS) * len(rows) // LABEL_BINS]
    return torch.bucketize(rows.y, cuts)


def means_by(index: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """Give each row the mean of those with its index, shrunk towards zero."""
    shares = index.bincount(weight) + PRIOR_ROWS * weight.square().sum()
    return (sums_by(index, values * weight[:, None]) / shares[:, None])[index]


MAX_UNEXPLAINED = 1 / 3
"""The prior may leave this share of the differences between the strata' covariances."""
MIN_PRECISION = 0.02
SPARSITY = 0.01
"""The L1 penalty, in nats for each unit of partial correlation between two latents."""
FLOW_HIDDEN, FLOW_STEPS, FLOW_BATCH_SIZE, FLOW_LEARNING_RATE = 32, 700, 384, 0.025


@torch.enable_grad()
def minimize(loss: Callable[..., Tensor], start: list[Tensor], steps: int) -> list[Tensor]:
    """Minimise `loss(*tensors)` by L-BFGS-B. The tensors are in double precision, on the CPU."""

    def tensors(flat: Tensor) -> list[Tensor]:
        parts = flat.split([own.numel() for own in start])
        return [part.view(own.shape) for part, own in zip(parts, start, strict=True)]

    def value_and_gradient(values: Any) -> tuple[float, Any]:
        flat = torch.tensor(values, requires_grad=True)
        value = loss(*tensors(flat))
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    flat = torch.cat([own.flatten() for own in start])
    options = {"maxiter": steps, "ftol": 1e-7}
    found = scipy.optimize.minimize(
        value_and_gradient, flat.numpy(), jac=True, method="L-BFGS-B", options=options
    )
    return [own.clone() for own in tensors(torch.from_numpy(found.x))]


def coupled_map(strata: Strata, rows: float) -> Tensor | None:
    """Find the linear map that makes this prior most likely, or None if the prior fits badly.

    The misfit is the Kullback-Leibler divergence from the strata's own covariances, divided by the
    degrees of freedom that are left. It must be below a share of the differences between the
    strata, and below the misfit of the present latents without couplings. Nothing is tried where
    the strata differ by no more than sampling error, 1 / (2 rows), or where they are so few that
    the prior would fit by chance.
    """
    count, size = strata.covariances.shape[:2]
    pairs = size * (size - 1) // 2
    free = (count - 3) * pairs
    if free <= 0 or count <= size / 2:
        return None
    own = strata.shares @ strata.covariances.logdet() / 2
    pooled = torch.einsum("c,cij->ij", strata.shares, strata.covariances).logdet() / 2
    allowed = MAX_UNEXPLAINED * (pooled - own) / ((count - 1) * (pairs + size))
    if allowed < 1 / (2 * rows):
        return None
    identity = torch.eye(size).double()
    unit = strata.shares.rsqrt()[:, None]  # Scales each diagonal so that L-BFGS treats all alike.

    def misfit(matrix: Tensor, couplings: Tensor, diagonals: Tensor) -> Tensor:
        matrix = matrix / matrix.norm(dim=0)
        covariances = matrix.T @ strata.covariances @ matrix
        precision = precisions(couplings, diagonals * unit)
        loss = ((precision * covariances).sum((1, 2)) - log_determinants(precision)) / 2
        return strata.shares @ loss - matrix.slogdet()[1] - size / 2 - own

    def loss(matrix: Tensor, couplings: Tensor, diagonals: Tensor) -> Tensor:
        penalty = coupling_penalty(couplings, strata.shares @ (diagonals * unit))
        return misfit(matrix, couplings, diagonals) + penalty

    start = [identity, 0 * identity, -strata.variances(identity).log() / unit]
    found = minimize(loss, start, steps=150)
    independent = misfit(*start) / (free + 2 * pairs)
    return found[0] if misfit(*found) / free < min(allowed, independent) else None


def precisions(couplings: Tensor, diagonals: Tensor) -> Tensor:
    """Build S + D for each stratum, from the upper triangle of S and the logarithms of D."""
    upper = couplings.triu(1)
    return upper + upper.T + torch.diag_embed(diagonals.clamp(max=20).exp())


def coupling_penalty(couplings: Tensor, diagonal: Tensor) -> Tensor:
    """Compute a smoothed L1 norm of the partial correlations, given the mean logarithms of D."""
    scale = (-diagonal / 2).exp()
    partial = couplings.triu(1) * torch.outer(scale, scale)
    return SPARSITY * (partial.square() + 1e-3).sqrt().sum()


def log_determinants(precisions: Tensor) -> Tensor:
    """Compute log det. Below MIN_PRECISION, log continues as a parabola, to stay finite."""
    values = torch.linalg.eigvalsh(precisions)
    below = (values / MIN_PRECISION - 1).clamp(max=0)
    return (values.clamp(min=MIN_PRECISION).log() + below - below.square() / 2).sum(1)


@dataclass(frozen=True)
class Flow:
    """A residual flow: `x @ matrix + tanh(x @ inner + bias) @ outer + shift`."""

    matrix: Tensor
    inner: Tensor
    bias: Tensor
    outer: Tensor
    shift: Tensor

    @classmethod
    def linear(cls, matrix: Tensor) -> Self:
        size = len(matrix)
        empty = torch.zeros(size, 0), torch.zeros(0), torch.zeros(0, size)
        return cls(matrix.float(), *empty, torch.zeros(size))

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.matrix + (x @ self.inner + self.bias).tanh() @ self.outer + self.shift

    def then(self, matrix: Tensor, shift: Tensor | float = 0.0) -> Self:
        """Follow it by an affine map."""
        shift = self.shift @ matrix + shift
        return replace(self, matrix=self.matrix @ matrix, outer=self.outer @ matrix, shift=shift)

    def jacobians(self, x: Tensor) -> Tensor:
        slopes = 1 - (x @ self.inner + self.bias).tanh().square()
        by_unit = (self.inner.T[:, :, None] * self.outer[:, None]).flatten(1)
        return self.matrix + (slopes @ by_unit).unflatten(1, self.matrix.shape)

    def inverse(self, z: Tensor, steps: int = 30) -> Tensor:
        """Solve for x by Newton's method, in steps no longer than the spread of the rows."""
        if not len(self.bias):
            return (z - self.shift) @ torch.linalg.inv(self.matrix.double()).float()
        x = torch.zeros_like(z)
        for _ in range(steps):
            step = torch.linalg.solve(self.jacobians(x).mT, z - self(x))
            x += step / step.norm(dim=1, keepdim=True).clamp(min=1)
        return x


@torch.enable_grad()
def fit_flow(rows: Rows, matrix: Tensor, generator: torch.Generator) -> Flow:
    """Train a flow together with the prior's parameters, starting from the linear map."""
    matrix = matrix.float() / (rows.x @ matrix.float()).std(0)
    h = rows.x @ matrix
    weight = weights_of(rows)
    size = len(matrix)
    residuals = residuals_of(rows.with_x(h))
    strata = Strata.of(residuals, stratum_of(rows), weight)
    shares = strata.shares.float()
    inverses = strata.covariances.inverse().float()
    # The means given (y, u) start as those of the linear latents, and each stratum's may move.
    means = h - residuals.float()
    moves = torch.zeros(len(shares), size)
    couplings = 0.8 * torch.einsum("c,cij->ij", shares, inverses)
    diagonals = inverses.diagonal(dim1=1, dim2=2).log()
    flow = Flow(
        torch.eye(size),
        0.7 / size**0.5 * torch.randn(size, FLOW_HIDDEN, generator=generator),
        0.5 * torch.randn(FLOW_HIDDEN, generator=generator),
        torch.zeros(FLOW_HIDDEN, size),
        torch.zeros(size),
    )
    learnt = [flow.matrix, flow.inner, flow.bias, flow.outer, moves, couplings, diagonals]
    rate = torch.zeros(1)
    optimizer = AdamW([[own.requires_grad_() for own in learnt]], rate, 0, (0.9, 0.99))
    batches = torch.multinomial(weight, FLOW_STEPS * FLOW_BATCH_SIZE, True, generator=generator)
    for share, batch in zip(one_cycle(FLOW_STEPS), batches.split(FLOW_BATCH_SIZE), strict=True):
        rate.fill_(FLOW_LEARNING_RATE * share)
        x, stratum = h[batch], strata.index[batch]
        precision = precisions(couplings, diagonals)
        z = flow(x) - means[batch] - moves[stratum]
        energy = ((precision[stratum] * z[:, None]).sum(2) * z).sum(1)
        loss = (energy - log_determinants(precision)[stratum]) / 2 - flow.jacobians(x).slogdet()[1]
        # The prior fits far better after the flow, so its couplings need less of a penalty.
        penalty = 0.2 * coupling_penalty(couplings, shares @ diagonals)
        (loss.mean() + penalty).backward()
        optimizer.step()
    for own in learnt:
        own.requires_grad_(False)
    return replace(flow, matrix=matrix @ flow.matrix, inner=matrix @ flow.inner)
