"""The options that commands share. Most of them stand for a parameter."""

import argparse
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
    "--time-ordered": (
        "data.time_ordered",
        True,
        "the domains are periods, in the order of their names",
    ),
    "--adapt": (
        "evaluation.adapt",
        True,
        "also score after adapting to the unseen domain's inputs",
    ),
    "--share-examples": (
        "evaluation.share_examples",
        True,
        "let the report in MLflow show training texts and images, and the notes on the data",
    ),
    "--no-references": ("evaluation.references", False, "skip the linear model and boosting"),
}
REPEATED = ("--test-domain", "--nuisance", "--drop", "--categorical", "--text", "--keep", "--by")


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


def add_data_options(parser: argparse.ArgumentParser) -> None:
    for flag, (key, metavar) in OPTIONS.items():
        text = SPECS[key].field.metadata["help"] + "; may be repeated" * (flag in REPEATED)
        text += "; with --text, a sentence encoder" * (flag == "--backbone")
        action = "append" if flag in REPEATED else "store"
        parser.add_argument(flag, dest=key, metavar=metavar, action=action, help=text)
    for flag, (key, value, text) in SWITCHES.items():
        parser.add_argument(flag, dest=key, action="store_const", const=value, help=text)
    parser.add_argument("--params", type=Path, metavar="FILE", help="a params.yaml to start from")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any parameter, such as latent.steps=500; may be repeated",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add what `predict`, `evaluate`, `audit` and `adapt` share."""
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model's folder")
    parser.add_argument(
        "input", type=Path, metavar="INPUT", help="a table, an .npz, an image or a folder of images"
    )
    parser.add_argument("--device", default="auto", metavar="NAME", help="auto, cpu or cuda")
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="NAME",
        help="a type that your own learner or backbone may hold; may be repeated",
    )


def model_folder(given: Path) -> Path:
    """Find the model's own folder, which may be within that of a run."""
    return given / "model" if (given / "model/model.json").is_file() else given


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"Expected KEY=VALUE, such as latent.steps=500, and not {text!r}.")
    return key.strip(), value.strip()


def params_from(args: argparse.Namespace) -> Params:
    from cmbrl.params.file import read_params

    given = {"data.source": args.data, "method": getattr(args, "method", None)}
    given |= {about[0]: getattr(args, about[0]) for about in (OPTIONS | SWITCHES).values()}
    backbone = given.pop("images.backbone")
    params = read_params(args.params) if args.params else Params()
    params = override(params, {key: value for key, value in given.items() if value is not None})
    assigned = {key: None if text == "null" else text for key, text in map(assignment, args.set)}
    if backbone is not None:  # It serves the text columns if there are any, which --set may name.
        params = with_backbone(override(params, assigned), backbone)
    return override(params, assigned)
