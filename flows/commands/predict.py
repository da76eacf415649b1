"""`cmbrl predict`. It starts no server, and imports no Prefect, DVC or MLflow."""

import argparse
import sys
from pathlib import Path

from cmbrl.errors import InputError
from cmbrl.inputs.tables.output import write_csv
from cmbrl.model import Model
from cmbrl.ownership import holds_predictions
from cmbrl.prediction import prediction_table
from cmbrl.runtime import resolve_device

NAMED_PROBLEMS = 20


def main(args: argparse.Namespace) -> None:
    if not args.input.exists():
        raise InputError(f"There is no file or folder {args.input}.")
    _check_output(args.out, args.input)
    resolve_device(args.device)
    model = Model.load(args.model, args.trust)
    x = model.preprocessing.reader.open(args.input, model.wanted)
    table = prediction_table(model, x, args.device)
    write_csv(table, args.out)
    failed = table[table["prediction"].isna()]
    for row in failed[:NAMED_PROBLEMS].itertuples():
        print(f"warning: Cannot read {row.path}: {row.error}.", file=sys.stderr)
    unread = f" {len(failed):,} of the images could not be read." if len(failed) else ""
    print(f"Wrote {len(table):,} rows to {args.out}.{unread}")


def _check_output(path: Path, source: Path) -> None:
    """Allow only earlier predictions to be overwritten, and never the input."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV file for the predictions.")
    if path.exists() and not (path.is_file() and holds_predictions(path)):
        raise InputError(f"{path} holds something other than predictions. Choose another name.")
    if path.exists() and path.samefile(source):
        raise InputError(f"{path} is the input. Choose another name for the predictions.")
