"""`cmbrl examine`: read one or two models' predictions, write their page, and log it."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.datasets.sources import as_table, from_table, load_dataset, open_table
from cmbrl.errors import InputError
from cmbrl.evaluation.outside import Examined
from cmbrl.examination import COMMAND, Examination, examine_rows
from cmbrl.flows import servers
from cmbrl.flows.options import params_from
from cmbrl.flows.tracking import RunRecord, as_json, log_run, reliance_record
from cmbrl.inputs.dataset import Dataset, Inputs
from cmbrl.inputs.nuisance import read_nuisance
from cmbrl.io.arrays import read_arrays
from cmbrl.io.cells import Names
from cmbrl.io.files import is_table
from cmbrl.model.prediction import prediction_table
from cmbrl.model.trained import Model
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.report.examination import render_examination, summary_of
from cmbrl.report.sharing import shareable_page
from cmbrl.storage.ownership import Output
from cmbrl.utils.privacy import MIN_PEOPLE, count_people

NO_LABEL = "(no label)"
"""The column that stands in for labels, where there are none."""


def examine(args: argparse.Namespace) -> None:
    if not 1 <= len(args.prediction) + len(args.model) <= 2:
        raise InputError("Give --prediction or --model once, or twice to compare two models.")
    Output(args.out, COMMAND).check()
    servers.check_configured_servers()
    params = override(params_from(args), {"data.nuisance": args.attribute})
    saved = [Model.load(folder, args.trust) for folder in args.model]
    params = _as_models_read(params, saved)
    dataset, has_labels, table, predictions = _read(params, args.prediction)
    if saved:
        inputs = table if isinstance(dataset.x, pd.DataFrame) else None
        predictions += [_predicted(model, dataset, inputs, params.device) for model in saved]
        given = {name for model in saved for name in model.preprocessing.reader.given_names or []}
        if isinstance(dataset.x, pd.DataFrame) and not args.prediction:
            others = [name for name in dataset.x if not Names("column", given).get(name)]
            dataset = replace(dataset, x=dataset.x.drop(columns=others))

    examined = examine_rows(dataset, has_labels, predictions[::-1], params)
    found = Examination(examined)
    found.save(args.out)
    print(*(f"Note: {note}" for note in examined.metrics["notes"]), found, sep="\n")
    print(f"Outputs: {args.out} (open examination.html)", flush=True)
    if count_people(examined.rows.group.numpy()) < MIN_PEOPLE:
        print(f"MLflow gets nothing: scores of under {MIN_PEOPLE} people would give them away.")
    elif logged := log_run(_record(args, examined, params)):
        print(f"MLflow: run {logged.id} (`cmbrl ui` shows it)")


def _as_models_read(params: Params, models: list[Model]) -> Params:
    """Read texts, images and codes as the saved models did, unless the options say otherwise."""
    for model in models:
        for key in ("text", "image_column", "categorical"):
            if not getattr(params.data, key):
                params = override(params, {f"data.{key}": getattr(model.params.data, key)})
    return params


def _read(params: Params, names: list[str]) -> tuple[Dataset, bool, pd.DataFrame, list[Any]]:
    """Give the data set, whether it has labels, its table, and the predictions of those names."""
    data, path, x = params.data, Path(params.data.source).expanduser(), None
    notes: list[str] = []
    if is_table(path):
        table = open_table(path, data, notes)
    elif path.suffix.lower() == ".npz":
        named = [*names, *data.nuisance, *filter(None, [data.weight])]
        arrays = read_arrays(path, ["x", *named], ["y", "domain", "group"])
        table, x, data = as_table(arrays, data)
    elif names:
        raise InputError(f"--prediction names a column, and {path} is no table or .npz file.")
    else:
        return load_dataset(data, params.seed), True, pd.DataFrame(), []
    columns = [_prediction_columns(table, name) for name in names]
    if data.target and any(Names("column", own).get(data.target) for own in columns):
        raise InputError(f"One column cannot play two parts: {data.target!r}.")
    predictions = [_values(table, own) for own in columns]
    # The other columns that `cmbrl predict` writes would explain the prediction, and say nothing.
    of_predict = table.filter(regex="(?i)^(prediction|probability_.*)$").columns
    of_predict = of_predict.difference([*data.nuisance, data.target or ""])
    inputs = table.drop(columns=[*of_predict, *(name for own in columns for name in own)])
    if not (has_labels := data.target is not None):
        inputs, data = inputs.assign(**{NO_LABEL: 0}), replace(data, target=NO_LABEL)
    return from_table(inputs, x, data, (), notes), has_labels, table, predictions


def _prediction_columns(table: pd.DataFrame, name: str) -> dict[str, str]:
    """Find the column of that name, or those that start so. Each maps to its class."""
    columns = Names("column", table.columns)
    several = {
        column: column[len(name) :].lstrip("_ ")
        for column in table.columns
        if column.casefold().startswith(name.casefold())
    }
    return several if len(several) > 1 and not columns.get(name) else {columns.find(name): name}


def _values(table: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(read_nuisance(table, list(columns), [], [])).rename(columns=columns)


def _predicted(model: Model, dataset: Dataset, table: pd.DataFrame | None, device: str) -> Any:
    """Predict the data set's rows, at their `positions`. A table also has the attributes."""
    x: Inputs = dataset.x if table is None else table.iloc[dataset.positions]
    found = prediction_table(model, model.preprocessing.reader.accept(x), device)
    if "error" in found and (failed := found["error"] != "").any():
        path, error = found.loc[failed.idxmax(), ["path", "error"]]
        raise InputError(f"Cannot read {path}: {error}. Leave it out.")
    has_classes = model.preprocessing.target.labels is not None
    found = found.filter(regex="^probability_") if has_classes else found["prediction"].rename(None)
    return found.set_axis(dataset.positions).reindex(np.arange(dataset.positions.max() + 1))


def _record(args: argparse.Namespace, examined: Examined, params: Params) -> RunRecord:
    shares = params.evaluation.share_examples
    metrics = examined.metrics if shares else examined.shareable()
    page = render_examination(examined, metrics)
    files, tags = reliance_record(metrics)
    files |= {"metrics.json": as_json(metrics)}
    files |= {"examination.html": (page if shares else shareable_page(page)).encode()}
    figures = {"reliance_unexplained": metrics["reliance_unexplained"]}
    for name, key in (("test", "scores"), ("difference", "difference")):
        if scores := metrics.get(key):
            figures[name] = {metric: scores[metric] for metric in scores["intervals"]}
    if metrics["groups"]:
        worst = "worst_group_accuracy" if metrics["classes"] else "worst_group_mae"
        figures["test"][worst] = metrics["groups"][0]["score"]
    models = [*args.prediction, *(folder.resolve().name for folder in args.model)]
    options = {key: getattr(params.data, key) for key in ("target", "domain", "group", "weight")}
    return RunRecord(
        f"examination of {' and '.join(models)} on {Path(args.data).name}",
        options | {"attributes": args.attribute},
        metrics=figures,
        tags=tags | {"protocol": "examination", "verdict": summary_of(metrics).colour},
        files=files,
    )
