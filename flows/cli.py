"""The `cmbrl` command. Only the chosen subcommand's code is imported, so `--help` is quick."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

from cmbrl import __version__
from cmbrl.errors import InputError, TrainingError
from cmbrl.flows.environment import DEFAULTS
from cmbrl.flows.options import METRICS, SELECTIONS, add_data_options
from cmbrl.params.schema import Method
from cmbrl.steps.graph import STAGES

COMMANDS = {
    "run": "training:run",
    "predict": "commands.prediction:predict",
    "audit": "commands.prediction:audit",
    "evaluate": "commands.evaluation:evaluate",
    "examine": "commands.examination:examine",
    "adapt": "commands.adaptation:adapt",
    "sweep": "sweep.running:sweep",
    "ui": "servers:ui",
    "init": "commands.project:init",
    "stage": "commands.project:stage",
    "check-gpu": "commands.check_gpu:main",
}
"""The function that runs each, given the parsed arguments."""
DATA_HELP = "a table, a folder laid out domain/class/image, an .npz, or a benchmark such as cmnist"
TARGET_HELP = "the labels, of which some may be empty; y for an .npz, folder for class/image"
GROUP_HELP = "each row's subject, such as its patient; default as in training, and '' for none"
WEIGHT_HELP = "each row's weight; default as in training, and '' for none"
INPUT_HELP = "a table, an .npz, an image or a folder of images"
TRUST_HELP = "a type that your own learner or backbone may hold; may be repeated"
ID_HELP = "a column to copy; may be repeated"
BY_HELP = "a column of subgroups, or of batches such as 2024-03; may be repeated"
PREDICTION_HELP = "a column, or the start of a column for each class; twice compares two models"
MODEL_HELP = "a saved cmbrl model, in place of --prediction; twice compares two"
ATTRIBUTE_HELP = "a column that the model was not given, such as sex; may be repeated"
EXAMINE_OPTIONS = (
    *("--target", "--positive", "--threshold", "--domain", "--group", "--weight", "--drop"),
    *("--categorical", "--text", "--image-column", "--phrase", "--device", "--seed"),
    "--share-examples",
)
GRID_HELP = "values to try, for one method or for all; may be repeated"
SELECT_HELP = "chooses among the grid, and fills the table; default accuracy or r2"
SELECT_ON_HELP = "choose on validation rows, the default, or by leaving training domains out"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cmbrl", description="Learn from a few domains a model that works in an unseen one."
    )
    parser.add_argument("--version", action="version", version=f"cmbrl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    methods = ", ".join([*get_args(Method), "package.module:Name"])

    def command(name: str, text: str) -> Callable[..., object]:
        """Add a subcommand, and return the function that adds its arguments."""
        return commands.add_parser(
            name, help=text, description=text, allow_abbrev=False
        ).add_argument

    def model_command(name: str, text: str) -> Callable[..., object]:
        add = command(name, text)
        add("model", type=Path, metavar="MODEL", help="a model's folder")
        add("input", type=Path, metavar="INPUT", help=INPUT_HELP)
        add("--device", default="auto", metavar="NAME", help="auto, cpu or cuda")
        add("--trust", action="append", default=[], metavar="NAME", help=TRUST_HELP)
        return add

    add = command("run", "Train a model, and write it with its metrics and a report.")
    add("data", metavar="DATA", help=DATA_HELP)
    add("--out", type=Path, required=True, metavar="DIR", help="the output folder")
    add("--method", metavar="NAME", help=f"one of {methods}")
    add("--prefect", action="store_true", help="record it in Prefect, even if no server is up")
    add_data_options(add)

    add = model_command("predict", "Predict with a trained model.")
    add("--out", type=Path, required=True, metavar="FILE", help="a CSV file")
    add("--id", action="append", default=[], metavar="COL", help=ID_HELP)
    add("--explain", action="store_true", help="add each column's contribution")
    add("--level", type=float, metavar="SHARE", help="add intervals or sets at this level, as 0.9")

    add = model_command("evaluate", "Score a model on labelled rows, by subgroup or by batch.")
    add("--target", required=True, metavar="COL", help=TARGET_HELP)
    add("--by", action="append", default=[], metavar="COL", help=BY_HELP)
    add("--group", metavar="COL", help=GROUP_HELP)
    add("--weight", metavar="COL", help=WEIGHT_HELP)
    add("--level", type=float, default=0.9, metavar="SHARE", help="of the intervals or sets; 0.9")
    add("--out", type=Path, metavar="DIR", help="for a page, and the figures")

    add = model_command(
        "audit", "Compare new rows with a model's training rows. It needs no labels."
    )
    add("--out", type=Path, metavar="DIR", help="for audit.html and audit.csv")
    add("--group", metavar="COL", help=GROUP_HELP)

    add = model_command(
        "adapt", "Adapt a model to the rows of a new domain, with or without labels."
    )
    add("--out", type=Path, required=True, metavar="DIR", help="gets DIR/model")
    add("--target", metavar="COL", help=TARGET_HELP)
    add("--group", metavar="COL", help=GROUP_HELP)
    add("--weight", metavar="COL", help=WEIGHT_HELP)
    for name, text in {
        "--threshold": "predict the positive class from this probability",
        "--sensitivity": "or set the threshold that catches this share of that class",
        "--specificity": "or that clears this share of the other",
    }.items():
        add(name, type=float, metavar="SHARE", help=text)

    add = command("examine", "Say what any model's predictions rely on, and where they are weak.")
    add("data", metavar="DATA", help="a table or an .npz with the inputs and the predictions")
    add("--out", type=Path, required=True, metavar="DIR", help="for a page, and the figures")
    add("--prediction", action="append", default=[], metavar="COL", help=PREDICTION_HELP)
    add("--model", action="append", default=[], type=Path, metavar="DIR", help=MODEL_HELP)
    add("--attribute", action="append", default=[], metavar="COL", help=ATTRIBUTE_HELP)
    add("--trust", action="append", default=[], metavar="NAME", help=TRUST_HELP)
    add_data_options(add, EXAMINE_OPTIONS)

    add = command("sweep", "Leave each domain out in turn, for several methods and seeds.")
    add("data", metavar="DATA", help=DATA_HELP)
    add("--out", type=Path, required=True, metavar="DIR", help="resumed if begun")
    add("--methods", default="cmbrl,erm", metavar="A,B", help=f"default cmbrl,erm; of {methods}")
    add("--seeds", type=int, default=3, metavar="N", help="from --seed up; default 3")
    add("--grid", action="append", default=[], metavar="[METHOD:]KEY=A,B", help=GRID_HELP)
    add("--select", metavar="METRIC", help=f"{SELECT_HELP}; of {', '.join(METRICS)}")
    add("--select-on", default="validation", metavar="|".join(SELECTIONS), help=SELECT_ON_HELP)
    add("--serve", action="store_true", help="wait as a deployment, for a start in Prefect's UI")
    where = commands.choices["sweep"].add_mutually_exclusive_group().add_argument
    where("--workers", type=int, default=1, metavar="N", help="local processes; they share the GPU")
    where("--scheduler", metavar="ADDRESS", help="an existing Dask cluster")
    add_data_options(add)

    add = command("ui", "Serve the Prefect and MLflow UIs on loopback, over this project's runs.")
    add("--prefect-port", type=int, metavar="N", help="default 4200, if it is free")
    add("--mlflow-port", type=int, metavar="N", help="default 5000, if it is free")

    add = command("init", "Make a DVC project of your own, which `dvc repro` runs.")
    add("folder", type=Path, metavar="DIR")
    add("data", nargs="?", metavar="DATA", help="default: an example table")
    add("--method", metavar="NAME", help=f"one of {methods}")
    add_data_options(add)

    command("check-gpu", "Test this machine's GPU, and time each phase beside the CPU.")

    add = command("stage", "Run one stage from params.yaml. dvc.yaml calls this.")
    names = [*STAGES, "adapt"]
    add("name", choices=names, metavar="NAME", help=", ".join(names))
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _spare_full_collections() -> None:
    """Each would walk the million objects that the imports leave, and cost a short command 15%."""
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 2 for bad input or a full disk, and 1 if training diverged or a cell failed."""
    args = build_parser().parse_args(argv)
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    if argv is None and args.command not in ("sweep", "ui"):  # The process ends with the command.
        _spare_full_collections()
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
