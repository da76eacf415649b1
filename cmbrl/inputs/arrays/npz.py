"""An .npz file with the arrays `x`, `y`, and optionally `domain`, `group` and named ones."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.conversion import as_scalars
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import Names

_PLURALS = {"domain": "domains", "group": "groups"}


def read_arrays(path: Path, required: list[str], optional: list[str]) -> dict[str, Array]:
    """Read arrays under the names given."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            names = Names(f"array in {path.name} named", stored.files)
            found = {
                name: names.get(name) or names.get(_PLURALS.get(name, name)) for name in optional
            }
            found |= {name: names.find(name) for name in required}
            arrays = {name: stored[key] for name, key in found.items() if key}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        pickled = " Save text with .astype(str): Python objects are not unpickled."
        cure = pickled if "pickle" in str(error) else ""
        raise InputError(f"Cannot read {path} as an .npz file ({error}).{cure}") from None
    x = arrays["x"]
    if x.ndim < 2 or not x.size:
        raise InputError(f"x in {path} must hold rows of values, and has the shape {x.shape}.")
    for name, values in arrays.items():
        if name != "x":
            if values.shape not in ((len(x),), (len(x), 1)):
                raise InputError(f"x has {len(x):,} rows, and {name} the shape {values.shape}.")
            arrays[name] = as_scalars(values.astype(values.dtype.newbyteorder("=")).ravel(), name)
    return arrays


def read_new_rows(path: Path) -> Array:
    if path.suffix.lower() != ".npz":
        raise InputError(
            "This model was trained on an array without names. Give it an .npz with x."
        )
    return read_arrays(path, ["x"], [])["x"]
