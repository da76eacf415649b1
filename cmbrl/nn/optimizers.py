"""PyTorch's AdamW and SciPy's L-BFGS-B for small networks, and a schedule of the learning rate.

The classes of torch.optim take over a second to import PyTorch's compiler, and its AdamW makes a
small network's step a sixth slower. So AdamW is called here in its functional form.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as adamw_update

BETAS = (0.9, 0.999)


def one_cycle(steps: int, warm_up_share: float = 0.1) -> Tensor:
    """List each step's share of the peak rate: a linear warm-up, then half a cosine."""
    done = (torch.arange(steps, dtype=torch.float64) + 0.5) / steps
    return ((done / warm_up_share).clamp(max=1) * 0.5 * (1 + (math.pi * done).cos())).float()


class Moments(NamedTuple):
    """What AdamW remembers of one weight."""

    first: Tensor
    second: Tensor
    steps: Tensor


class AdamW(NamedTuple):
    """The weights to train, in groups with a learning rate each, and their moments."""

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
    """Reset the optimiser in place, so that a step recorded as a CUDA graph stays valid."""
    for tensor in optimizer.state():
        tensor.zero_()


@torch.enable_grad()
def minimize(loss: Callable[..., Tensor], start: list[Tensor], steps: int) -> list[Tensor]:
    """Minimise `loss(*tensors)` by L-BFGS-B. The tensors are in double precision, on the CPU."""
    from scipy import optimize

    def tensors(flat: Tensor) -> list[Tensor]:
        parts = flat.split([own.numel() for own in start])
        return [part.view(own.shape) for part, own in zip(parts, start, strict=True)]

    def value_and_gradient(values: Any) -> tuple[float, Any]:
        flat = torch.tensor(values, requires_grad=True)
        value = loss(*tensors(flat))
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    flat = torch.cat([own.flatten() for own in start])
    options = {"maxiter": steps, "ftol": 1e-7}
    found = optimize.minimize(
        value_and_gradient, flat.numpy(), jac=True, method="L-BFGS-B", options=options
    )
    return [own.clone() for own in tensors(torch.from_numpy(found.x))]
