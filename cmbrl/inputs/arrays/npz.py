"""An .npz file with the arrays `x`, `y`, and optionally `domain`, `group` and named ones."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.conversion import as_scalars
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.names import Names, key_of
from cmbrl.inputs.nuisance import nuisance_columns, read_nuisance
from cmbrl.inputs.periods import with_periods
from cmbrl.inputs.subgroups import subgroups_in
from cmbrl.inputs.weights import with_checked_weights
from cmbrl.params.schema import DataParams

_PLURALS = {"domain": "domains", "group": "groups"}


def read_arrays(
    path: Path, required: list[str], optional: list[str], nuisance: Sequence[str] = ()
) -> dict[str, Array]:
    """Read arrays under the names given. Of `nuisance`, a latent's name may be absent."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            names = Names(f"array in {path.name} named", stored.files)
            found = {name: names.get(name) or names.get(_PLURALS[name]) for name in optional}
            found |= {name: names.find(name) for name in required}
            nuisance_columns(nuisance, stored.files, names.kind)
            found |= {name: names.get(name) for name in nuisance}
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


def npz_dataset(path: Path, params: DataParams, by: Sequence[str] = ()) -> Dataset:
    if wrong := {"x", "y"}.intersection(map(key_of, [params.weight, *params.nuisance])):
        raise InputError(f"One array cannot play two parts: {listing(sorted(wrong))}.")
    named = [*by, *filter(None, [params.weight])]
    arrays = read_arrays(path, ["x", "y", *named], ["domain", "group"], params.nuisance)
    table = pd.DataFrame({name: values for name, values in arrays.items() if name != "x"})
    dataset = Dataset(arrays["x"], arrays["y"], arrays.get("domain"), arrays.get("group"))
    dataset = replace(
        dataset,
        weight=arrays.get(params.weight or ""),
        subgroups=subgroups_in(table, by, ["domain"]) if by else None,
        nuisance=read_nuisance(table, [n for n in params.nuisance if n in arrays], [], []),
    )
    labelled = pd.notna(dataset.y)
    dataset = dataset.skipping(~labelled, "without a label")
    dataset = with_checked_weights(dataset, f"The weight {params.weight!r}", table.index[labelled])
    return with_periods(dataset, params)
