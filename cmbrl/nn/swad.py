"""SWAD (Cha et al., 2021): average the weights of every step in the valley of the held-out loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

START_PATIENCE, END_PATIENCE, TOLERANCE = 3, 6, 1.3


class Valley(NamedTuple):
    start: int
    stop: int
    closed: bool
    """Whether no later loss can change it."""


def valley(losses: Sequence[float]) -> Valley:
    """Start at the first loss that the next two do not beat. Stop before six that are all high."""
    start = next(i for i, loss in enumerate(losses) if loss <= min(losses[i : i + START_PATIENCE]))
    opening = losses[start : start + START_PATIENCE]
    stop, high = start + len(opening), TOLERANCE * sum(opening) / len(opening)
    for i in range(stop, len(losses)):
        if losses[i] <= high:
            stop = i + 1
        elif i + 1 - stop == END_PATIENCE:
            return Valley(start, stop, closed=True)
    return Valley(start, stop, closed=False)


class ValleyAverage(nn.Module):
    """Holds two sums of weights: those in the valley so far, and those of the steps since."""

    sums: Tensor
    counts: Tensor
    losses: Tensor

    def __init__(self, weights: Sequence[Tensor], scorings: int) -> None:
        super().__init__()
        self.weights, self.sizes = list(weights), [weight.numel() for weight in weights]
        self.register_buffer("sums", weights[0].new_zeros(2, sum(self.sizes)))
        self.register_buffer("counts", torch.zeros(2))
        self.register_buffer("losses", torch.full((scorings,), torch.nan))

    @torch.no_grad()
    def add_step(self) -> None:
        for total, weight in zip(self.sums[1].split(self.sizes), self.weights, strict=True):
            total.view(weight.shape).add_(weight)
        self.counts[1] += 1

    def add_loss(self, loss: float) -> bool:
        """Judge the steps since the last loss, and say whether training may stop."""
        number = int(self.losses.isfinite().sum())
        self.losses[number] = loss
        found = valley(self.losses[: number + 1].tolist())
        if found.stop == number + 1:
            for pair in (self.sums, self.counts):
                pair[0].mul_(found.start < number).add_(pair[1])
                pair[1].zero_()
        return found.closed

    @torch.no_grad()
    def set_weights(self) -> None:
        for total, weight in zip(self.sums[0].split(self.sizes), self.weights, strict=True):
            weight.copy_(total.view(weight.shape) / self.counts[0])
