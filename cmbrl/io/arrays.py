"""Read .npz files, and convert the containers of other libraries to NumPy's and pandas'."""

import os
import zipfile
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.io.cells import Names, to_strings


def read_arrays(path: Path, required: list[str], optional: list[str]) -> dict[str, np.ndarray]:
    """Read the named arrays of an .npz file. `x` holds the rows, and each other a value per row.

    An optional array may also be stored under its plural, such as `domains`.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            names = Names(f"array in {path.name} named", stored.files)
            found = {name: names.get(name) or names.get(f"{name}s") for name in optional}
            found |= {name: names.find(name) for name in required}
            arrays = {name: stored[key] for name, key in found.items() if key}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        message = f"Cannot read {path} as an .npz file ({error})."
        if "pickle" in str(error):
            message += " Save text with .astype(str): Python objects are not unpickled."
        raise InputError(message) from None
    return checked_arrays(arrays, str(path))


def checked_arrays(arrays: dict[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
    """Check that `x` holds rows, and each other array a value for each of them."""
    x = arrays.pop("x")
    if x.ndim < 2 or not x.size:
        raise InputError(f"x in {source} must hold rows of values, and has the shape {x.shape}.")
    for name, values in arrays.items():
        if values.shape not in ((len(x),), (len(x), 1)):
            raise InputError(f"x has {len(x):,} rows, and {name} the shape {values.shape}.")
        arrays[name] = as_scalars(values.astype(values.dtype.newbyteorder("=")).ravel(), name)
    return {"x": x} | arrays


def from_other_libraries(values: Any) -> Any:
    """Convert a tensor to an array, and a polars or pyarrow frame to one of pandas."""
    if isinstance(values, Tensor):
        return values.numpy(force=True)
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def is_sparse(values: Any) -> bool:
    """Recognise a matrix of scipy.sparse without importing it, which is slow."""
    return hasattr(type(values), "tocsr")


def as_scalars(values: np.ndarray, name: str) -> np.ndarray:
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
    """Convert a flat sequence of texts or paths to a column. Anything else gives None."""
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1):
        return None
    filled = [item for item in values if pd.isna(item) is not True]
    if not filled or not all(isinstance(item, str | os.PathLike) for item in filled):
        return None
    return pd.Series(list(values), dtype=object).astype("str")
