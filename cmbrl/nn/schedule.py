"""AdamW under a learning rate that depends on the step alone, so that training can resume."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import AdamW

WARM_UP_SHARE = 0.1


def one_cycle(step: int, steps: int) -> float:
    """Give the share of the peak rate at a step from 1: a linear warm-up, then half a cosine."""
    done = (step - 0.5) / steps
    return min(done / WARM_UP_SHARE, 1) * 0.5 * (1 + math.cos(math.pi * done))


def adamw(groups: Iterable[Iterable[Tensor]], weight_decay: float) -> AdamW:
    """Make an optimiser whose groups of weights each get their own rate in `take_step`."""
    return AdamW([{"params": list(g)} for g in groups], weight_decay=weight_decay, fused=True)


def take_step(optimizer: AdamW, rates: Sequence[float]) -> None:
    """Update each group at its rate, and clear the gradients."""
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    optimizer.step()
    for group in optimizer.param_groups:  # zero_grad's profiler hook costs more than this.
        for weight in group["params"]:
            weight.grad = None
