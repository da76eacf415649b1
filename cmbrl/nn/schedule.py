"""AdamW, and a learning rate that depends on the step alone, so that training can resume."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import AdamW

WARM_UP_SHARE = 0.1
BETAS = (0.9, 0.999)


def one_cycle(steps: int) -> Tensor:
    """List each step's share of the peak rate: a linear warm-up, then half a cosine."""
    done = (torch.arange(steps, dtype=torch.float64) + 0.5) / steps
    return ((done / WARM_UP_SHARE).clamp(max=1) * 0.5 * (1 + (math.pi * done).cos())).float()


def adamw(
    groups: Iterable[Iterable[Tensor]],
    rates: Sequence[float] | Tensor,
    weight_decay: float,
    betas: tuple[float, float] = BETAS,
) -> AdamW:
    """Make an optimiser with a rate for each group. A tensor of rates may be changed in place."""
    weights = [list(group) for group in groups]
    listed = [{"params": own, "lr": rate} for own, rate in zip(weights, rates, strict=True)]
    on_gpu = weights[0][0].is_cuda
    return AdamW(listed, betas=betas, weight_decay=weight_decay, fused=True, capturable=on_gpu)


def take_step(optimizer: AdamW) -> None:
    """Update the weights, and clear the gradients."""
    optimizer.step()
    for group in optimizer.param_groups:  # zero_grad's profiler hook costs more than this.
        for weight in group["params"]:
            weight.grad = None


def forget_moments(optimizer: AdamW) -> None:
    """Make it a new optimiser. That is done in place, so that a recorded step stays valid."""
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()
