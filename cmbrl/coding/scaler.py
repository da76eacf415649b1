"""Centre and scale the values that a reader gives."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.data.dataset import Array
from cmbrl.runtime import one_thread

CHUNK_VALUES = 2**22
CLIP = 20.0
"""Standard deviations. A typing error further out would decide a prediction alone."""
MIN_PIXELS = 129


@dataclass(frozen=True)
class Scaler:
    centre: Tensor
    factor: Tensor
    """Zero for a column that was constant in training, which then never matters."""

    @classmethod
    @one_thread()
    def fit(cls, values: Array, pixels: bool) -> Self:
        """Pixels share one factor, or those at an image's edge would be blown up."""
        width = max(CHUNK_VALUES // len(values), 1)
        starts = range(0, values.shape[1], width)
        parts = [_summary(_as_tensor(values[:, start : start + width])) for start in starts]
        centre, variance, spread = torch.cat(parts, 1)
        if pixels:
            spread = variance.mean().sqrt().expand_as(spread)
        return cls(centre, torch.where(spread > 1e-12 * centre.abs(), 1 / spread, 0))

    def __call__(self, values: Array) -> Tensor:
        """float32. An unknown value becomes the training mean."""
        scaled = torch.empty(values.shape, dtype=torch.float32)
        rows = max(CHUNK_VALUES // values.shape[1], 1)
        for start in range(0, len(values), rows):
            chunk = (_as_tensor(values[start : start + rows]) - self.centre) * self.factor
            scaled[start : start + rows] = chunk.nan_to_num(0).clamp(-CLIP, CLIP)
        return scaled

    def undo(self, scaled: Tensor) -> Tensor:
        return self.centre + torch.where(self.factor > 0, scaled / self.factor, 0)


def _as_tensor(values: Array) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=float, order="C"))


def _summary(values: Tensor) -> Tensor:
    """Each column's mean, variance, and spread. An indicator's spread is half its range, so that
    a rare category does not become a huge number."""
    centre = values.nanmean(0).nan_to_num(0)
    unknown = values.isnan()
    filled = torch.where(unknown, centre, values)
    variance = (filled - centre).square().sum(0) / (~unknown).sum(0).clamp(min=1)
    low, high = filled.aminmax(dim=0)
    two_valued = (unknown | (values == low) | (values == high)).all(0)
    return torch.stack([centre, variance, torch.where(two_valued, (high - low) / 2, variance**0.5)])


def looks_like_pixels(values: Array) -> bool:
    """Flattened images: many columns, on the scale of 0 to 1 or of bytes, alike when adjacent."""
    sample = values[:: max(len(values) // 1_000, 1)].astype(float)
    if sample.shape[1] < MIN_PIXELS or not sample.min() >= 0:
        return False
    if sample.max() > 1 and (sample.max() > 255 or (sample % 1).any()):
        return False
    sample -= sample.mean(0)
    return bool((sample[:, 1:] * sample[:, :-1]).mean() > 0.3 * sample.var())
