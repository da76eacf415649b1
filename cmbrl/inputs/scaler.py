"""Centre and scale the values that a reader gives, unmoved by far outliers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.outliers import find_outliers, looks_like_code
from cmbrl.utils.runtime import one_thread

CHUNK_VALUES = 2**22
CLIP = 20.0
"""Standard deviations. A typing error further out would decide a prediction alone."""


@dataclass(frozen=True)
class Scaler:
    centre: Tensor
    factor: Tensor
    """Zero for a column that was constant in training, which then never matters."""
    bounds: Tensor
    """(2, columns): values are first clipped to these, where training had far outliers."""

    @classmethod
    @one_thread()
    def fit(cls, values: Array, shared_scale: bool) -> tuple[Self, dict[int, list[float]]]:
        """Return the scaler, and the likely codes for "missing" in each column that has some.

        Pixels share one scale, or those at an image's edge would be blown up.
        """
        bounds, codes, parts = _unbounded(values.shape[1]), {}, []
        width = max(CHUNK_VALUES // len(values), 1)
        for start in range(0, values.shape[1], width):
            chunk = _as_tensor(values[:, start : start + width])
            for column in [] if shared_scale else _worth_a_look(chunk):
                found = find_outliers(chunk[:, column].numpy())
                chunk[:, column].clamp_(found.low, found.high)
                bounds[:, start + column] = bounds.new_tensor([found.low, found.high])
                if found.codes:
                    codes[start + column] = found.codes
            parts.append(_summary(chunk))
        centre, variance, spread = torch.cat(parts, 1)
        if shared_scale:
            spread = variance.mean().sqrt().expand_as(spread)
        return cls(centre, torch.where(spread > 1e-12 * centre.abs(), 1 / spread, 0), bounds), codes

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor]) -> Self:
        """Format version 1 has no bounds."""
        centre = stored["centre"]
        return cls(centre, stored["factor"], stored.get("bounds", _unbounded(len(centre))))

    def __call__(self, values: Array) -> Tensor:
        """Scale to float32. An unknown value becomes the training mean."""
        scaled = torch.empty(values.shape, dtype=torch.float32)
        rows = max(CHUNK_VALUES // values.shape[1], 1)
        for start in range(0, len(values), rows):
            chunk = _as_tensor(values[start : start + rows]).clamp_(*self.bounds)
            chunk.sub_(self.centre).mul_(self.factor)
            scaled[start : start + rows] = chunk.nan_to_num_(0).clamp_(-CLIP, CLIP)
        return scaled

    def undo(self, scaled: Tensor) -> Tensor:
        return self.centre + torch.where(self.factor > 0, scaled / self.factor, 0)


def _unbounded(columns: int) -> Tensor:
    return torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, columns)


def _as_tensor(values: Array) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=float, order="C"))


def _worth_a_look(values: Tensor) -> list[int]:
    """List the columns that may hold outliers, so that only those need to be sorted."""
    centred = (values - values.nanmean(0)).nan_to_num_(0)
    extreme = centred.abs().amax(0) > 4 * centred.square().mean(0).sqrt()
    ends = zip(np.fmin.reduce(values.numpy()), np.fmax.reduce(values.numpy()), strict=True)
    return [i for i, pair in enumerate(ends) if extreme[i] or any(map(looks_like_code, pair))]


def _summary(values: Tensor) -> Tensor:
    """Compute each column's mean, variance and spread.

    An indicator's spread is half its range, so that a rare category does not become a huge number.
    """
    centre = values.nanmean(0).nan_to_num(0)
    unknown = values.isnan()
    filled = torch.where(unknown, centre, values)
    variance = (filled - centre).square().sum(0) / (~unknown).sum(0).clamp(min=1)
    low, high = filled.aminmax(dim=0)
    two_valued = (unknown | (values == low) | (values == high)).all(0)
    return torch.stack([centre, variance, torch.where(two_valued, (high - low) / 2, variance**0.5)])
