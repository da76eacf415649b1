"""PyTorch's fused AdamW, without `torch.optim.Optimizer`.

That class imports the compiler, which takes seconds in every stage, and its bookkeeping costs a
small network more than the update itself.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_CONSTANTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class AdamW:
    def __init__(self, groups: Iterable[Iterable[Tensor]], weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.groups = [
            [(w, torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in weights]
            for weights in groups
        ]
        """Each weight with its two moments and its number of steps."""

    def state(self) -> list[Tensor]:
        """To restore it, copy into these."""
        return [part for group in self.groups for _, *parts in group for part in parts]

    @torch.no_grad()
    def step(self, rates: Sequence[float]) -> None:
        """Update each group at its rate, and clear the gradients."""
        for group, rate in zip(self.groups, rates, strict=True):
            if used := [(*entry, entry[0].grad) for entry in group if entry[0].grad is not None]:
                weights, means, squares, steps, gradients = map(list, zip(*used, strict=True))
                settings = {"lr": rate, "weight_decay": self.weight_decay, **_CONSTANTS}
                adamw(weights, gradients, means, squares, [], steps, fused=True, **settings)  # type: ignore[arg-type]
                for weight in weights:
                    weight.grad = None
