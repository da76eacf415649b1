"""A small residual flow, which undoes a mildly nonlinear mixing.

It is trained by maximum likelihood under the coupled prior. With more cells of (y, u) than latents,
that prior identifies a nonlinear map too, as in the paper's Theorem 1.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cmbrl.nn.cells import Cells, cell_of, residuals_of, weights_of
from cmbrl.nn.coupling import coupling_penalty, log_determinants, precisions
from cmbrl.nn.schedule import adamw, one_cycle, take_step
from cmbrl.utils.rows import Rows

HIDDEN, STEPS, BATCH_SIZE, LEARNING_RATE = 32, 700, 384, 0.025
PENALTY_SHARE = 0.2
"""The prior fits far better after the flow, so its couplings need less of a penalty."""
NEWTON_STEPS = 30


@dataclass(frozen=True)
class Flow:
    """The map `x @ matrix + tanh(x @ inner + bias) @ outer + shift`."""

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

    def inverse(self, z: Tensor) -> Tensor:
        """Solve for x by Newton's method, in steps no longer than the spread of the rows."""
        if not len(self.bias):
            return (z - self.shift) @ torch.linalg.inv(self.matrix.double()).float()
        x = torch.zeros_like(z)
        for _ in range(NEWTON_STEPS):
            step = torch.linalg.solve(self.jacobians(x).mT, z - self(x))
            x += step / step.norm(dim=1, keepdim=True).clamp(min=1)
        return x


@torch.enable_grad()
def fit_flow(rows: Rows, matrix: Tensor, generator: torch.Generator) -> Flow:
    """Start from the linear map, and learn the prior's parameters along with the flow's."""
    matrix = matrix.float() / (rows.x @ matrix.float()).std(0)
    h, weight, size = rows.x @ matrix, weights_of(rows), len(matrix)
    residuals = residuals_of(rows.with_x(h))
    cells = Cells.of(residuals, cell_of(rows), weight)
    shares, inverses = cells.shares.float(), cells.covariances.inverse().float()
    # The means given (y, u) start as those of the linear latents, and each cell's may move.
    means, moves = h - residuals.float(), torch.zeros(len(shares), size)
    couplings = 0.8 * torch.einsum("c,cij->ij", shares, inverses)
    diagonals = inverses.diagonal(dim1=1, dim2=2).log()
    flow = Flow(
        torch.eye(size),
        0.7 / size**0.5 * torch.randn(size, HIDDEN, generator=generator),
        0.5 * torch.randn(HIDDEN, generator=generator),
        torch.zeros(HIDDEN, size),
        torch.zeros(size),
    )
    learnt = [flow.matrix, flow.inner, flow.bias, flow.outer, moves, couplings, diagonals]
    rate = torch.zeros(1)
    optimizer = adamw([[own.requires_grad_() for own in learnt]], rate, 0, (0.9, 0.99))
    batches = torch.multinomial(weight, STEPS * BATCH_SIZE, True, generator=generator)
    for share, batch in zip(one_cycle(STEPS), batches.split(BATCH_SIZE), strict=True):
        rate.fill_(LEARNING_RATE * share)
        x, cell, precision = h[batch], cells.index[batch], precisions(couplings, diagonals)
        z = flow(x) - means[batch] - moves[cell]
        energy = ((precision[cell] * z[:, None]).sum(2) * z).sum(1)
        loss = (energy - log_determinants(precision)[cell]) / 2 - flow.jacobians(x).slogdet()[1]
        (loss.mean() + PENALTY_SHARE * coupling_penalty(couplings, shares @ diagonals)).backward()
        take_step(optimizer)
    for own in learnt:
        own.requires_grad_(False)
    return replace(flow, matrix=matrix @ flow.matrix, inner=matrix @ flow.inner)
