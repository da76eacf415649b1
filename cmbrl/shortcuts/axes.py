"""Projections."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Projection:
    """Subtracts from each row all that moves with its position along some axes."""

    axes: Tensor
    """(latents, axes)"""
    moves: Tensor
    """(axes, latents): how far each latent moves with a step along each axis."""

    @classmethod
    def among(cls, latents: int, columns: list[int], axes: Tensor, moves: Tensor) -> Self:
        """Extend a projection of those columns to all the latents. It leaves the others alone."""
        selection = torch.eye(latents)[:, columns]
        return cls(selection @ axes.float(), moves.float() @ selection.T)

    def __add__(self, later: "Projection") -> "Projection":
        """Join two projections into one that does both in turn."""
        axes = later.axes - self.axes @ (self.moves @ later.axes)
        return Projection(torch.cat([self.axes, axes], 1), torch.cat([self.moves, later.moves]))

    @property
    def columns(self) -> list[int]:
        return self.axes.any(1).nonzero()[:, 0].tolist()

    def __call__(self, z: Tensor) -> Tensor:
        return z - z @ self.axes.to(z.device) @ self.moves.to(z.device)
