"""Check what a caller hands to an estimator, as scikit-learn's conventions ask."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d
from torch import Tensor

from cmbrl.data.dataset import Array, Dataset, ImageFiles, Inputs
from cmbrl.errors import InputError
from cmbrl.images.folders import find_images


def _untensored(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def as_inputs(x: Any) -> Inputs:
    """A data frame, an array or tensor of two or more axes, image paths, or a folder of images."""
    if isinstance(x, pd.DataFrame | ImageFiles):
        return x
    if isinstance(x, str | os.PathLike):
        return find_images(Path(x))
    x = _untensored(x)
    flat = isinstance(x, list | tuple) or getattr(x, "ndim", None) == 1
    if flat and len(x) and all(isinstance(item, str | os.PathLike) for item in x):
        return ImageFiles(np.array([str(item) for item in x], dtype=object))
    checked: Array = check_array(x, allow_nd=True, ensure_all_finite="allow-nan", input_name="X")
    return checked


def as_dataset(x: Any, y: Any, domains: Any = None, groups: Any = None) -> Dataset:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    inputs = as_inputs(x)
    y, domains, groups = (
        None if column is None else column_or_1d(_untensored(column), warn=column is y)
        for column in (y, domains, groups)
    )
    check_consistent_length(range(len(inputs)), y, domains, groups)
    if len(inputs) < 2:
        raise InputError(f"There is nothing to learn from {len(inputs)} sample.")
    if pd.isna(y).any():
        raise InputError(f"y is NaN or missing in row {pd.isna(y).argmax()}. Leave that row out.")
    return Dataset(inputs, y, domains, groups)


def record_features(estimator: BaseEstimator, width: int | None, names: list[str] | None) -> None:
    """Set `n_features_in_` and `feature_names_in_` where they apply, and clear them elsewhere."""
    found = {"n_features_in_": width, "feature_names_in_": names and np.array(names, dtype=object)}
    for attribute, value in found.items():
        vars(estimator).pop(attribute, None)
        if value is not None:
            setattr(estimator, attribute, value)
