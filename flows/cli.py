"""The `cmbrl` command. Only the chosen subcommand's code is imported, so `--help` is quick."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

from cmbrl import __version__
from cmbrl.errors import InputError, TrainingError
from cmbrl.flows.environment import set_defaults
from cmbrl.flows.options import METRICS, SELECTIONS, add_data_options, add_model_options
from cmbrl.params.schema import Method
from cmbrl.steps.graph import STAGES

COMMANDS = {
    "run": "training:run",
    "predict": "commands.prediction:predict",
    "audit": "commands.prediction:audit",
    "evaluate": "commands.evaluation:evaluate",
    "adapt": "commands.adaptation:adapt",
    "sweep": "sweep.command:sweep",
    "ui": "commands.ui:main",
    "init": "commands.project:init",
    "stage": "commands.project:stage",
    "check-gpu": "commands.check_gpu:main",
}
"""The function that runs each, given the parsed arguments."""
DATA_HELP = "a table, a folder laid out domain/class/image, an .npz, or a benchmark such as cmnist"
TARGET_HELP = "the labels, of which some may be empty; y for an .npz, folder for class/image"
GROUP_HELP = "each row's subject, such as its patient; default as in training, and '' for none"
WEIGHT_HELP = "each row's weight; default as in training, and '' for none"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cmbrl", description="Learn from a few domains a model that works in an unseen one."
    )
    parser.add_argument("--version", action="version", version=f"cmbrl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    methods = ", ".join([*get_args(Method), "package.module:Name"])

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = command("run", "Train a model, and write it with its metrics and a report.")
    run.add_argument("data", metavar="DATA", help=DATA_HELP)
    run.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output folder")
    run.add_argument("--method", metavar="NAME", help=f"one of {methods}")
    run.add_argument(
        "--prefect", action="store_true", help="record it in Prefect, even if no server is up"
    )
    add_data_options(run)

    predict = command("predict", "Predict with a trained model.")
    add_model_options(predict)
    predict.add_argument("--out", type=Path, required=True, metavar="FILE", help="a CSV file")
    predict.add_argument(
        "--id", action="append", default=[], metavar="COL", help="a column to copy; may be repeated"
    )
    predict.add_argument("--explain", action="store_true", help="add each column's contribution")
    predict.add_argument(
        "--level", type=float, metavar="SHARE", help="add intervals or sets at this level, as 0.9"
    )

    evaluate = command("evaluate", "Score a model on labelled rows, by subgroup or by batch.")
    add_model_options(evaluate)
    evaluate.add_argument("--target", required=True, metavar="COL", help=TARGET_HELP)
    evaluate.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COL",
        help="a column of subgroups, or of batches such as 2024-03; may be repeated",
    )
    evaluate.add_argument("--group", metavar="COL", help=GROUP_HELP)
    evaluate.add_argument("--weight", metavar="COL", help=WEIGHT_HELP)
    evaluate.add_argument(
        "--level", type=float, default=0.9, metavar="SHARE", help="of the intervals or sets; 0.9"
    )
    evaluate.add_argument("--out", type=Path, metavar="DIR", help="for a page, and the figures")

    audit = command("audit", "Compare new rows with a model's training rows. It needs no labels.")
    add_model_options(audit)
    audit.add_argument("--out", type=Path, metavar="DIR", help="for audit.html and audit.csv")
    audit.add_argument("--group", metavar="COL", help=GROUP_HELP)

    adapt = command("adapt", "Adapt a model to the rows of a new domain, with or without labels.")
    add_model_options(adapt)
    adapt.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets DIR/model")
    adapt.add_argument("--target", metavar="COL", help=TARGET_HELP)
    adapt.add_argument("--group", metavar="COL", help=GROUP_HELP)
    adapt.add_argument("--weight", metavar="COL", help=WEIGHT_HELP)
    for name, text in {
        "--threshold": "predict the positive class from this probability",
        "--sensitivity": "or set the threshold that catches this share of that class",
        "--specificity": "or that clears this share of the other",
    }.items():
        adapt.add_argument(name, type=float, metavar="SHARE", help=text)

    sweep = command("sweep", "Leave each domain out in turn, for several methods and seeds.")
    sweep.add_argument("data", metavar="DATA", help=DATA_HELP)
    sweep.add_argument("--out", type=Path, required=True, metavar="DIR", help="resumed if begun")
    sweep.add_argument(
        "--methods", default="cmbrl,erm", metavar="A,B", help=f"default cmbrl,erm; of {methods}"
    )
    sweep.add_argument(
        "--seeds", type=int, default=3, metavar="N", help="from --seed up; default 3"
    )
    sweep.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="[METHOD:]KEY=A,B",
        help="values to try, for one method or for all; may be repeated",
    )
    sweep.add_argument(
        "--select",
        metavar="METRIC",
        help="chooses among the grid, and fills the table; default accuracy or r2; "
        f"of {', '.join(METRICS)}",
    )
    sweep.add_argument(
        "--select-on",
        default="validation",
        metavar="|".join(SELECTIONS),
        help="choose on validation rows, the default, or by leaving training domains out",
    )
    where = sweep.add_mutually_exclusive_group()
    where.add_argument(
        "--workers", type=int, default=1, metavar="N", help="local processes; they share the GPU"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="an existing Dask cluster")
    sweep.add_argument(
        "--serve", action="store_true", help="wait to be started from Prefect's UI, as a deployment"
    )
    add_data_options(sweep)

    ui = command("ui", "Serve the Prefect and MLflow UIs on loopback, over this project's runs.")
    ui.add_argument("--prefect-port", type=int, metavar="N", help="default 4200, if it is free")
    ui.add_argument("--mlflow-port", type=int, metavar="N", help="default 5000, if it is free")

    init = command("init", "Make a DVC project of your own, which `dvc repro` runs.")
    init.add_argument("folder", type=Path, metavar="DIR")
    init.add_argument("data", nargs="?", metavar="DATA", help="default: an example table")
    init.add_argument("--method", metavar="NAME", help=f"one of {methods}")
    add_data_options(init)

    command("check-gpu", "Test this machine's GPU, and time each phase beside the CPU.")

    stage = command("stage", "Run one stage from params.yaml. dvc.yaml calls this.")
    names = [*STAGES, "adapt"]
    stage.add_argument("name", choices=names, metavar="NAME", help=", ".join(names))
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 2 for bad input or a full disk, and 1 if training diverged or a cell failed."""
    args = build_parser().parse_args(argv)
    set_defaults()
    from cmbrl.utils.progress import show_progress

    try:
        with show_progress(), warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            return resolve_name(f"cmbrl.flows.{COMMANDS[args.command]}")(args) or 0
    except (InputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
