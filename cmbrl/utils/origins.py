"""Find rows again by their place in the user's data."""

import torch
from torch import Tensor


def positions(origin: Tensor, wanted: Tensor) -> Tensor:
    """Say where in `origin` each of the `wanted` origins stands."""
    order = origin.argsort()
    return order[torch.searchsorted(origin[order], wanted.to(origin.device))]
