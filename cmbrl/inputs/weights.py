"""Check the rows' weights. Only their ratios matter, and a row of weight zero is left out."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Dataset

SMALLEST = 1e-12
"""Of a weight beside the mean, so that none is zero in single precision."""


def checked_weights(values: Array, name: str, index: pd.Index | None = None) -> Array:
    """Convert weights to floats, or refuse them. `index` names the rows, as a file's lines do."""
    index = pd.RangeIndex(len(values)) if index is None else index

    def refuse(bad: Array, problem: str) -> None:
        if bad.any():
            place = f"{index.name or 'row'} {index[bad.argmax()]}"
            raise InputError(
                f"{name} {problem} in {place}. A weight is a number from 0, and 0 leaves a row out."
            )

    refuse(pd.isna(values), "is missing")
    if values.dtype.kind not in "biuf":
        values = pd.to_numeric(values.astype(str), errors="coerce")
        refuse(pd.isna(values), "is not a number")
    weights = values.astype(float)
    refuse(np.isinf(weights), "is infinite")
    refuse(weights < 0, "is negative")
    if len(weights) and not weights.any():
        raise InputError(f"{name} is zero in every row. Some weight must be above zero.")
    return weights


def with_checked_weights(dataset: Dataset, name: str, index: pd.Index | None = None) -> Dataset:
    """Check a data set's weights, if it has any, and skip the rows of weight zero."""
    if dataset.weight is None:
        return dataset
    weights = checked_weights(dataset.weight, name, index)
    return replace(dataset, weight=weights).skipping(weights == 0, "of weight zero")


def normalised(weights: Array | None) -> Tensor | None:
    """Scale positive weights to a mean of 1. Equal weights are the same as none."""
    if weights is None or not len(weights) or weights.min() == weights.max():
        return None
    weights = weights / weights.max()
    return torch.tensor(weights / weights.mean()).clamp(min=SMALLEST).float()
