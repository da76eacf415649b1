"""Convert the containers of other libraries to NumPy's and pandas'."""

import os
from typing import Any

import pandas as pd
from torch import Tensor


def from_other_libraries(values: Any) -> Any:
    """Convert a tensor to an array, and a polars or pyarrow frame to one of pandas."""
    if isinstance(values, Tensor):
        return values.numpy(force=True)
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def as_strings(values: Any) -> pd.Series | None:
    """Return a flat sequence of texts or paths as a column. Anything else gives None."""
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1):
        return None
    items = list(values)
    spelt = [isinstance(item, str | os.PathLike) for item in items]
    others = (item for item, is_text in zip(items, spelt, strict=True) if not is_text)
    if not any(spelt) or not all(pd.isna(item) is True for item in others):
        return None
    return pd.Series(items, dtype=object).astype("str")
