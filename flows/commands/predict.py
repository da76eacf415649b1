"""`cmbrl predict`. It starts no server, and imports no Prefect, DVC or MLflow."""

import argparse
import sys
from pathlib import Path

from cmbrl.errors import InputError
from cmbrl.model import Model
from cmbrl.prediction import prediction_table, read_inputs
from cmbrl.runtime import resolve_device
from cmbrl.tables.output import write_csv

NAMED_PROBLEMS = 20


def main(args: argparse.Namespace) -> None:
    _check_output(args.out)
    resolve_device(args.device)
    model = Model.load(args.model)
    table = prediction_table(model, read_inputs(model.coding.reader, args.input), args.device)
    write_csv(table, args.out)
    failed = table[table["prediction"].isna()]
    for row in failed[:NAMED_PROBLEMS].itertuples():
        print(f"warning: Cannot read {row.path}: {row.error}.", file=sys.stderr)
    unread = f" {len(failed):,} of the images could not be read." if len(failed) else ""
    print(f"Wrote {len(table):,} rows to {args.out}.{unread}")


def _check_output(path: Path) -> None:
    """Only earlier predictions are overwritten."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV file for the predictions.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(16)
        if start and not start.startswith((b"prediction", b"path,prediction")):
            raise InputError(f"{path} holds something other than predictions. Choose another name.")
