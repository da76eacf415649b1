"""Convert the containers of other libraries to NumPy's and pandas'."""

import os
from collections.abc import Hashable
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from cmbrl.errors import InputError


def from_other_libraries(values: Any) -> Any:
    """Convert a tensor to an array, and a polars or pyarrow frame to one of pandas."""
    if isinstance(values, Tensor):
        return values.numpy(force=True)
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def is_sparse(values: Any) -> bool:
    """Recognise a matrix of scipy.sparse, which takes long to import."""
    return hasattr(type(values), "tocsr")


def to_strings(cells: pd.Series) -> pd.Series:
    """Spell each filled cell as text. Bytes must be UTF-8."""
    nested = isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind in "OSV"
    if nested or isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    try:
        return cells.astype("str")
    except UnicodeError:
        raise InputError(
            f"{str(cells.name)!r} holds bytes that are not UTF-8 text. Decode them, as "
            "read_sas(encoding=...) and Series.str.decode do, or leave them out."
        ) from None


def as_scalars(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Check that labels, domains or groups are single values, and decode any bytes."""
    if values.dtype.kind not in "OS":
        return values
    types = set(map(type, values))
    if nested := sorted(kind.__name__ for kind in types if not issubclass(kind, Hashable)):
        raise InputError(f"{name} needs one number or text for each row, and holds a {nested[0]}.")
    if not any(issubclass(kind, bytes) for kind in types):
        return values
    cells = pd.Series(values.tolist(), dtype=object, name=name)
    return cells.mask([isinstance(v, bytes) for v in values], to_strings(cells)).to_numpy(object)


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
