"""`cmbrl predict`. It starts no server, and imports no Prefect, DVC or MLflow."""

import argparse
import sys
from pathlib import Path

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.flows.loading import load_model
from cmbrl.inputs.new_rows import open_with_columns
from cmbrl.inputs.tables.output import write_csv
from cmbrl.model.prediction import prediction_table
from cmbrl.storage.ownership import Output

NAMED_PROBLEMS = 20


def main(args: argparse.Namespace) -> None:
    path = args.out.resolve() if args.out.is_symlink() else args.out
    output = _checked_output(path, args.input)
    model = load_model(args)
    x, copied = open_with_columns(args.input, model.preprocessing.reader, model.wanted, args.id)
    table = prediction_table(model, x, args.device, explain=args.explain, level=args.level)
    if clashing := [name for name in copied if name in table and name != "path"]:
        raise InputError(
            f"--id cannot copy {clashing[0]!r}, since the predictions have that column."
        )
    if args.id:
        table = pd.concat([copied, table.drop(columns=list(copied), errors="ignore")], axis=1)
    with output.writing() as new:
        write_csv(table, new / path.name)
    failed = table[table["prediction"].isna()]
    for row in failed[:NAMED_PROBLEMS].itertuples():
        print(f"warning: Cannot read {row.path}: {row.error}.", file=sys.stderr)
    unread = f" {len(failed):,} of the images could not be read." if len(failed) else ""
    print(f"Wrote {len(table):,} rows to {args.out}.{unread}")


def _checked_output(path: Path, source: Path) -> Output:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV file for the predictions.")
    if path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"{path} is the input. Choose another name for the predictions.")
    output = Output.of_file(path, "cmbrl predict")
    output.check(path.name)
    return output
