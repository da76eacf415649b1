"""Read a table or an .npz for training: which column plays which part, and which rows count."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Dataset, ImageFiles, Inputs, with_checked_weights
from cmbrl.inputs.nuisance import is_file_name, is_latent_name, nuisance_columns, read_nuisance
from cmbrl.inputs.periods import category_order, with_periods
from cmbrl.inputs.roles import one_spelling, read_labels, read_numbers, subgroups_in
from cmbrl.inputs.target import last_category
from cmbrl.io.arrays import as_scalars, read_arrays
from cmbrl.io.cells import MISSING, Names, as_text, key_of, keys_of
from cmbrl.io.files import read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.params.schema import DataParams


def table_dataset(path: Path, params: DataParams, by: Sequence[str] = ()) -> Dataset:
    """Read a table, with the subgroups of the columns `by`."""
    given = [params.target, params.domain, params.group, params.weight, params.image_column]
    names = [name for name in given if name is not None]
    notes: list[str] = []
    verbatim = [*names, *params.drop, *params.categorical, *params.text, *params.nuisance]
    table = read_table(path, names, verbatim=verbatim, training_notes=notes)
    if params.target is None:
        raise InputError(f"Name the column to predict with --target: {listing(table.columns)}.")
    columns = Names("column", table.columns)
    roles = [columns.find(name) for name in names]
    nuisance = nuisance_columns(params.nuisance, table.columns)
    unread = [*roles, *map(columns.find, params.drop), *nuisance]
    used = {columns.find(name) for name in (*params.text, *params.keep)}
    twice = {name for name in roles if roles.count(name) > 1} | used.intersection(unread)
    twice |= {roles[0]}.intersection(nuisance)
    if twice:
        raise InputError(f"One column cannot play two parts: {listing(sorted(twice))}.")

    def column(name: str) -> pd.Series:
        values = table[columns.find(name)]
        if values.dtype == object:
            as_scalars(values.to_numpy(), f"The column {name!r}")
        return values

    x: Inputs = table.drop(columns=unread)
    if params.image_column is not None:
        x = ImageFiles.from_column(as_text(column(params.image_column)), path.parent)
    spelling = TableMarks(table)
    y = read_labels(column(params.target), params.task, spelling, notes)
    domain = group = weight = None
    if params.domain is not None:
        # NA may be North America or Namibia.
        missing = [word for word in MISSING if word != "na"]
        domain = one_spelling(as_text(column(params.domain), missing), notes).to_numpy(object)
        if "NA" in set(domain):
            notes.append("'NA' is read as the name of a domain, not as a missing one.")
    if params.group is not None:
        group = keys_of(as_text(column(params.group))).to_numpy(object)
    if params.weight is not None:
        weight = read_numbers(column(params.weight), spelling)
    known = read_nuisance(table, nuisance, params.categorical, notes)

    dataset = Dataset(x, y, domain, group, notes=notes, weight=weight, nuisance=known)
    dataset = replace(dataset, positive=last_category(column(params.target)))
    if params.domain is not None:
        dataset = replace(dataset, periods=category_order(column(params.domain), domain))
    dataset = dataset.skipping(pd.isna(y), "without a label")
    usable = pd.notna(y)
    if dataset.domain is not None:
        dataset = dataset.skipping(pd.isna(dataset.domain), "without a domain")
        usable &= pd.notna(domain)
    dataset = with_checked_weights(dataset, f"The weight {params.weight!r}", table.index[usable])
    if weight is not None:
        usable &= weight != 0
    dataset = with_periods(dataset, params)
    if not by:
        return dataset
    subgroups = subgroups_in(table[usable], by, [*params.categorical, params.domain or ""])
    if dataset.domain is not None and (name := columns.find(params.domain or "")) in subgroups:
        subgroups[name] = pd.Categorical(dataset.domain)
    return replace(dataset, subgroups=subgroups)


def npz_dataset(path: Path, params: DataParams, by: Sequence[str] = ()) -> Dataset:
    """Read the arrays x and y, any domain and group, and those that the parameters name."""
    if wrong := {"x", "y"}.intersection(map(key_of, [params.weight, *params.nuisance])):
        raise InputError(f"One array cannot play two parts: {listing(sorted(wrong))}.")
    named = [*by, *filter(None, [params.weight])]
    others = [name for name in params.nuisance if is_latent_name(name) or is_file_name(name)]
    named += [name for name in params.nuisance if name not in others]
    arrays = read_arrays(path, ["x", "y", *named], ["domain", "group", *others])
    table = pd.DataFrame({name: values for name, values in arrays.items() if name != "x"})
    dataset = Dataset(
        arrays["x"],
        arrays["y"],
        arrays.get("domain"),
        arrays.get("group"),
        weight=arrays.get(params.weight or ""),
        subgroups=subgroups_in(table, by, ["domain"]) if by else None,
        nuisance=read_nuisance(table, [n for n in params.nuisance if n in arrays], [], []),
    )
    labelled = pd.notna(dataset.y)
    dataset = dataset.skipping(~labelled, "without a label")
    dataset = with_checked_weights(dataset, f"The weight {params.weight!r}", table.index[labelled])
    return with_periods(dataset, params)
