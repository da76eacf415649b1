"""AdamW, and a learning rate that depends on the step alone, so that training can resume."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as adamw_update

WARM_UP_SHARE = 0.1
BETAS = (0.9, 0.999)


def one_cycle(steps: int) -> Tensor:
    """List each step's share of the peak rate: a linear warm-up, then half a cosine."""
    done = (torch.arange(steps, dtype=torch.float64) + 0.5) / steps
    return ((done / WARM_UP_SHARE).clamp(max=1) * 0.5 * (1 + (math.pi * done).cos())).float()


class Moments(NamedTuple):
    """What AdamW remembers of one weight."""

    first: Tensor
    second: Tensor
    steps: Tensor


class AdamW(NamedTuple):
    """The state for PyTorch's functional AdamW.

    Its optimiser class costs a small network a quarter of each step, and takes over a second to
    import PyTorch's compiler.
    """

    groups: list[list[tuple[Tensor, Moments]]]
    rates: list[float | Tensor]
    weight_decay: float
    betas: tuple[float, float]

    def state(self) -> list[Tensor]:
        return [tensor for group in self.groups for _, moments in group for tensor in moments]


def adamw(
    groups: Iterable[Iterable[Tensor]],
    rates: Sequence[float] | Tensor,
    weight_decay: float,
    betas: tuple[float, float] = BETAS,
) -> AdamW:
    """Make an optimiser with a rate for each group. A tensor of rates may be changed in place."""
    paired = [
        [(w, Moments(torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(()))) for w in group]
        for group in groups
    ]
    return AdamW(paired, list(rates), weight_decay, betas)


@torch.no_grad()
def take_step(optimizer: AdamW) -> None:
    """Update the weights that have gradients, and clear those."""
    for group, rate in zip(optimizer.groups, optimizer.rates, strict=True):
        rows = [(weight, weight.grad, *own) for weight, own in group if weight.grad is not None]
        if not rows:
            continue
        weights, gradients, first, second, steps = map(list, zip(*rows, strict=True))
        adamw_update(
            weights,
            gradients,
            first,
            second,
            [],
            steps,
            fused=True,
            capturable=weights[0].is_cuda,
            amsgrad=False,
            beta1=optimizer.betas[0],
            beta2=optimizer.betas[1],
            lr=rate,
            weight_decay=optimizer.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None


def forget_moments(optimizer: AdamW) -> None:
    """Make it a new optimiser. That is done in place, so that a recorded step stays valid."""
    for tensor in optimizer.state():
        tensor.zero_()
