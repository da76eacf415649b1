"""Check what a caller hands to an estimator's `fit`, as scikit-learn's conventions ask."""

import os
import re
import warnings
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d

from cmbrl.errors import InputError
from cmbrl.inputs.arrays import checked_array
from cmbrl.inputs.dataset import DATA_URL, Array, Dataset, ImageFiles, Inputs, with_checked_weights
from cmbrl.inputs.images.folders import IMAGE_SUFFIXES, find_images
from cmbrl.inputs.nuisance import with_given_nuisances
from cmbrl.inputs.periods import category_order, with_periods
from cmbrl.inputs.target import last_category
from cmbrl.io.arrays import as_scalars, as_strings, from_other_libraries, is_sparse
from cmbrl.params.schema import DataParams

FILE_PARAMS = {
    "source": "X",
    "folder": "X",
    "setting": "X",
    "rows": "X",
    "image_column": "X",
    "target": "y",
    "domain": "domains",
    "group": "groups",
    "weight": "sample_weight",
}
"""The keys of `data` that describe a file, each with the argument of `fit` that stands for it."""


def as_column(values: Any, name: str = "y", warn: bool = False) -> Array:
    """Convert labels, domains or groups to a flat array, in which a missing value stays missing."""
    values = from_other_libraries(values)
    if isinstance(values, list | tuple):
        cells = np.array(values, dtype=object)  # NumPy would turn NaN among words into "nan".
        values = cells if pd.isna(cells).any() or not all(map(np.isscalar, cells.flat)) else values
    if isinstance(values, pd.Series) and (values.hasnans or values.dtype.kind in "OSV"):
        values = values.astype(object).to_numpy(na_value=None)  # Large integers stay exact.
    try:
        column = column_or_1d(values, warn=warn)
    except ValueError as error:
        raise InputError(f"{name} needs one value for each row: {error}") from None
    return as_scalars(column, name)


def refuse_other_order(**arguments: Any) -> None:
    """Refuse pandas objects whose indexes hold the same rows in different orders.

    Rows are paired by position, as in scikit-learn. Such indexes say that they should be paired by
    label, and only the caller knows which is meant.
    """
    indexed = {n: v.index for n, v in arguments.items() if isinstance(v, pd.Series | pd.DataFrame)}
    for (first, own), (second, other) in combinations(indexed.items(), 2):
        if len(own) == len(other) and not own.equals(other) and own.isin(other).all():
            raise InputError(
                f"{second} has the index of {first} in another order. Pass {second}.loc[{first}"
                f".index] to pair the rows by their index, or {second}.to_numpy() by position."
            )


def as_dataset(
    x: Any,
    y: Any,
    domains: Any,
    groups: Any,
    params: DataParams,
    sample_weight: Any = None,
    nuisance: Any = None,
) -> Dataset:
    """Check the arguments of `fit`, and collect them in a data set."""
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    for key, argument in FILE_PARAMS.items():
        if getattr(params, key) != getattr(DataParams(), key):
            message = f"data.{key} is for files, and fit ignores it. Use its argument {argument}."
            warnings.warn(message, stacklevel=3)
    columns = {"y": y, "domains": domains, "groups": groups, "sample_weight": sample_weight}
    refuse_other_order(X=x, **columns, nuisance=nuisance)
    inputs = _training_inputs(from_other_libraries(x), params)
    for name, values in columns.items():
        if values is not None:
            columns[name] = as_column(values, name, warn=name == "y")
            if (rows := len(columns[name])) != inputs.shape[0]:
                raise InputError(f"X has {inputs.shape[0]:,} rows, and {name} {rows:,}.")
    if (missing := pd.isna(columns["y"])).any():
        raise InputError(f"y is NaN or missing in row {missing.argmax()}. Leave that row out.")
    dataset = Dataset(
        inputs,
        columns["y"],
        columns["domains"],
        columns["groups"],
        weight=columns["sample_weight"],
        ignored=params.drop,
        positive=last_category(from_other_libraries(y)),
        periods=category_order(from_other_libraries(domains), columns["domains"]),
    )
    dataset = with_checked_weights(with_given_nuisances(dataset, params, nuisance), "sample_weight")
    if len(dataset.y) < 2:
        raise InputError(f"There is nothing to learn from {len(dataset.y)} sample.")
    return with_periods(dataset, params)


def count_rows(x: Any, params: DataParams) -> int:
    """Count the rows of any `X` that `fit` takes, such as the images in a folder."""
    return int(_training_inputs(from_other_libraries(x), params).shape[0])


def _training_inputs(x: Any, params: DataParams) -> Inputs:
    """Check and convert the `X` of an estimator's `fit`.

    A flat list of strings holds texts if data.text gives them a name, and image paths otherwise.
    An array with words in it, or whose columns the parameters name, is a table of x0, x1 and so on.
    """
    if isinstance(x, pd.DataFrame | ImageFiles):
        return x
    if isinstance(x, str | os.PathLike):
        return find_images(Path(x))
    if (strings := as_strings(x)) is not None:
        if params.text:
            return strings.to_frame(params.text[0])
        if strings.dropna().map(_may_be_image).mean() < 0.5:
            raise InputError(
                "X is a list of strings, and most of them are not paths of images. To read them as "
                'texts, pass params={"data.text": ["text"]}. For categories, pass a DataFrame.'
            )
        return ImageFiles(strings.fillna("").to_numpy(object))
    if not is_sparse(x) and (a := np.asarray(x)).ndim == 2:
        has_words = a.dtype.kind in "OSU" and any(isinstance(cell, str | bytes) for cell in a.flat)
        names_one = any(re.fullmatch("x[0-9]+", name) for name in params.nuisance)
        if (
            has_words
            or names_one
            or any((params.drop, params.categorical, params.text, params.keep))
        ):
            return pd.DataFrame(x).add_prefix("x")
    return checked_array(x)


def _may_be_image(name: str) -> bool:
    """Tell an image's path, which may be a wrong one, from a text."""
    has_suffix = name.lower().endswith(IMAGE_SUFFIXES)
    return has_suffix or name.startswith(DATA_URL) or os.path.isfile(name)


def record_features(estimator: BaseEstimator, width: int | None, names: list[str] | None) -> None:
    """Set `n_features_in_` and `feature_names_in_` where they apply, and clear them elsewhere."""
    features = None if names is None else np.array(names, dtype=object)
    for attribute, value in (("n_features_in_", width), ("feature_names_in_", features)):
        vars(estimator).pop(attribute, None)
        if value is not None:
            setattr(estimator, attribute, value)
