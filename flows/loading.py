"""Load the model of `predict`, `evaluate`, `audit` or `adapt`, and the rows to score it on."""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from cmbrl.audit.batch import TargetBatch
from cmbrl.errors import InputError
from cmbrl.evaluation.batches import grouped
from cmbrl.evaluation.labelled import Labelled
from cmbrl.inputs.arrays.npz import read_arrays
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import Names
from cmbrl.inputs.new_rows import open_new_rows, open_with_columns
from cmbrl.inputs.splits import group_numbers
from cmbrl.inputs.tables.numbers import TableSpelling
from cmbrl.inputs.tables.values import read_weights
from cmbrl.inputs.weights import checked_weights
from cmbrl.model.trained import Model
from cmbrl.utils.runtime import resolve_device


def load_model(args: argparse.Namespace) -> Model:
    """Refuse a missing input or device first, since a model may take a while to load."""
    if not args.input.exists():
        raise InputError(f"There is no file or folder {args.input}.")
    resolve_device(args.device)
    return Model.load(args.model, args.trust)


def load_labelled(
    args: argparse.Namespace, model: Model
) -> tuple[TargetBatch, Labelled, pd.DataFrame]:
    """Read and predict the rows of `cmbrl evaluate`. Also returns the columns of `--by`."""
    x, y = open_new_rows(args.input, model.preprocessing, model.wanted, args.target)
    assert y is not None
    new = TargetBatch.of_columns(model.preprocessing, x, args.device, model.wanted)
    for note in new.reading.warnings:
        warnings.warn(note, stacklevel=2)
    y[list(new.reading.problems)] = np.nan
    new, weight = with_groups(args, model, new), load_weights(args, model, len(y))
    labelled = Labelled.of(model, new.x, y, new.person, weight, args.level, args.device)
    by = _columns(args, model, args.by, len(y)) if args.by else pd.DataFrame()
    find = Names("column", by.columns).find
    return new, labelled, grouped(by[[*dict.fromkeys(map(find, args.by))]], model)


def with_groups(args: argparse.Namespace, model: Model, new: TargetBatch) -> TargetBatch:
    """Give the rows the groups of `--group`. As in training, an .npz has them in `group`."""
    if args.group is None and args.input.suffix.lower() == ".npz":
        groups = read_arrays(args.input, ["x"], ["group"]).get("group")
    else:
        table = _option_column(args, model, "group", len(new.x))
        groups = None if table is None else table.iloc[:, 0].to_numpy(object, na_value=None)
    return new if groups is None else replace(new, person=group_numbers(groups, len(groups)))


def load_weights(args: argparse.Namespace, model: Model, rows: int) -> Array | None:
    """Read the weights of `--weight`."""
    if (table := _option_column(args, model, "weight", rows)) is None:
        return None
    cells = read_weights(table.iloc[:, 0], TableSpelling(table))
    return checked_weights(cells, f"The column {args.weight!r}")


def _option_column(
    args: argparse.Namespace, model: Model, option: str, rows: int
) -> pd.DataFrame | None:
    """Read the column that an option names. Its default is training's, which `args` then gets."""
    if (name := getattr(args, option)) is not None:
        return _columns(args, model, [name], rows) if name else None
    if (name := getattr(model.params.data, option)) is None:
        return None
    try:
        table = _columns(args, model, [name], rows)
    except InputError as error:
        warnings.warn(f"These rows are read without training's --{option}. {error}", stacklevel=2)
        return None
    print(f"Using the column {name!r} as --{option}, as training did.")
    setattr(args, option, name)
    return table


def _columns(args: argparse.Namespace, model: Model, names: list[str], rows: int) -> pd.DataFrame:
    """Copy those columns, and after them the labels, which tell how the file spells numbers."""
    target = [] if getattr(args, "target", None) is None else [args.target]
    reader = model.preprocessing.reader
    table = open_with_columns(args.input, reader, model.wanted, [*names, *target], [])[1]
    if len(table) != rows:
        raise InputError(f"Some rows of {args.input} hold only {names[0]!r}. Delete them.")
    return table
