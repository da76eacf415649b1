"""The options that commands share. Most of them stand for a parameter."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from cmbrl.errors import InputError
from cmbrl.params.methods import with_backbone
from cmbrl.params.parse import SPECS, override
from cmbrl.params.schema import Params

OPTIONS = {
    "--test-domain": ("data.test_domain", "NAME"),
    "--target": ("data.target", "COL"),
    "--positive": ("data.positive", "CLASS"),
    "--domain": ("data.domain", "COL"),
    "--period": ("data.period", "UNIT"),
    "--drop": ("data.drop", "COL"),
    "--categorical": ("data.categorical", "COL"),
    "--text": ("data.text", "COL"),
    "--keep": ("data.keep", "COL"),
    "--group": ("data.group", "COL"),
    "--nuisance": ("data.nuisance", "NAME"),
    "--phrase": ("evaluation.phrases", "TEXT"),
    "--weight": ("data.weight", "COL"),
    "--by": ("evaluation.by", "COL"),
    "--image-column": ("data.image_column", "COL"),
    "--task": ("data.task", "classification|regression"),
    "--backbone": ("images.backbone", "NAME"),
    "--learner": ("predictor.learner", "NAME"),
    "--device": ("device", "auto|cpu|cuda"),
    "--seed": ("seed", "N"),
    "--adapt-labels": ("evaluation.adapt_labels", "N"),
    "--threshold": ("evaluation.threshold", "P"),
    "--sensitivity": ("evaluation.sensitivity", "S"),
    "--specificity": ("evaluation.specificity", "S"),
}
SWITCHES = {
    "--time-ordered": ("data.time_ordered", True),
    "--adapt": ("evaluation.adapt", True),
    "--share-examples": ("evaluation.share_examples", True),
    "--no-references": ("evaluation.references", False),
}
REPEATED = (
    *("--test-domain", "--nuisance", "--phrase", "--by"),
    *("--drop", "--categorical", "--text", "--keep"),
)
SET_HELP = "any parameter, such as latent.steps=500; may be repeated"


class Metric(NamedTuple):
    """A metric that a sweep can select by and report."""

    title: str
    task: str
    higher_is_better: bool = True
    percent: bool = False


METRICS = {
    "accuracy": Metric("Accuracy (%)", "classification", percent=True),
    "balanced_accuracy": Metric("Balanced accuracy (%)", "classification", percent=True),
    "auroc": Metric("AUROC", "classification"),
    "average_precision": Metric("Average precision", "classification"),
    "brier": Metric("Brier score", "classification", higher_is_better=False),
    "log_loss": Metric("Log loss", "classification", higher_is_better=False),
    "worst_group_accuracy": Metric("Worst group's accuracy (%)", "classification", percent=True),
    "rmse": Metric("RMSE", "regression", higher_is_better=False),
    "r2": Metric("R²", "regression"),
    "mae": Metric("MAE", "regression", higher_is_better=False),
    "worst_group_mae": Metric("Worst group's MAE", "regression", higher_is_better=False),
}
SELECTIONS = {
    "validation": "on the training domains' validation rows",
    "domains": "by leaving each training domain out in turn",
}


def add_data_options(
    add: Callable[..., object], flags: Collection[str] = (*OPTIONS, *SWITCHES, "--class-name")
) -> None:
    """Add the options of a training, or some of them, with a parser's `add_argument`."""
    for flag in filter(flags.__contains__, OPTIONS):
        key, metavar = OPTIONS[flag]
        text = SPECS[key].field.metadata["help"] + "; may be repeated" * (flag in REPEATED)
        text += "; with --text, a sentence encoder" * (flag == "--backbone")
        action = "append" if flag in REPEATED else "store"
        add(flag, dest=key, metavar=metavar, action=action, help=text)
    for flag in filter(flags.__contains__, SWITCHES):
        key, value = SWITCHES[flag]
        text = ("" if value else "do not ") + SPECS[key].field.metadata["help"]
        add(flag, dest=key, action="store_const", const=value, help=text)
    if "--class-name" in flags:
        text = "what a class's photographs show, such as blond='blond hair'; may be repeated"
        add("--class-name", action="append", default=[], metavar="CLASS=TEXT", help=text)
    add("--params", type=Path, metavar="FILE", help="a params.yaml to start from")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=SET_HELP)


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"Expected KEY=VALUE, such as latent.steps=500, and not {text!r}.")
    return key.strip(), value.strip()


def params_from(args: argparse.Namespace) -> Params:
    from cmbrl.params.file import read_params

    given = {"data.source": args.data, "method": getattr(args, "method", None)}
    given |= {about[0]: vars(args).get(about[0]) for about in (OPTIONS | SWITCHES).values()}
    backbone = given.pop("images.backbone")
    params = read_params(args.params) if args.params else Params()
    params = override(params, {key: value for key, value in given.items() if value is not None})
    names = dict(params.data.class_names) | dict(map(assignment, vars(args).get("class_name", ())))
    params = override(params, {"data.class_names": names})
    assigned = {key: None if text == "null" else text for key, text in map(assignment, args.set)}
    if backbone is not None:  # It serves the text columns if there are any, which --set may name.
        params = with_backbone(override(params, assigned), backbone)
    return override(params, assigned)
