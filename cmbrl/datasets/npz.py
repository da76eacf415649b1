"""A data set from an .npz file: its inputs, labels, domains, groups and named arrays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.arrays.npz import read_arrays
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.names import key_of
from cmbrl.inputs.nuisance import is_file_name, is_latent_name, read_nuisance
from cmbrl.inputs.periods import with_periods
from cmbrl.inputs.subgroups import subgroups_in
from cmbrl.inputs.weights import with_checked_weights
from cmbrl.params.schema import DataParams


def npz_dataset(path: Path, params: DataParams, by: Sequence[str] = ()) -> Dataset:
    if wrong := {"x", "y"}.intersection(map(key_of, [params.weight, *params.nuisance])):
        raise InputError(f"One array cannot play two parts: {listing(sorted(wrong))}.")
    named = [*by, *filter(None, [params.weight])]
    others = [name for name in params.nuisance if is_latent_name(name) or is_file_name(name)]
    named += [name for name in params.nuisance if name not in others]
    arrays = read_arrays(path, ["x", "y", *named], ["domain", "group", *others])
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
