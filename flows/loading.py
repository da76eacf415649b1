"""Load the model of `predict`, `evaluate`, `audit` or `adapt`, and the rows to score it on."""

import argparse
import warnings

import numpy as np
import pandas as pd

from cmbrl.audit.batch import TargetBatch
from cmbrl.errors import InputError
from cmbrl.evaluation.batches import grouped
from cmbrl.evaluation.labelled import Labelled
from cmbrl.inputs.names import Names
from cmbrl.inputs.new_rows import open_new_rows, open_with_columns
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
    table, weight = pd.DataFrame(), None
    if names := [name for name in (*args.by, args.group, args.weight) if name is not None]:
        reader = model.preprocessing.reader
        table = open_with_columns(args.input, reader, model.wanted, [*names, args.target], [])[1]
        if len(table) != len(y):
            raise InputError(f"Some rows of {args.input} hold only {names[0]!r}. Delete them.")
    find = Names("column", table.columns).find
    if args.weight is not None:
        cells = read_weights(table[find(args.weight)], TableSpelling(table))
        weight = checked_weights(cells, f"The column {args.weight!r}")
    groups = None if args.group is None else table[find(args.group)].to_numpy(object, na_value=None)
    labelled = Labelled.of(model, new.x, y, groups, weight, args.level, args.device)
    return new, labelled, grouped(table[[*dict.fromkeys(map(find, args.by))]], model)
