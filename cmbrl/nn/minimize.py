"""L-BFGS on a few small tensors. PyTorch's own takes over a second to import its compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@torch.enable_grad()
def minimize(loss: Callable[..., Tensor], start: list[Tensor], steps: int) -> list[Tensor]:
    """Minimise `loss(*tensors)`. The tensors are in double precision, on the CPU."""
    from scipy import optimize

    def tensors(flat: Tensor) -> list[Tensor]:
        parts = flat.split([own.numel() for own in start])
        return [part.view(own.shape) for part, own in zip(parts, start, strict=True)]

    def value_and_gradient(values: Any) -> tuple[float, Any]:
        flat = torch.tensor(values, requires_grad=True)
        value = loss(*tensors(flat))
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    flat, options = torch.cat([own.flatten() for own in start]), {"maxiter": steps, "ftol": 1e-7}
    found = optimize.minimize(
        value_and_gradient, flat.numpy(), jac=True, method="L-BFGS-B", options=options
    )
    return [own.clone() for own in tensors(torch.from_numpy(found.x))]
