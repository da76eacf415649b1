"""`cmbrl predict` and `cmbrl audit`, and how every command opens a saved model and new rows.

Neither starts a server, or imports Prefect, DVC or MLflow.
"""

import argparse
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cmbrl.audit import findings
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, checked_weights, group_numbers
from cmbrl.inputs.new_rows import open_new_rows, open_with_columns
from cmbrl.inputs.roles import read_numbers
from cmbrl.io.arrays import read_arrays
from cmbrl.io.files import write_csv
from cmbrl.io.numbers import TableMarks
from cmbrl.model.prediction import prediction_table
from cmbrl.model.trained import Model
from cmbrl.storage.ownership import Output
from cmbrl.utils.runtime import resolve_device

NAMED_PROBLEMS = 20


def predict(args: argparse.Namespace) -> None:
    path = args.out.resolve() if args.out.is_symlink() else args.out
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV file for the predictions.")
    if path.exists() and args.input.exists() and path.samefile(args.input):
        raise InputError(f"{path} is the input. Choose another name for the predictions.")
    output = Output.of_file(path, "cmbrl predict")
    output.check(path.name)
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


def audit(args: argparse.Namespace) -> None:
    from cmbrl.report.audit_page import headline, render_audit  # Matplotlib is slow to import.

    if args.out is not None:
        Output(args.out, "cmbrl audit").check()
    model = load_model(args)
    x, _ = open_new_rows(args.input, model.preprocessing, model.wanted)
    new = with_groups(args, model, NewRows.of(model, x, args.device))
    problems = findings.audit(model, new)
    print(headline(problems, new))
    for problem in problems:
        print(f"{'high' if problem.severe else 'low':4}  {problem}")
    if args.out is None:
        print("With --out DIR, the audit also writes a page with plots.")
        return
    with Output(args.out, "cmbrl audit").writing() as folder:
        page = render_audit(model, x, new, problems, args.input.name)
        (folder / "audit.html").write_text(page, "utf-8")
        write_csv(findings.as_frame(problems), folder / "audit.csv")
    print(f"Outputs: {args.out} (open audit.html)")


def load_model(args: argparse.Namespace) -> Model:
    """Refuse a missing input or device first, since a model may take a while to load."""
    if not args.input.exists():
        raise InputError(f"There is no file or folder {args.input}.")
    resolve_device(args.device)
    return Model.load(args.model, args.trust)


def model_folder(given: Path) -> Path:
    """Find the model's own folder, which may be within that of a run."""
    return given / "model" if (given / "model/model.json").is_file() else given


def with_groups(args: argparse.Namespace, model: Model, new: NewRows) -> NewRows:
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
    weights = read_numbers(table.iloc[:, 0], TableMarks(table))
    return checked_weights(weights, f"The column {args.weight!r}")


def _option_column(
    args: argparse.Namespace, model: Model, option: str, rows: int
) -> pd.DataFrame | None:
    """Read the column that an option names. Its default is training's, which `args` then gets."""
    if (name := getattr(args, option)) is not None:
        return read_columns(args, model, [name], rows) if name else None
    if (name := getattr(model.params.data, option)) is None:
        return None
    try:
        table = read_columns(args, model, [name], rows)
    except InputError as error:
        warnings.warn(f"These rows are read without training's --{option}. {error}", stacklevel=2)
        return None
    print(f"Using the column {name!r} as --{option}, as training did.")
    setattr(args, option, name)
    return table


def read_columns(
    args: argparse.Namespace, model: Model, names: list[str], rows: int
) -> pd.DataFrame:
    """Copy those columns, and after them the labels, which tell how the file spells numbers."""
    target = [] if getattr(args, "target", None) is None else [args.target]
    reader = model.preprocessing.reader
    table = open_with_columns(args.input, reader, model.wanted, [*names, *target], [])[1]
    if len(table) != rows:
        raise InputError(f"Some rows of {args.input} hold only {names[0]!r}. Delete them.")
    return table
