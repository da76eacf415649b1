"""AdamW for small networks, and a schedule of its learning rate."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw as adamw_update

BETAS = (0.9, 0.999)


def one_cycle(steps: int) -> Tensor:
    """List each step's share of the peak rate: half a cosine, with a warm-up of a tenth."""
    done = (torch.arange(steps, dtype=torch.float64) + 0.5) / steps
    return ((done / 0.1).clamp(max=1) * 0.5 * (1 + (math.pi * done).cos())).float()


class AdamW:
    """PyTorch's AdamW, with a rate for each group of weights. The rates may change in place.

    The classes of torch.optim take over a second to import PyTorch's compiler, and make a small
    network's step a sixth slower. So this one calls the functional form.
    """

    def __init__(
        self,
        groups: Iterable[Iterable[Tensor]],
        rates: Iterable[float | Tensor],
        weight_decay: float,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        self.groups = [(list(group), rate) for group, rate in zip(groups, rates, strict=True)]
        self.weight_decay, self.betas = weight_decay, betas
        self.moments = {
            weight: (torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(()))
            for weights, _ in self.groups
            for weight in weights
        }

    def state(self) -> list[Tensor]:
        """List each weight's first and second moment, and its number of steps."""
        return [tensor for moments in self.moments.values() for tensor in moments]

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights that have gradients, and clear those."""
        for group, rate in self.groups:
            rows = [(w, w.grad, *self.moments[w]) for w in group if w.grad is not None]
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
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=rate,
                weight_decay=self.weight_decay,
                eps=1e-8,
                maximize=False,
            )
            for weight in weights:
                weight.grad = None
